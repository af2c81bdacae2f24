"""The `charrnn eval` command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import click

from charrnn.cli import console
from charrnn.cli.options import PathType, define_command, reject_language_options
from charrnn.cli.row_scores import write_row_scores
from charrnn.cli.score_writers import SegmentWriter
from charrnn.cli.writers import CsvWriter, format_source_name, round_probability
from charrnn.config import schema
from charrnn.config.options import Overrides
from charrnn.errors import SettingError, format_flag

if TYPE_CHECKING:
    from charrnn.data.sources import Source
    from charrnn.model.model import Model
    from charrnn.scoring.aggregation import Summary
    from charrnn.scoring.evaluation import Evaluation

ALTERNATIVE_COUNT = 5  # the most probable symbols listed by --per char --format json
ERRORS_PER_WRITE = 1000


@define_command("eval", schema.EVAL_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
@click.argument("inputs", metavar="[INPUT]...", nargs=-1, type=PathType())
def evaluate(model_path: str, inputs: tuple[str, ...], overrides: Overrides) -> None:
    """Score text with a language model, or evaluate a model's predictions on a table.

    A score is a surprisal: lower means that the text is more probable under the model. INPUT is a
    file, a directory, or - for standard input, the default.

    \b
    Examples:
      charrnn eval book.safetensors chapter.txt
      charrnn eval towns.safetensors candidates.txt --per line | sort -g | head
      charrnn eval book.safetensors stimuli.txt --per word --format csv > surprisal.csv
      charrnn eval wiki.safetensors crawl.jsonl --column text --per row --below 3.5 --append
      charrnn eval origin.safetensors test.csv --errors > mistakes.csv
      tail -F app.log | charrnn eval logs.safetensors --per line --by peak --rarest 0.1%
    """
    if overrides.get("append"):
        overrides = {"per": "row", **overrides}
        if overrides["per"] != "row":
            raise SettingError("--append adds fields to each row, so it needs --per row")
    scoring_config = schema.ScoringConfig.from_overrides(overrides)
    runtime_config = schema.RuntimeConfig.from_overrides(overrides)
    input_config = schema.InputConfig.from_overrides(overrides)
    output_format = schema.ScoreOutputConfig.from_overrides(overrides).format
    for name in ("by", "above", "below", "rarest"):
        if name in overrides and scoring_config.per is None:
            raise SettingError(
                f"{format_flag(name)} applies to rows, so it needs --per, such as --per line"
            )
    if "output" in overrides and not overrides.get("adapt"):
        raise SettingError(
            "-o writes the adapted model, so it needs --adapt; to save the scores, use > FILE"
        )
    console.configure_logging(is_verbose=console.is_stderr_terminal() and not runtime_config.quiet)

    from charrnn.api.operations import compute_metrics, open_evaluation, score_table
    from charrnn.data.sources import STDIN, expand_inputs, resolve_path
    from charrnn.model.inputs import get_input_layout
    from charrnn.model.model import Model

    model = Model.load(model_path)
    sources = expand_inputs(inputs or [STDIN], input_config, {resolve_path(model_path)})
    metadata = model.metadata
    if metadata.spec.is_supervised:
        reject_language_options(overrides, "append", "per", "adapt", "label", "label_column")
        if overrides.get("errors"):
            _write_errors(model, sources, overrides)
        else:
            _write_metrics(compute_metrics(model, sources, overrides), output_format)
        return
    if overrides.get("errors"):
        raise SettingError("--errors is for models that predict a target, not for a language model")
    unit = scoring_config.per
    needs_label_column = "label_column" in overrides or (
        metadata.labels.names and "label" not in overrides
    )
    table_mask = list(map(get_input_layout(metadata, overrides).reads_as_table, sources))
    if needs_label_column or any(table_mask) or unit == "row":
        if "output" in overrides or unit not in (None, "row"):
            option = "-o" if "output" in overrides else f"--per {unit}"
            raise SettingError(
                f"{option} needs plain lines, but the input is read as a table: --per row scores "
                "its rows. For lines, omit --column, and pass --input-format lines and any --label"
            )
        if unit:
            write_row_scores(model, sources, overrides)
        else:
            _write_summary(score_table(model, sources, overrides), output_format)
        return

    alternative_count = ALTERNATIVE_COUNT if output_format == "json" and unit == "char" else 0
    with (
        open_evaluation(model, overrides, alternative_count) as evaluation,
        _save_adapted_model_on_exit(evaluation, sources, overrides),
    ):
        if unit:
            writer = SegmentWriter(scoring_config, output_format, metadata)
            for scored in evaluation.score_segments(sources, unit):
                writer.write_segments(scored)
        else:
            _write_summary(evaluation.summarize_sources(sources), output_format)


@contextmanager
def _save_adapted_model_on_exit(
    evaluation: Evaluation, sources: Sequence[Source], overrides: Overrides
) -> Iterator[None]:
    """Save `evaluation`'s adapted model when the block ends, if `overrides` has an output path.

    `SystemExit` saves too, because only a signal ends a stream such as `tail -F`.
    """
    from charrnn.io.output_paths import check_and_lock_output

    output_config = schema.AdaptedFileConfig.from_overrides(overrides)
    output_path = output_config.output
    if not output_path:
        yield
        return
    with check_and_lock_output(output_path, ".safetensors", sources, output_config.force):
        try:
            yield
        except SystemExit:
            evaluation.build_adapted_model().save(output_path)
            raise
        evaluation.build_adapted_model().save(output_path)


def _write_errors(model: Model, sources: Sequence[Source], overrides: Overrides) -> None:
    """Write the examples that `model` mispredicts as CSV. Several `sources` add a file column."""
    from charrnn.api.operations import open_predictor
    from charrnn.data.example_reader import LABEL_SEPARATOR
    from charrnn.model.inputs import make_example_reader
    from charrnn.tasks.supervised.mistakes import judge_examples

    if overrides.get("format", "csv") != "csv":
        raise SettingError("--errors writes CSV; omit --format")
    has_label_sets = model.metadata.spec.has_label_sets
    reader = make_example_reader(model.metadata, overrides)
    examples = ((source, example) for source in sources for example in reader.read_examples(source))
    first_column = 1 if len(sources) == 1 else 0
    header = ("file", "line", "input", "expected", "prediction", "probability")[first_column:]
    with open_predictor(model, overrides) as predictor:
        rows = (
            (
                format_source_name(source, "csv"),
                example.line_number,
                example.text,
                example.target.strip(LABEL_SEPARATOR) if has_label_sets else example.target,
                prediction.text,
                round_probability(prediction.probability),
            )
            for source, example, prediction, _, is_correct in judge_examples(predictor, examples)
            if not is_correct
        )
        # Read a batch before the header is written, so that unreadable input produces no output.
        batches = batched(rows, ERRORS_PER_WRITE)
        first_batch = next(batches, ())
        writer = CsvWriter(header, preserves_values=True)
        for batch in chain([first_batch], batches):
            writer.write_columns(list(zip(*batch, strict=True))[first_column:])
    reader.warn_of_skipped_rows()


def _write_fields(fields: dict[str, Any], text: str, output_format: str) -> None:
    """Write `fields` as JSON, their scalars as CSV, or `text`, according to `output_format`."""
    if output_format == "csv":
        columns = {name: [value] for name, value in fields.items() if not isinstance(value, list)}
        CsvWriter(columns).write_columns(columns.values())
    else:
        output = console.format_json(fields) if output_format == "json" else text
        console.StdoutWriter().write(output + "\n")


def _write_summary(summary: Summary, output_format: str) -> None:
    """Write a language model's `summary` of all inputs."""
    text = (
        f"characters           {summary.chars:,}\n"
        f"unknown              {summary.unknown:,}\n"
        f"nats per character   {summary.nats_per_char:.4f}\n"
        f"bits per character   {summary.bits_per_char:.4f}\n"
        f"bits per byte        {summary.bits_per_byte:.4f}\n"
        f"perplexity           {summary.perplexity:.5g}"
    )
    _write_fields(asdict(summary), text, output_format)


