"""Output of `eval --per` for text segments: tab-separated text, JSON lines or CSV."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from charrnn.cli import console
from charrnn.cli.writers import format_source_name, open_table_writer
from charrnn.config.schema import ScoringConfig

if TYPE_CHECKING:
    from charrnn.arrays import Ints
    from charrnn.model.metadata import ModelMetadata
    from charrnn.scoring.rows import ScoredSegments

_END_OF_RECORD = "<end>"


class SegmentWriter:
    """Writes a row in `output_format` for each segment that `scoring_config` selects."""

    def __init__(
        self, scoring_config: ScoringConfig, output_format: str, metadata: ModelMetadata
    ) -> None:
        from charrnn.data.records import get_end_mark
        from charrnn.scoring.rows import Row, RowSelector

        self._selector = RowSelector(scoring_config, metadata)
        self._output_format = output_format
        self._unit = scoring_config.per
        self._statistic_name = scoring_config.by
        self._symbols = metadata.vocabulary.symbols
        self._is_bytes = metadata.text_format.bytes
        self._end_mark = get_end_mark(metadata.text_format)
        writes_raw_bytes = self._is_bytes and output_format == "text" and self._unit == "line"
        self._stdout = console.StdoutWriter(writes_raw_bytes)
        self._field_names = list(Row._fields[:-1])  # all but "bits"
        if self._unit == "file":
            self._field_names.remove("text")
        if output_format == "json" and self._unit == "char":
            self._field_names.append("alternatives")
        self._table_writer = open_table_writer(output_format, self._field_names)

    def write_segments(self, scored: ScoredSegments) -> None:
        indices = self._selector.select_segments(scored)
        if not self._table_writer:
            self._write_text(scored, indices)
            return
        columns = self._selector.build_columns(scored, indices, 4)
        source_name = format_source_name(scored.segments.source, self._output_format)
        columns["file"] = [source_name] * len(indices)
        is_csv = self._output_format == "csv"
        if self._is_bytes and (self._unit != "char" or is_csv):
            columns["text"] = [
                text and console.decode_model_text(text, is_bytes=True) for text in columns["text"]
            ]
        if is_csv and self._unit != "file":
            columns["text"] = list(map(self._format_csv_text, columns["text"]))
        if "alternatives" in self._field_names:
            columns["alternatives"] = self._build_alternatives(scored, indices)
        self._table_writer.write_columns(columns[name] for name in self._field_names)

    def _write_text(self, scored: ScoredSegments, indices: Ints) -> None:
        """Write a line with the score and the text of each segment at `indices`."""
        scores = getattr(scored.statistics, self._statistic_name)[indices].tolist()
        texts = self._format_texts([scored.segments.texts[index] for index in indices.tolist()])
        lines = [f"{score:.4f}\t{text}\n" for score, text in zip(scores, texts, strict=True)]
        self._stdout.write("".join(lines))

    def _build_alternatives(self, scored: ScoredSegments, indices: Ints) -> list[Any]:
        """Return the most probable symbols, with their probabilities, at each of `indices`."""
        probabilities = scored.scores.probabilities[indices].astype(float).round(6).tolist()
        return [
            [
                {"text": self._symbols[symbol_id], "probability": probability}
                for symbol_id, probability in zip(*row, strict=True)
            ]
            for row in zip(scored.scores.top_ids[indices].tolist(), probabilities, strict=True)
        ]

    def _format_csv_text(self, text: str | None) -> str:
        """Name the end of a record, and remove the carriage return of a byte model's line."""
        if text is None:
            return _END_OF_RECORD
        return text.removesuffix("\r") or (text if self._unit == "char" else "")

    def _format_texts(self, texts: list[str]) -> Iterable[str]:
        """Return `texts` for the text format: lines unchanged, and other segments escaped."""
        if self._unit == "line":
            return texts
        if self._unit == "file":
            return (console.escape_to_single_line(console.decode_as_utf8(name)) for name in texts)
        escaped_texts = {
            text: console.escape_to_single_line(console.decode_model_text(text, self._is_bytes))
            for text in set(texts) - {self._end_mark}
        }
        return (escaped_texts.get(text, _END_OF_RECORD) for text in texts)
