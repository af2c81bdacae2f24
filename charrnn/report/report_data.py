"""Builds the report's data, as JSON values."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from charrnn.backends.base import Backend
from charrnn.config.options import Overrides
from charrnn.data.sources import Source
from charrnn.decoding.labels import get_label_id
from charrnn.errors import SettingError, format_option
from charrnn.model.model import Model
from charrnn.report.json_values import Json


class NamedModel(NamedTuple):
    """A model and the path that it was loaded from."""

    path: str  # "" for a model in memory
    model: Model


def build_report_data(
    models: Sequence[NamedModel], sources: Sequence[Source], overrides: Overrides, backend: Backend
) -> Json:
    """Return the report's data for the first of `models`. The others are compared with it."""
    _require_comparable(models)
    label = overrides.get("label")
    original_models = [named_model.model for named_model in models]
    # A compared model without labels ignores the label, but the first model rejects it.
    labels = [label if model.metadata.labels.names else None for model in original_models]
    model, *compared_models = (
        original_model.metadata.spec.select_label(original_model, model_label)
        for original_model, model_label in zip(original_models, [label, *labels[1:]], strict=True)
    )
    summaries = list(map(_summarize_model, original_models, _make_display_names(models), labels))
    spec = model.metadata.spec
    return {"models": summaries} | spec.build_report(
        model, compared_models, sources, overrides, backend
    )


def _require_comparable(models: Sequence[NamedModel]) -> None:
    """Raise `SettingError` unless all losses have one unit, so that they can share an axis."""
    expected_objective = _format_objective(models[0].model)
    for path, model in models[1:]:
        if (objective := _format_objective(model)) != expected_objective:
            raise SettingError(
                f"{format_option('compare')} needs a model that was trained to "
                f"{expected_objective}, but {path} was trained to {objective}"
            )


def _format_objective(model: Model) -> str:
    metadata = model.metadata
    task_name = metadata.task_config.task
    return f"{task_name} bytes" if metadata.text_format.bytes else task_name


def _make_display_names(models: Sequence[NamedModel]) -> list[str]:
    """Return the shortest path suffixes that distinguish `models`: a report may be published."""
    paths = [os.path.abspath(path).split(os.sep) if path else ["this model"] for path, _ in models]
    for component_count in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-component_count:]) for path in paths]
        if len(set(names)) == len(set(map(tuple, paths))):
            break
    return names


def _summarize_model(model: Model, name: str, label: str | None) -> Json:
    metadata = model.metadata
    training_config = metadata.training_config
    spec = metadata.spec
    return {
        "name": name,
        **metadata.architecture.to_dict(),
        **metadata.task_config.to_dict(),
        "label": metadata.labels.names[get_label_id(metadata, label)] if label else None,
        "isFineTuned": metadata.is_fine_tuned,
        "noun": spec.model_noun,
        "isSupervised": spec.is_supervised,
        "hasLabelTargets": spec.has_label_targets,
        "hasAlignedTargets": spec.has_aligned_targets,
        "hasMultipleReferences": spec.has_multiple_references,
        "hasNumericTargets": spec.has_numeric_targets,
        "hasNgramModel": spec.has_ngram_model,
        "parameters": len(model.parameters.flat),
        "hasIgnorePattern": bool(metadata.text_format.ignore),
        "isBytes": metadata.text_format.bytes,
        # Real-time recurrent learning does not truncate the gradient at window boundaries.
        "window": None if training_config.gradient == "rtrl" else training_config.seq_length,
        "hasDropout": bool(training_config.dropout or training_config.weight_drop),
        "scheduledSampling": training_config.scheduled_sampling,
        "step": metadata.step,
        "history": [vars(entry) for entry in metadata.history],
    }
