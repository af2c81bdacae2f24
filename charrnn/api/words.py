"""The public class of word taggers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from charrnn.api.inputs import read_text_blocks
from charrnn.api.operations import open_predictor
from charrnn.api.supervised import Tagger
from charrnn.config.keywords import parse_keywords
from charrnn.data.sources import InMemoryText
from charrnn.data.tables.cells import format_tokens
from charrnn.data.tables.frames import is_frame
from charrnn.errors import InputError
from charrnn.model.inputs import get_input_layout

if TYPE_CHECKING:
    from charrnn.tasks.predictor import Prediction


class WordTagger(Tagger):
    """Predicts a tag for each word. A text may also be a list of tokens."""

    def top(self, texts: Iterable[Any], k: int = 5, **settings: Any) -> list[list[Prediction]]:
        """Return up to `k` (tags, probability) predictions for each of `texts`.

        The tags are one string, with a space between them. `settings` are as in `BaseModel.top`.
        """
        return super().top(_join_token_lists(texts), k, **settings)

    def annotate(self, texts: Iterable[Any], **settings: Any) -> list[dict[str, Any]]:
        """Return each text's `tokens` and, for BIO tags, its `spans`, as `predict` does in JSON.

        `texts` and `settings` are as in `top`.
        """
        overrides = parse_keywords(settings, self._prediction_sections)
        layout = get_input_layout(self.metadata, overrides)
        annotations: list[dict[str, Any]] = []
        with open_predictor(self._model, overrides) as predictor:
            for block in read_text_blocks(_join_token_lists(texts), layout, normalizes=False):
                InMemoryText.from_text("".join(block))  # raises for a lone surrogate
                text_numbers = range(len(annotations) + 1, 2**62)
                predictions = predictor.predict_texts(block, 1, "text", text_numbers)
                annotations += map(predictor.annotate_text, block, predictions)
        return annotations


def _join_token_lists(texts: Iterable[Any]) -> Iterable[Any]:
    """Return `texts`, with each list or array of tokens replaced by a text."""
    if isinstance(texts, str | bytes):
        raise InputError("texts must be a list of texts, not one text")
    if is_frame(texts) or not isinstance(texts, Iterable):
        return texts

    def iter_texts() -> Iterator[Any]:
        for item in texts:
            is_token_list = isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1
            yield format_tokens(list(item)) if is_token_list else item

    return iter_texts()
