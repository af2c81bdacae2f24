"""The base class of the public model classes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from charrnn.api.inputs import PathLike, collect_sources, read_text_blocks
from charrnn.api.operations import open_predictor, render_report
from charrnn.config.keywords import Sections, convert_keyword, index_settings, parse_keywords
from charrnn.config.options import Overrides
from charrnn.config.schema import (
    ColumnConfig,
    InputConfig,
    LabelConfig,
    PredictionConfig,
    ReportConfig,
    RuntimeConfig,
)
from charrnn.errors import InputError
from charrnn.model.inputs import get_input_layout
from charrnn.model.model import Model

if TYPE_CHECKING:
    from charrnn.tasks.predictor import Prediction


class BaseModel:
    """A trained model. It is immutable, so it is thread-safe, and it can be pickled."""

    _prediction_sections: ClassVar[Sections]  # the options that `top` accepts

    def __init__(self, model: Model) -> None:
        self._model = model
        self.metadata = model.metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)

    def __repr__(self) -> str:
        architecture = self.metadata.architecture
        size = f"{architecture.layers}×{architecture.hidden}"
        return f"<{type(self).__name__} {architecture.cell} {size}>"

    def save(self, path: PathLike) -> None:
        """Write the model file at `path`, atomically replacing any existing file."""
        from charrnn.io.output_paths import lock_output

        with lock_output(os.fspath(path)):
            self._model.save(Path(path))

    def info(self) -> dict[str, Any]:
        """Return the model's settings and training history, as `charrnn info` does in JSON."""
        metadata = self.metadata
        text_columns = metadata.columns.column
        return {
            **metadata.architecture.to_dict(),
            "parameters": len(self._model.parameters.flat),
            "step": metadata.step,
            "val_loss": metadata.val_loss,
            **metadata.task_config.to_dict(),
            **metadata.columns.to_dict(),
            "column": list(text_columns)
            if len(text_columns) > 1
            else next(iter(text_columns), None),
            **asdict(metadata.normalization),
            "labels": list(metadata.labels.names),
            **metadata.text_format.to_dict(),
            **metadata.training_config.to_dict(),
            **metadata.vocabulary.to_dict(),
            "history": [vars(entry).copy() for entry in metadata.history],
        }

    def report(self, *paths: PathLike, text: str | None = None, **settings: Any) -> str:
        """Return the HTML report on the files at `paths` and on the in-memory `text`.

        `settings` are the options of `charrnn inspect`.
        """
        sections = ReportConfig, LabelConfig, ColumnConfig, InputConfig, RuntimeConfig
        sources = collect_sources(paths, text)
        return render_report(self._model, sources, parse_keywords(settings, sections))

    def top(self, texts: Iterable[Any], k: int = 5, **settings: Any) -> list[list[Prediction]]:
        """Return up to `k` (text, probability) predictions for each text, the most probable first.

        `texts` is a list, a Series or an array, or a table with the model's columns. `settings` are
        the options of `charrnn predict`.
        """
        k = _parse_prediction_count(k)
        overrides = parse_keywords(settings, self._prediction_sections, "k")
        return self._run_predictor(texts, {**overrides, "top": k})

    def _run_predictor(self, texts: Iterable[Any], overrides: Overrides) -> list[list[Prediction]]:
        """Return the predictions of `charrnn predict` for `texts`, with the options `overrides`."""
        if isinstance(texts, str | bytes):
            raise InputError("texts must be a list of texts, not one text")
        k = overrides.get("top", 1)
        predictions: list[list[Prediction]] = []
        with open_predictor(self._model, overrides) as predictor:
            for block in read_text_blocks(texts, get_input_layout(self.metadata, overrides)):
                text_numbers = range(len(predictions) + 1, 2**62)
                predictions += predictor.predict_texts(block, k, "text", text_numbers)
        return predictions


def _parse_prediction_count(k: Any) -> int:
    """Validate `k` as the option `top`, under the name that Python callers use."""
    setting = replace(index_settings([PredictionConfig])["top"], name="k", default=1)
    prediction_count: int = convert_keyword(setting, k)
    setting.validate_value(prediction_count)
    return prediction_count
