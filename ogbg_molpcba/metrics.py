"""Scores by OGB's rules: per task over its labelled rows, then the plain mean over tasks."""

from typing import Any

import numpy as np

from ogbg_molpcba.tasks import Tasks

Scores = dict[str, Any]  # None stands for a score that is not defined


def ranking_scores(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float] | None:
    """Average precision and ROC-AUC of one task, if it has both classes."""
    num_positive = labels.sum(dtype=np.float64)
    if not 0 < num_positive < len(labels):
        return None
    order = np.argsort(-logits)
    ranked = logits[order]
    # Molecules with equal logits pass a threshold together.
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    hits = np.cumsum(labels[order], dtype=np.float64)[ends]
    misses = ends + 1 - hits
    new_hits, new_misses = np.diff(hits, prepend=0), np.diff(misses, prepend=0)
    average_precision = np.sum(new_hits * hits / (ends + 1)) / num_positive
    roc_auc = np.sum(new_misses * (hits - new_hits / 2)) / (num_positive * misses[-1])
    return float(average_precision), float(roc_auc)


def score(outputs: np.ndarray, labels: np.ndarray, tasks: Tasks) -> tuple[Scores, list[Scores]]:
    """Scores the network's outputs. Returns the summary, and a row for each task."""
    targets = tasks.standardise(labels).T.copy()
    scales = np.broadcast_to(tasks.scale, len(targets))
    rows, loss, correct = [], 0.0, 0
    for name, x, y, scale in zip(tasks.names, outputs.T.copy(), targets, scales, strict=True):
        x, y = x[~np.isnan(y)].astype(np.float64), y[~np.isnan(y)]
        row: Scores = {'task': name, 'labels': len(y)}
        if tasks.regression:
            loss += (squared_error := np.sum((x - y) ** 2))
            row['rmse'] = float(scale * np.sqrt(squared_error / len(y))) if len(y) else None
        else:
            loss += np.sum(np.logaddexp(0, x) - x * y)
            correct += np.sum((x > 0) == y)
            row['positives'] = int(y.sum())
            row['average_precision'], row['roc_auc'] = ranking_scores(x, y) or (None, None)
        rows.append(row)

    num_labels = sum(row['labels'] for row in rows)
    scored = [row for row in rows if row['rmse' if tasks.regression else 'roc_auc'] is not None]
    summary = {
        'num_molecules': len(labels),
        'num_scored_tasks': len(scored),
        'loss': _ratio(loss, num_labels),
    }
    if tasks.regression:
        return summary | {'rmse': _mean([row['rmse'] for row in scored])}, rows
    return summary | {
        'accuracy': _ratio(correct, num_labels),
        'mean_average_precision': _mean([row['average_precision'] for row in scored]),
        'roc_auc': _mean([row['roc_auc'] for row in scored]),
        'chance_average_precision': _mean([row['positives'] / row['labels'] for row in scored]),
    }, rows


def merit(metric: str, value: float | None) -> float:
    """A number that is higher for a better score."""
    return -np.inf if value is None else -value if metric in ('loss', 'rmse') else value


def is_better(metric: str, value: float, best: float) -> bool:
    return merit(metric, value) > merit(metric, best)


def describe(scores: Scores) -> str:
    """One line for a person to read."""
    parts = []
    if scores.get('roc_auc') is not None:
        chance = scores['chance_average_precision']
        parts.append(f'mean AP {scores["mean_average_precision"]:.3f} (chance {chance:.3f})')
        parts.append(f'ROC-AUC {scores["roc_auc"]:.3f} (chance 0.500)')
    if scores.get('rmse') is not None:
        parts.append(f'RMSE {scores["rmse"]:.4g}')
    if scores['loss'] is not None:
        parts.append(f'loss {scores["loss"]:.4f}')
    parts.append(
        f'molecules {scores["num_molecules"]:,}, tasks scored {scores["num_scored_tasks"]}'
    )
    return ', '.join(parts)


def _ratio(total: float, count: int) -> float | None:
    return float(total / count) if count else None


def _mean(values: list[float]) -> float | None:
    return _ratio(sum(values), len(values))
