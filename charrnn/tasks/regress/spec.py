"""The spec of regression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from charrnn.errors import SettingError, format_option, select_wording
from charrnn.tasks.vector.spec import VectorSpec

if TYPE_CHECKING:
    from charrnn.backends.base import Backend
    from charrnn.config.options import Overrides
    from charrnn.data.sources import Source
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.report.json_values import Json
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics

TOLERANCE_FACTOR = 2  # an error above this multiple of the validation RMSE counts as a mistake


def compute_rmse(loss: float, metadata: ModelMetadata) -> float:
    """Convert `loss`, the mean squared error of standardized targets, to the targets' unit."""
    assert metadata.target_scale
    return math.sqrt(max(loss, 0)) * metadata.target_scale.std


class RegressSpec(VectorSpec):
    """Predicts a number for each text."""

    api_class_name = "Regressor"
    has_numeric_targets = True
    ensemble_weight_count = 3
    model_noun = "regressor"
    label_noun = "numeric output"

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.regress.task import RegressTask

        return RegressTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.nn.vector_head import compute_squared_error
        from charrnn.tasks.vector.network import VectorNetwork

        return VectorNetwork(metadata, compute_squared_error)

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.regress.predictor import NumberPredictor

        return NumberPredictor

    def build_predictor(self, model: Model, backend: Backend, overrides: Overrides) -> Predictor:
        for name in ("top", "min_probability"):
            if overrides.get(name):
                raise SettingError(
                    f"{select_wording(format_option(name), 'top()')} needs probabilities, "
                    "and a regressor predicts only a number"
                )
        return super().build_predictor(model, backend, overrides)

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        if not metadata.target_scale or len(metadata.labels.names) != 1:
            raise ValueError("a regressor needs a target_scale, and one element in labels.names")
        return super().extract_statistics(metadata, tensors)

    def format_loss(self, loss: float, metadata: ModelMetadata) -> str:
        return f"{loss:.4f} of the targets' variance (RMSE {compute_rmse(loss, metadata):.4g})"

    def is_correct(self, prediction: str, target: str, metadata: ModelMetadata) -> bool:
        tolerance = TOLERANCE_FACTOR * compute_rmse(metadata.val_loss or 0, metadata)
        return abs(float(prediction) - float(target)) <= tolerance

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.regress.metrics import RegressionMetrics

        return RegressionMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.regress.export import export_onnx

        return export_onnx(model)

    def build_report(
        self,
        model: Model,
        compared_models: Sequence[Model],
        sources: Sequence[Source],
        overrides: Overrides,
        backend: Backend,
    ) -> Json:
        """Return the report without the section on mistakes, which ranks them by probability."""
        report = super().build_report(model, compared_models, sources, overrides, backend)
        for mistake in (report.get("mistakes") or {}).get("worst", ()):
            mistake["probability"] = None
        return report | {"sections": [name for name in report["sections"] if name != "mistakes"]}


SPEC = RegressSpec()
