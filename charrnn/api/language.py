"""The public class of language models."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Set
from contextlib import AbstractContextManager
from itertools import chain
from typing import TYPE_CHECKING, Any

from charrnn.api.base import BaseModel
from charrnn.api.inputs import PathLike, collect_sources, read_text_blocks
from charrnn.api.operations import open_evaluation, open_sampler, score_table, select_label
from charrnn.api.state import State
from charrnn.config.keywords import parse_keywords
from charrnn.config.options import InMemory, Overrides, make_conflict_error
from charrnn.config.schema import (
    AdaptationConfig,
    BeamConfig,
    ColumnConfig,
    CompletionConfig,
    InputColumnConfig,
    InputConfig,
    LabelConfig,
    PrecisionConfig,
    RuntimeConfig,
    SamplingConfig,
    ScoringConfig,
)
from charrnn.data.sources import InMemoryText, expand_inputs
from charrnn.data.tables import frames
from charrnn.errors import InputError, SettingError
from charrnn.model.inputs import get_input_layout

# The back end loads on first use, so that loading a model and reading its metadata stay fast.
if TYPE_CHECKING:
    from charrnn.scoring.aggregation import Summary
    from charrnn.scoring.evaluation import Evaluation
    from charrnn.scoring.rows import Row
    from charrnn.tasks.predictor import Prediction


Context = str | State  # the unscored text that precedes a scored one
_SCORING_SECTIONS = AdaptationConfig, LabelConfig, InputConfig, PrecisionConfig, RuntimeConfig


class LanguageModel(BaseModel):
    """Generates, completes and scores text.

    A model with labels takes `label` in each method. A byte model encodes a str as UTF-8, and
    returns invalid bytes as surrogate escapes.
    """

    _prediction_sections = (
        BeamConfig,
        CompletionConfig,
        InputColumnConfig,
        LabelConfig,
        PrecisionConfig,
        RuntimeConfig,
    )

    def sample(
        self,
        prime: str = "",
        *,
        length: int | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> str:
        """Return one sample, including the prompt `prime` and without a final newline.

        `length` is the number of new characters, and `seed` makes the result reproducible.
        `settings` are the other options of `charrnn sample`.
        """
        return self.samples(1, prime, length=length, seed=seed, **settings)[0]

    def samples(self, count: int, prime: str = "", **settings: Any) -> list[str]:
        """Return a batch of `count` samples. `prime` and `settings` are as in `sample`."""
        overrides = self._parse_sampling_keywords(settings, count, prime)
        with open_sampler(self._model, overrides) as sampler:
            if sampler.is_endless:
                raise SettingError("length=-1 never ends; pass stop=, or use stream()")
            return [
                self._decode_text(text) for batch in sampler.iter_samples() for text, _, _ in batch
            ]

    def stream(self, prime: str = "", **settings: Any) -> Iterator[str]:
        """Yield one sample in chunks, as it is generated. With `length=-1` it is endless.

        `prime` and `settings` are as in `sample`.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        overrides = self._parse_sampling_keywords(settings, 1, prime)
        with open_sampler(self._model, overrides) as sampler:
            for text, is_last, _ in chain.from_iterable(sampler.iter_chunks()):
                yield (
                    decoder.decode(text.encode("latin-1"), is_last)
                    if self.metadata.text_format.bytes
                    else text
                )

    def complete(self, text: str, k: int = 5, **settings: Any) -> list[Prediction]:
        """Return the `k` most probable completions of `text`, each as (whole text, probability).

        `settings` are as in `top`.
        """
        return self.top([text], k, **settings)[0]

    def fill(self, text: str, blank: str = "_", **settings: Any) -> str:
        """Return `text` with the most probable character at each mask character `blank`.

        `settings` are as in `top`.
        """
        predictions = self.top([text], 1, blank=blank, **settings)[0]
        return predictions[0].text if predictions else text

    def score(self, text: str | bytes, context: Context = "", **settings: Any) -> Summary:
        """Return the loss on `text`, as `charrnn eval` summarizes it. `settings` are its options.

        `context` is a text or a `State` that precedes `text` and is not scored.
        """
        with self._open_evaluation(
            _parse_scoring_keywords(settings), context=context
        ) as evaluation:
            return evaluation.summarize_sources([InMemoryText.from_text(text)])

    def score_files(self, *paths: PathLike, **settings: Any) -> Summary:
        """Return the loss on the files and directories at `paths`. `settings` are as in `score`."""
        overrides = parse_keywords(settings, (*_SCORING_SECTIONS, ColumnConfig))
        sources = collect_sources(paths, None, "score() takes a text in memory")
        sources = expand_inputs(sources, InputConfig.from_overrides(overrides))
        if any(map(get_input_layout(self.metadata, overrides).reads_as_table, sources)):
            return score_table(self._model, sources, overrides)
        with self._open_evaluation(overrides) as evaluation:
            return evaluation.summarize_sources(sources)

    def evaluate(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> Summary:
        """Return the loss on (text, label) `pairs`, with each text conditioned on its label.

        `settings` are as in `score`.
        """
        return score_table(
            self._model,
            [frames.convert_pairs(pairs)],
            parse_keywords(settings, (*_SCORING_SECTIONS, ColumnConfig)),
        )

    def score_each(
        self, texts: Iterable[str], context: Context = "", **settings: Any
    ) -> list[float]:
        """Return the bits per character of each of `texts`, computed as a batch.

        An empty text scores 0. `context` and `settings` are as in `score`.
        """
        if isinstance(texts, str):
            raise InputError("texts must be a list of texts; score() takes one text")
        overrides = parse_keywords(settings, (*_SCORING_SECTIONS, InputColumnConfig), "context")
        layout = get_input_layout(self.metadata, overrides)
        with self._open_evaluation(overrides, context=context) as evaluation:
            if self.metadata.text_format.bytes and not frames.is_frame(texts):
                return evaluation.compute_bits_per_char(map(evaluation.normalize_text, texts))
            strings = chain.from_iterable(read_text_blocks(texts, layout, normalizes=False))
            return evaluation.compute_bits_per_char(map(evaluation.normalize_text, strings))

    def rows(
        self,
        text: str | bytes | Iterable[str],
        per: str = "line",
        context: Context = "",
        **settings: Any,
    ) -> list[Row]:
        """Return a row of scores for each segment of `text`, a string or an iterable of lines.

        `per` is the kind of segment, such as "char", "word" or "line". `context` and `settings` are
        as in `score`, and `by`, `above`, `below` and `rarest` select rows.
        """
        from charrnn.scoring.rows import RowSelector

        overrides = parse_keywords(
            {**settings, "per": per}, (ScoringConfig, *_SCORING_SECTIONS), "context"
        )
        selector = RowSelector(ScoringConfig.from_overrides(overrides), self.metadata)
        with self._open_evaluation(overrides, context=context) as evaluation:
            blocks = evaluation.score_segments(
                [InMemoryText.from_text(_join_lines(text))], overrides["per"]
            )
            rows = [row for block in blocks for row in selector.build_rows(block)]
        if self.metadata.text_format.bytes:
            rows = [row._replace(text=row.text and self._decode_text(row.text)) for row in rows]
        return rows

    def adapted(self, text: str | bytes, **settings: Any) -> LanguageModel:
        """Return a copy adapted to `text` by dynamic evaluation. `settings` are as in `score`."""
        with self._open_evaluation(
            {**_parse_scoring_keywords(settings), "adapt": True}
        ) as evaluation:
            evaluation.summarize_sources([InMemoryText.from_text(text)])
            return LanguageModel(evaluation.build_adapted_model())

    def state(self, text: str | bytes = "", **settings: Any) -> State:
        """Return the recurrent state after `text`, which can be copied and advanced.

        `settings` may be `label`, `precision`, `device` and `threads`.
        """
        state = self._make_initial_state(
            parse_keywords(settings, (LabelConfig, PrecisionConfig, RuntimeConfig), "text")
        )
        return state.advance(text) if text != "" else state

    def predict(self, text: str = "", **settings: Any) -> dict[str, float]:
        """Return the distribution of the character after `text`, as `State.predict` does.

        `settings` are as in `state`.
        """
        return self.state(text, **settings).predict()

    def to_onnx(self, label: str | None = None) -> bytes:
        """Return the model as a serialized ONNX graph, conditioned on `label` if it has labels."""
        from charrnn.export import to_onnx

        return to_onnx(select_label(self._model, label))

    def to_javascript(self, label: str | None = None) -> str:
        """Return the model as an ES module. It has all labels, unless `label` selects one."""
        from charrnn.export.javascript.module import render_module

        return render_module(select_label(self._model, label) if label else self._model)

    def to_html(self, label: str | None = None, title: str = "Text generator") -> str:
        """Return an offline page named `title` that samples from `to_javascript(label)`."""
        from charrnn.export.javascript.module import render_page

        return render_page(select_label(self._model, label) if label else self._model, title)

    def _open_evaluation(
        self, overrides: Overrides, context: Context = ""
    ) -> AbstractContextManager[Evaluation]:
        """Open an evaluation of texts that follow `context`."""
        if context and overrides.get("adapt"):
            raise make_conflict_error("context", "adapt")
        if isinstance(context, State):
            overrides = {"label": context.label, **overrides}
            if context.model_key != self._get_model_key(overrides):
                raise SettingError("context= is a state of another model, or of another label")
        elif context:
            context = self._make_initial_state(overrides).advance(context)
        stream_context = context.stream_context if isinstance(context, State) else None
        return open_evaluation(self._model, overrides, context=stream_context)

    def _make_initial_state(self, overrides: Overrides) -> State:
        return State(
            select_label(self._model, overrides.get("label")),
            overrides,
            self._get_model_key(overrides),
        )

    def _get_model_key(self, overrides: Overrides) -> str:
        """Return a key that distinguishes the states of this model and label from all others."""
        return f"{self.metadata.run_id} {self.metadata.step} {overrides.get('label')}"

    def _parse_sampling_keywords(
        self, settings: dict[str, Any], count: int, prime: str
    ) -> Overrides:
        """Return the sampling overrides, with any in-memory `exclude` converted to sources."""
        excluded = settings.get("exclude")
        if isinstance(excluded, Set) or hasattr(excluded, "tolist"):  # a Series or an array too
            excluded = InMemory([text for text in excluded if not frames.is_missing(text)])  # type: ignore[union-attr]
        if frames.is_frame(excluded):
            excluded = InMemory(frames.convert_pairs(excluded))  # type: ignore[arg-type]
        elif isinstance(excluded, InMemory):
            texts = InMemoryText.from_texts(excluded.content)
            if self.metadata.text_format.records == "line" and all(text.encoding for text in texts):
                # One long source is read much faster than many short ones.
                texts = [InMemoryText(b"\n".join(text.content for text in texts), "utf-8")]
            excluded = InMemory(texts)
        elif isinstance(excluded, str | list | tuple):
            paths = [excluded] if isinstance(excluded, str) else excluded
            hint = "exclude= takes texts in memory in a set, or in charrnn.InMemory"
            collect_sources([path for path in paths if not isinstance(path, InMemory)], None, hint)
        keywords = {**settings, "count": count, "prime": prime, "exclude": excluded}
        return parse_keywords(
            keywords, (SamplingConfig, InputColumnConfig, LabelConfig, InputConfig, RuntimeConfig)
        )

    def _decode_text(self, text: str) -> str:
        """Decode a byte model's output, which has one code point per byte, as UTF-8."""
        is_bytes = self.metadata.text_format.bytes
        return text.encode("latin-1").decode("utf-8", "surrogateescape") if is_bytes else text


def _parse_scoring_keywords(settings: dict[str, Any]) -> Overrides:
    return parse_keywords(settings, _SCORING_SECTIONS, "context")


def _join_lines(lines: str | bytes | Iterable[str]) -> str | bytes:
    if isinstance(lines, str | bytes):
        return lines
    if frames.is_frame(lines):
        raise InputError(
            'text is a table, not a list of lines; pass one column, as in table["text"]'
        )
    terminated_lines = []
    for line_number, line in enumerate(lines, 1):
        if not isinstance(line, str) or "\n" in line[:-1]:
            raise InputError(
                f"item {line_number:,} is not one line of text; pass a multi-line text as a str"
            )
        terminated_lines.append(line.removesuffix("\n") + "\n")
    return "".join(terminated_lines)