def _write_metrics(metrics: dict[str, Any], output_format: str) -> None:
    """Write a supervised model's overall `metrics`, then any for each label."""
    lines = [
        f"{name.replace('_', ' '):<21}{_format_metric(value)}"
        for name, value in metrics.items()
        if isinstance(value, int | float)
    ]
    if "labels" in metrics:
        has_confusions = any("confused_with" in row for row in metrics["labels"])
        suffix = " (taken for)" if has_confusions else ""
        lines.append(f"\nexamples  precision  recall  f1     label{suffix}")
        lines += map(_format_label_metrics, metrics["labels"])
    _write_fields(metrics, "\n".join(lines), output_format)


def _format_metric(value: float) -> str:
    """Return a count with separators, and another `value` with at least two significant digits."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e15 else f"{value:.4g}"


def _format_label_metrics(row: dict[str, Any]) -> str:
    """Return a line with one label's metrics and the labels that were predicted instead of it."""
    confusions = ", ".join(
        f"{confusion['label']} {confusion['examples']:,}"
        for confusion in row.get("confused_with", ())
    )
    label = f"{row['label']} ({confusions})" if confusions else row["label"]
    return (
        f"{row['examples']:<10,}{row['precision']:<11.3f}{row['recall']:<8.3f}{row['f1']:<7.3f}"
        f"{console.escape_to_single_line(label)}"
    )
