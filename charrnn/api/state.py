"""A language model's recurrent state, for incremental prediction."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Self

import numpy as np

from charrnn.api.operations import open_inference_backend
from charrnn.config.options import Overrides
from charrnn.config.schema import InputConfig
from charrnn.data.reader import TextReader
from charrnn.data.sources import InMemoryText
from charrnn.data.vocabulary import to_code_points
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax

if TYPE_CHECKING:
    from charrnn.scoring.scorer import StreamContext

END = "<end>"
UNKNOWN = "<unknown>"


class State:
    """The recurrent state after some text. A call's cost does not depend on that text's length."""

    def __init__(self, model: Model, overrides: Overrides, model_key: str) -> None:
        self._model = model
        self._overrides = overrides
        self.model_key = model_key
        self.label = overrides.get("label")
        self.stream_context: StreamContext | None = None  # never mutated, so copies share it

    def advance(self, text: str | bytes) -> Self:
        """Feed `text` to the model in place, and return self, as in `state.copy().advance("e")`."""
        from charrnn.scoring.scorer import Scorer

        reader = TextReader(self._model.metadata.text_format, InputConfig())
        code_points = to_code_points("".join(reader.read_chunks(InMemoryText.from_text(text))))
        with open_inference_backend(self._overrides) as backend:
            scorer = Scorer(self._model, backend, context=self.stream_context)
            scorer.advance_state(code_points)
        self.stream_context = scorer.state, scorer.last_id
        return self

    def copy(self) -> Self:
        """Return a state that advances independently of this one."""
        return copy.copy(self)

    def predict(self) -> dict[str, float]:
        """Return the next character's distribution, the most probable first.

        `UNKNOWN` is a key too, and so is `END` if the vocabulary has an end symbol.
        """
        vocabulary = self._model.metadata.vocabulary
        with open_inference_backend(self._overrides) as backend:
            network = self._model.bind_network(backend)
            state, last_id = self.stream_context or (
                network.make_zero_state(1),
                vocabulary.start_id,
            )
            probabilities = softmax(network.predict_logits(np.array([last_id]), state)[0][0])
        names = [symbol or UNKNOWN for symbol in vocabulary.symbols]
        if vocabulary.end_id is not None:
            names[vocabulary.end_id] = END
        order = np.argsort(-probabilities, kind="stable")
        sorted_names = [names[symbol_id] for symbol_id in order.tolist()]
        return dict(zip(sorted_names, probabilities[order].tolist(), strict=True))
