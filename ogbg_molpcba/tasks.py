"""What a model predicts, and how its outputs relate to the labels."""

import dataclasses

import numpy as np

from ogbg_molpcba.data.molecules import Dataset


@dataclasses.dataclass(frozen=True)
class Tasks:
    """For regression the network learns (label - mean) / scale, so that any unit trains alike."""

    names: tuple[str, ...]
    regression: bool = False
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)

    @staticmethod
    def of(dataset: Dataset) -> 'Tasks':
        if not dataset.regression:
            return Tasks(dataset.task_names)
        labels = np.ma.masked_invalid(dataset.labels[dataset.splits['train']].astype(np.float64))
        scale = labels.std(axis=0).filled(0)
        return Tasks(
            dataset.task_names,
            regression=True,
            mean=tuple(labels.mean(axis=0).filled(0).tolist()),
            scale=tuple(np.where(scale > 0, scale, 1.0).tolist()),
        )

    def standardise(self, labels: np.ndarray) -> np.ndarray:
        return ((labels - self.mean) / self.scale).astype(np.float32) if self.regression else labels

    def in_label_units(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs * self.scale + self.mean).astype(np.float32) if self.regression else outputs
