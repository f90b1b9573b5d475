import numpy as np
import pytest
from sklearn import metrics as sklearn

from ogbg_molpcba.metrics import score
from ogbg_molpcba.tasks import Tasks


@pytest.mark.parametrize('distinct', [1, 3, 10_000])
def test_scores_equal_scikit_learns_ties_and_missing_labels_included(distinct):
    generator = np.random.default_rng(distinct)
    logits = (generator.integers(distinct, size=(500, 6)) / distinct + 20).astype(np.float32)
    labels = (generator.random((500, 6)) < 0.2).astype(np.float32)
    labels[:, 3], labels[:, 4], labels[:, 5] = 0, 1, np.nan
    labels[generator.random(labels.shape) < 0.3] = np.nan
    summary, rows = score(logits, labels, Tasks(tuple('abcdef')))

    # Given float32, recent scikit-learn computes in float32.
    columns = zip(logits.T.astype(float), labels.T.astype(float), strict=True)
    known = [(y[~np.isnan(y)], x[~np.isnan(y)]) for x, y in columns]
    for name, oracle in [
        ('mean_average_precision', sklearn.average_precision_score),
        ('roc_auc', sklearn.roc_auc_score),
    ]:
        assert summary[name] == pytest.approx(np.mean([oracle(*x) for x in known[:3]]), abs=1e-12)
    assert summary['num_scored_tasks'] == 3
    assert [row['roc_auc'] for row in rows[3:]] == [None] * 3
    assert [(row['labels'], row['positives']) for row in rows] == [
        (len(y), y.sum()) for y, _ in known
    ]


def test_loss_is_the_mean_over_labels():
    logits, labels = np.array([[0.5, -1], [2, 9]], 'f4'), np.array([[1, 0], [0, np.nan]], 'f4')
    expected = sklearn.log_loss([1, 0, 0], 1 / (1 + np.exp([-0.5, 1, -2])))
    assert score(logits, labels, Tasks(('a', 'b')))[0]['loss'] == pytest.approx(expected)


def test_rmse_is_in_the_labels_units():
    tasks = Tasks(('a', 'b'), regression=True, mean=(100.0, 0.0), scale=(10.0, 1.0))
    labels = np.array([[103, 1], [96, np.nan]], 'f4')
    summary, _ = score(np.zeros((2, 2), 'f4'), labels, tasks)
    assert summary['rmse'] == pytest.approx((np.sqrt(12.5) + 1) / 2)
