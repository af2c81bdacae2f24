"""Scoring of input sources, as one summary or per segment."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser
from charrnn.data.sources import InMemoryText, Source, get_source_name
from charrnn.data.vocabulary import count_utf8_bytes, to_code_points
from charrnn.errors import InputError, SettingError
from charrnn.model.model import Model
from charrnn.scoring.adaptive import AdaptiveScorer
from charrnn.scoring.aggregation import (
    ScoreStatistics,
    StatisticsAccumulator,
    Summary,
    compute_score_statistics,
)
from charrnn.scoring.blocks import group_into_blocks, prefetch_items
from charrnn.scoring.rows import ScoredSegments
from charrnn.scoring.scorer import SCORING_BLOCK_SIZE, Scorer, StreamContext
from charrnn.scoring.scores import Scores
from charrnn.scoring.segmentation import Segmenter, Segments


class Chunk(NamedTuple):
    """Consecutive text from `source`. An empty `text` marks the end of the source."""

    source: Source
    text: str
    is_first: bool


class Evaluation:
    """Reads text in a model's format, scores it in blocks and aggregates the losses.

    `alternative_count` and `context` are as for `Scorer`. `adapt` selects dynamic evaluation,
    which ignores `context`.
    """

    def __init__(
        self,
        model: Model,
        input_config: InputConfig,
        backend: Backend,
        alternative_count: int = 0,
        adapt: bool = False,
        context: StreamContext | None = None,
    ) -> None:
        text_format = model.metadata.text_format
        self._reader = TextReader(text_format, input_config)
        self._records = RecordParser(text_format)
        self._segmenter = Segmenter(text_format, input_config)
        self._scorer = (
            AdaptiveScorer(model, backend, alternative_count)
            if adapt
            else Scorer(model, backend, alternative_count, context)
        )

    def summarize_sources(self, sources: Sequence[Source]) -> Summary:
        """Return one summary of all `sources`. The state is reset at the start of each."""
        nats = 0.0
        char_count = unknown_count = byte_count = 0
        for _, text, scores in self._score_blocks(sources):
            nats += float(scores.nats.sum(dtype=np.float64))
            char_count += len(text)
            unknown_count += int(scores.unknown.sum())
            byte_count += self._count_bytes(text)
        if not char_count:
            source_name = get_source_name(sources[0]) if len(sources) == 1 else "the text"
            raise InputError(f"{source_name} is empty")
        return Summary.from_totals(nats, char_count, unknown_count, byte_count)

    def summarize_rows(self, texts: list[str]) -> Summary:
        """Return one summary of `texts`, which are the cells of a table's text column."""
        text, scores, _ = self._score_texts(self._terminate_rows(texts))
        nats = float(scores.nats.sum(dtype=np.float64))
        unknown_count = int(scores.unknown.sum())
        return Summary.from_totals(nats, len(text), unknown_count, self._count_bytes(text))

    def score_rows(self, texts: list[str]) -> ScoreStatistics:
        """Return the statistics of each of `texts`, the cells of a table's text column."""
        return self._compute_text_statistics(self._terminate_rows(texts))

    def score_segments(self, sources: Sequence[Source], per: str) -> Iterator[ScoredSegments]:
        """Score each segment of `sources`, where `per` is char, word, line, record or file.

        Results are yielded when a block is full and, except per file, when the input is idle.
        """
        if per == "row":
            raise SettingError(
                "per='row' is only supported on the command line; use score_each() to score the "
                "rows of a table"
            )
        if per == "file":
            yield from self._score_files(sources)
            return
        split_source = {
            "char": self._segmenter.split_characters,
            "word": self._segmenter.split_words,
            "line": self._segmenter.split_lines,
        }.get(per, self._segmenter.split_records)
        batches: Iterable[Segments | None] = (
            segments for source in sources for segments in split_source(source)
        )
        if not all(isinstance(source, InMemoryText) for source in sources):
            batches = prefetch_items(batches)
        block_size = SCORING_BLOCK_SIZE // 4 if per == "char" else SCORING_BLOCK_SIZE
        for block in group_into_blocks(batches, Segments.compute_size, block_size):
            yield from self._score_segment_block(block)

    def compute_bits_per_char(self, texts: Iterable[str]) -> list[float]:
        """Return the bits per character of each of `texts` scored alone, or 0 for an empty one."""
        delimited_texts = (
            "".join(self._records.parse_chunks([self._reader.normalize_text(text)]))
            for text in texts
        )
        means = []
        for block in group_into_blocks(delimited_texts, len, SCORING_BLOCK_SIZE):
            means += self._compute_text_statistics(block).mean.tolist()
        return means

    def build_adapted_model(self) -> Model:
        """Return the model as updated by dynamic evaluation. Requires `adapt=True`."""
        assert isinstance(self._scorer, AdaptiveScorer)
        return self._scorer.build_adapted_model()

    def normalize_text(self, text: str) -> str:
        """Return `text` decoded and normalized as if it had been read from a file."""
        return "".join(self._reader.read_chunks(InMemoryText.from_text(text)))

    def _terminate_rows(self, texts: list[str]) -> list[str]:
        """Return each of `texts` as one record, or as one line if the model has no records."""
        if self._reader.is_bytes:
            texts = [text.encode().decode("latin-1") for text in texts]
        if self._records.ignore_filter:
            texts = ["".join(self._records.remove_ignored([text])) for text in texts]
        terminator = self._records.end_mark if self._records.has_records else "\n"
        return [text + terminator for text in texts]

    def _score_texts(self, texts: list[str]) -> tuple[str, Scores, Ints]:
        """Score `texts` independently. Return their concatenation, its scores and their lengths."""
        text = "".join(texts)
        lengths = np.fromiter(map(len, texts), np.int64)
        reset_offsets = (np.cumsum(lengths) - lengths)[lengths > 0]
        return text, self._score_text(text, reset_offsets), lengths

    def _compute_text_statistics(self, texts: list[str]) -> ScoreStatistics:
        _, scores, lengths = self._score_texts(texts)
        return compute_score_statistics(scores.nats, scores.unknown, lengths)

    def _count_bytes(self, text: str) -> int:
        return (
            len(text)
            if self._reader.is_bytes
            else int(count_utf8_bytes(to_code_points(text)).sum())
        )

    def _score_segment_block(self, block: list[Segments]) -> Iterator[ScoredSegments]:
        """Score `block` in one call, and yield each element with its slice of the results."""
        lengths = np.concatenate([segments.lengths for segments in block])
        resets_state = np.concatenate([segments.resets_state for segments in block])
        text = "".join(segments.model_input for segments in block)
        scores = self._score_text(text, (np.cumsum(lengths) - lengths)[resets_state])
        statistics = compute_score_statistics(scores.nats, scores.unknown, lengths)
        row_span = char_span = slice(0, 0)
        for segments in block:
            row_span = slice(row_span.stop, row_span.stop + len(segments.texts))
            char_span = slice(char_span.stop, char_span.stop + len(segments.model_input))
            yield ScoredSegments(
                segments,
                ScoreStatistics._make(column[row_span] for column in statistics),
                Scores._make(column[char_span] for column in scores),
            )

    def _score_files(self, sources: Sequence[Source]) -> Iterator[ScoredSegments]:
        """Yield the statistics of each of `sources`, without per-character scores."""
        accumulator = StatisticsAccumulator()
        for chunks, _, scores in self._score_blocks(sources):
            offset = 0
            for source, text, _ in chunks:
                if text:
                    span = slice(offset, offset + len(text))
                    offset = span.stop
                    accumulator.add_chunk(scores.nats[span], scores.unknown[span])
                else:
                    statistics = accumulator.get_statistics()
                    yield ScoredSegments(
                        _make_file_segment(source), statistics, Scores.allocate(0, 0)
                    )
                    accumulator = StatisticsAccumulator()

    def _score_text(self, text: str, reset_offsets: Ints) -> Scores:
        is_start = np.zeros(len(text), bool)
        is_start[reset_offsets] = True
        return self._scorer.score(to_code_points(text), is_start)

    def _read_chunks(self, sources: Sequence[Source]) -> Iterator[Chunk]:
        for source in sources:
            texts = filter(None, self._records.parse_chunks(self._reader.read_chunks(source)))
            yield from (Chunk(source, text, index == 0) for index, text in enumerate(texts))
            yield Chunk(source, "", False)

    def _score_blocks(self, sources: Sequence[Source]) -> Iterator[tuple[list[Chunk], str, Scores]]:
        """Yield each block of chunks from `sources`, its concatenated text and its scores."""
        for block in group_into_blocks(
            self._read_chunks(sources), lambda chunk: len(chunk.text), SCORING_BLOCK_SIZE
        ):
            lengths = np.array([len(chunk.text) for chunk in block])
            is_first = np.array([chunk.is_first for chunk in block])
            text = "".join(chunk.text for chunk in block)
            yield block, text, self._score_text(text, (np.cumsum(lengths) - lengths)[is_first])


def _make_file_segment(source: Source) -> Segments:
    """Return a single segment that represents all of `source`. Its text is the source's name."""
    return Segments(
        source=source,
        line_numbers=np.ones(1, np.int64),
        offsets=np.zeros(1, np.int64),
        texts=[get_source_name(source) if isinstance(source, InMemoryText) else source],
        model_input="",
        lengths=np.zeros(1, np.int64),
        resets_state=np.ones(1, bool),
    )
