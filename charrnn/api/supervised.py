"""The public classes of the supervised tasks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from charrnn.api.base import BaseModel
from charrnn.api.inputs import PathLike, collect_sources, read_text_blocks
from charrnn.api.operations import compute_metrics, open_predictor
from charrnn.arrays import Floats
from charrnn.config.keywords import parse_keywords
from charrnn.config.schema import (
    BeamConfig,
    ColumnConfig,
    InputConfig,
    PrecisionConfig,
    RuntimeConfig,
)
from charrnn.data.sources import expand_inputs
from charrnn.data.tables.cells import parse_label
from charrnn.data.tables.frames import convert_pairs
from charrnn.errors import InputError
from charrnn.model.inputs import get_input_layout

if TYPE_CHECKING:
    from charrnn.tasks.predictor import Prediction

_SECTIONS = BeamConfig, ColumnConfig, InputConfig, PrecisionConfig, RuntimeConfig


class SupervisedModel(BaseModel):
    """A model that predicts a target for each text."""

    _prediction_sections = _SECTIONS

    def predict(self, texts: Iterable[Any], **settings: Any) -> list[Any]:
        """Return the most probable prediction for each of `texts`, or "" for a blank text.

        `texts` and `settings` are as in `top`.
        """
        return [row[0].text if row else "" for row in self.top(texts, 1, **settings)]

    def evaluate(self, pairs: Iterable[Any], **settings: Any) -> dict[str, Any]:
        """Return the metrics on `pairs`, which are (text, target) pairs or a table.

        `settings` are the options of `charrnn eval`, and the result is its JSON object.
        """
        return compute_metrics(
            self._model, [convert_pairs(pairs)], parse_keywords(settings, _SECTIONS)
        )

    def evaluate_files(self, *paths: PathLike, **settings: Any) -> dict[str, Any]:
        """Return the metrics on the tables at `paths`. `settings` are as in `evaluate`."""
        overrides = parse_keywords(settings, _SECTIONS)
        sources = collect_sources(paths, None, "evaluate() takes pairs")
        sources = expand_inputs(sources, InputConfig.from_overrides(overrides))
        return compute_metrics(self._model, sources, overrides)

    def to_onnx(self) -> bytes:
        """Return the model as a serialized ONNX graph."""
        from charrnn.export import to_onnx

        return to_onnx(self._model)


class Classifier(SupervisedModel):
    """Predicts a label for each text, of the type that the labels had in training."""

    def info(self) -> dict[str, Any]:
        """Return `BaseModel.info`, with a multi-label classifier's probability threshold."""
        if not self.metadata.spec.has_label_sets:
            return super().info()
        from charrnn.tasks.multilabel.predictor import get_threshold

        return super().info() | {"threshold": round(get_threshold(self._model), 6)}

    def top(self, texts: Iterable[Any], k: int = 5, **settings: Any) -> list[list[Prediction]]:
        """Return up to `k` (label, probability) predictions for each of `texts`.

        `texts` and `settings` are as in `BaseModel.top`.
        """
        return self._parse_labels(super().top(texts, k, **settings))

    def _parse_labels(self, predictions: list[list[Prediction]]) -> list[list[Prediction]]:
        """Return `predictions` with each label converted to the type that it had in training."""
        label_type = self.metadata.label_type
        if label_type == "str":
            return predictions
        labels = {name: parse_label(name, label_type) for name in self.metadata.labels.names}
        return [
            [prediction._replace(text=labels[prediction.text]) for prediction in row]
            for row in predictions
        ]

    def predict(self, texts: Iterable[Any], **settings: Any) -> list[Any]:
        """Return the most probable label for each of `texts`. `settings` are as in `top`.

        A blank text gets "", or None if the labels are not strings. A multi-label classifier
        returns a list for each text: the labels above its threshold, the most probable first.
        """
        if self.metadata.spec.has_label_sets:
            overrides = {**parse_keywords(settings, _SECTIONS), "format": "jsonl"}
            rows = self._parse_labels(self._run_predictor(texts, overrides))
            return [[prediction.text for prediction in row] for row in rows]
        blank_label = "" if self.metadata.label_type == "str" else None
        return [row[0].text if row else blank_label for row in self.top(texts, 1, **settings)]

    def predict_proba(self, texts: Iterable[Any], **settings: Any) -> Floats:
        """Return the probabilities (texts, labels), in the order of `info()["labels"]`.

        `texts` and `settings` are as in `top`. A blank text gets a row of NaN.
        """
        if isinstance(texts, str | bytes):
            raise InputError("texts must be a list of texts, not one text")
        overrides = parse_keywords(settings, _SECTIONS)
        blocks = [np.zeros((0, len(self.metadata.labels.names)), np.float32)]
        with open_predictor(self._model, overrides) as predictor:
            for block in read_text_blocks(texts, get_input_layout(self.metadata, overrides)):
                text_numbers = range(sum(map(len, blocks)) + 1, 2**62)
                indices = predictor.validate_texts(block, "text", text_numbers)
                blocks.append(np.full((len(block), blocks[0].shape[1]), np.nan, np.float32))
                if indices:
                    prepared_texts = [predictor.prepare_text(block[index]) for index in indices]
                    blocks[-1][indices] = predictor.compute_probabilities(prepared_texts)
        return np.concatenate(blocks)


class Regressor(SupervisedModel):
    """Predicts a number for each text."""

    def info(self) -> dict[str, Any]:
        """Return `BaseModel.info`, with the mean and standard deviation of the targets."""
        scale = self.metadata.target_scale
        assert scale
        return super().info() | {"target_mean": scale.mean, "target_std": scale.std}

    def predict(self, texts: Iterable[Any], **settings: Any) -> list[float]:
        """Return the number for each of `texts`, or NaN for a blank text.

        `texts` and `settings` are as in `BaseModel.top`.
        """
        rows = self._run_predictor(texts, parse_keywords(settings, _SECTIONS))
        return [float(row[0].text) if row else math.nan for row in rows]


class Tagger(SupervisedModel):
    """Predicts an edited version of each text, or a tag for each of its characters."""


class Translator(SupervisedModel):
    """Predicts an output sequence for each text."""
