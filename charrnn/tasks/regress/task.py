"""Training of a regressor, by the squared error of standardized targets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import Backend
from charrnn.config.schema import TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.model.metadata import Labels, ModelMetadata, TargetScale
from charrnn.model.model import Model
from charrnn.tasks.regress.predictor import NumberPredictor
from charrnn.tasks.vector.task import VectorTask
from charrnn.tasks.vector.validation import HeldOutVectors

OUTPUT_NAME = "value"
# Fine-tuning takes the new targets for another quantity if their standard deviation, or their
# distance from the base's mean, differs from the base's standard deviation by this factor.
MAX_SCALE_RATIO = 5
MIN_ROWS_FOR_STD = 30  # fewer rows can have a much smaller standard deviation by chance


class HeldOutNumbers(HeldOutVectors):
    """Held-out outputs with the squared error as their loss."""

    is_logistic = False

    @staticmethod
    def compute_losses(outputs: Any, targets: Any) -> Any:
        return np.square(outputs - targets)

    @staticmethod
    def compute_derivatives(outputs: Any, targets: Any) -> tuple[Any, Any]:
        return 2 * (outputs - targets), 2


@dataclass(frozen=True)
class RegressTask(VectorTask):
    """Many-to-one training: the target of each text is a number."""

    predictor_class = NumberPredictor
    held_out_class = HeldOutNumbers
    task_coefficients: ClassVar = VectorTask.task_coefficients | {"label_smoothing": 0}

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        return cls.has_mixed_case(dataset)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        """Add the targets' scale, and one label whose count is the number of training rows."""
        row_count = dataset.table.input_row_count
        values = np.array(list(map(float, dataset.table.targets[:row_count])))
        magnitude = float(abs(values).max()) or 1.0  # dividing by it prevents overflow
        mean = float((values / magnitude).mean()) * magnitude
        std = float((values / magnitude).std()) * magnitude
        scale = base_metadata.target_scale if base_metadata else None
        if base_metadata and scale and _is_same_quantity(scale, mean, std, row_count):
            row_count += base_metadata.labels.counts[0]
        elif std:
            scale = TargetScale(mean, std)
        else:
            raise dataset.make_input_error(
                0,
                f"this and every other row has the target {dataset.table.targets[0]:.60}; "
                "a regressor needs at least two distinct targets",
            )
        labels = Labels((OUTPUT_NAME,), (row_count,))
        return replace(initial_metadata, labels=labels, target_scale=scale)

    def compute_initial_bias(self) -> Floats:
        return np.zeros(1, np.float32)

    @cached_property
    def _max_squared_target(self) -> float:
        return float(np.square(self.encoded_targets.values).max())

    def compute_uniform_loss(self) -> float:
        """Return the mean's worst loss, so that a batch with an outlier is not a divergence."""
        return max(1.0, self._max_squared_target)

    def prepare_rehearsal(
        self, base_model: Model, requested_fraction: float | None, backend: Backend
    ) -> dict[str, Any]:
        if base_model.metadata.target_scale != self.metadata.target_scale:
            return {}
        return super().prepare_rehearsal(base_model, requested_fraction, backend)

    @property
    def prior_weights(self) -> Floats:
        """The default weights of the network and the n-gram model, and the intercept."""
        return np.array([0.5, 0.5, 0], np.float32)


def _is_same_quantity(base: TargetScale, mean: float, std: float, row_count: int) -> bool:
    """Return whether `row_count` targets with `mean` and `std` may be of the base's quantity."""
    is_too_narrow = row_count >= MIN_ROWS_FOR_STD and 0 < std < base.std / MAX_SCALE_RATIO
    return not is_too_narrow and max(std, abs(mean - base.mean)) <= MAX_SCALE_RATIO * base.std
