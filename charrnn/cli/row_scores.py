"""`eval --per row`: a language model's scores for each row of a table."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

from charrnn.cli import console
from charrnn.cli.writers import AppendingWriter, format_source_name, open_table_writer
from charrnn.config import schema
from charrnn.config.options import Overrides

if TYPE_CHECKING:
    from charrnn.data.sources import Source
    from charrnn.model.model import Model

APPENDED_FIELDS = "chars", "total", "mean", "peak"


def write_row_scores(model: Model, sources: Sequence[Source], overrides: Overrides) -> None:
    """Score each row of the tables in `sources` with `model`, and write the results.

    An empty row has no scores. It is still written, unless `overrides` filters rows by score.
    """
    from charrnn.api.operations import open_table_scorer
    from charrnn.scoring.aggregation import ScoreStatistics
    from charrnn.scoring.blocks import group_into_blocks, merge_blocks, prefetch_items
    from charrnn.scoring.rows import RowSelector
    from charrnn.scoring.scorer import SCORING_BLOCK_SIZE

    scoring_config = schema.ScoringConfig.from_overrides(overrides)
    output_format = schema.ScoreOutputConfig.from_overrides(overrides).format
    selector = RowSelector(scoring_config, model.metadata)
    is_filtered = bool(overrides.keys() & {"above", "below", "rarest"})
    appender = None
    if overrides.get("append"):
        appender = AppendingWriter(APPENDED_FIELDS, prefers_json=output_format == "json")
    field_names = "file", "line", "text", *ScoreStatistics._fields
    table_writer = None if appender else open_table_writer(output_format, field_names)
    with open_table_scorer(model, overrides) as (scorer, reader):
        for source in sources:
            table = reader.open_table(source, keeps_rows=bool(appender))
            if appender:
                appender.start_table(table)
            block_pairs = ((reader.convert_block(table, block), block.rows) for block in table)
            for group in group_into_blocks(
                prefetch_items(block_pairs),
                lambda pair: pair[0].count_characters(),
                SCORING_BLOCK_SIZE,
            ):
                examples = merge_blocks([example_block for example_block, _ in group])
                is_scored = reader.get_complete_row_mask(examples)
                scored_indices = list(compress(range(len(is_scored)), is_scored))
                statistics = scorer.score_rows(examples.select_rows(is_scored))
                columns: dict[str, list[Any]] = {
                    name: _fill_unscored_rows(values.round(4).tolist(), is_scored, name)
                    for name, values in statistics._asdict().items()
                }
                columns["file"] = [format_source_name(source, output_format)] * len(is_scored)
                columns["line"] = examples.line_numbers
                columns["text"] = examples.texts
                columns["row"] = [row for _, rows in group for row in rows]
                if is_filtered:
                    selected_indices = [
                        scored_indices[index] for index in selector.select_rows(statistics).tolist()
                    ]
                    columns = {
                        name: [values[index] for index in selected_indices]
                        for name, values in columns.items()
                    }
                if appender:
                    score_columns = [columns[name] for name in APPENDED_FIELDS]
                    appender.write_rows(columns["row"], score_columns)
                elif table_writer:
                    table_writer.write_columns(columns[name] for name in field_names)
                else:
                    lines = map(_format_line, columns[scoring_config.by], columns["text"])
                    console.StdoutWriter().write("".join(lines))


def _fill_unscored_rows(values: list[Any], is_scored: list[bool], field_name: str) -> list[Any]:
    """Return `values` expanded to all rows: an unscored row gets a count of 0, or a None score."""
    if len(values) == len(is_scored):
        return values
    value_iterator = iter(values)
    fill_value = 0 if field_name in ("chars", "unknown") else None
    return [next(value_iterator) if has_score else fill_value for has_score in is_scored]


def _format_line(score: float | None, text: str) -> str:
    score_text = "" if score is None else f"{score:.4f}"
    return f"{score_text}\t{console.escape_to_single_line(text)}\n"
