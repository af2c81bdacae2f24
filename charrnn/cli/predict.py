"""The `charrnn predict` command."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any

import click

from charrnn.cli import console
from charrnn.cli.options import PathType, define_command, reject_language_options
from charrnn.cli.writers import AppendingWriter, round_probability, write_conll
from charrnn.config import schema
from charrnn.config.options import Overrides

if TYPE_CHECKING:
    from charrnn.tasks.predictor import Prediction


@define_command("predict", schema.PREDICT_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
@click.argument("inputs", metavar="[INPUT]...", nargs=-1, type=PathType())
def predict(model_path: str, inputs: tuple[str, ...], overrides: Overrides) -> None:
    """Complete, fill in, classify, tag or translate each line or row.

    INPUT is a file, a directory, or - for standard input, the default. Each line, or each row of a
    table, produces one line of output. A word tagger writes CoNLL input with its tags filled in.

    \b
    Examples:
      echo 'Good mor' | charrnn predict plays.safetensors --top 5
      echo 'To be or n_t to b_' | charrnn predict plays.safetensors --blank _
      charrnn predict origin.safetensors < customers.txt | sort | uniq -c
      charrnn predict origin.safetensors customers.csv --append > labelled.csv
      echo 'il etait deja a paris' | charrnn predict repair.safetensors
      charrnn predict speak.safetensors new-words.txt --top 3
    """
    prediction_config = schema.PredictionConfig.from_overrides(overrides)
    input_config = schema.InputConfig.from_overrides(overrides)
    runtime_config = schema.RuntimeConfig.from_overrides(overrides)
    console.configure_logging(is_verbose=console.is_stderr_terminal() and not runtime_config.quiet)

    from charrnn.api.operations import open_predictor
    from charrnn.data.sources import STDIN, expand_inputs, resolve_path
    from charrnn.data.tables import conll
    from charrnn.data.tables.base import format_row_prefix
    from charrnn.data.tables.inputs import TextBlock
    from charrnn.model.inputs import get_input_layout
    from charrnn.model.model import Model
    from charrnn.scoring.blocks import group_into_blocks, merge_blocks, prefetch_items
    from charrnn.tasks.predictor import MAX_BLOCK_CHARACTERS

    model = Model.load(model_path)
    stdout = console.StdoutWriter()
    top_k = prediction_config.top or 1
    # For a set of labels, the predictor applies `min_probability` to each label instead.
    filters_rows = prediction_config.top or not model.metadata.spec.has_label_sets
    if model.metadata.spec.is_supervised:
        reject_language_options(overrides, "until", "blank", "label")
    layout = get_input_layout(model.metadata, overrides)
    has_word_targets = model.metadata.spec.has_word_targets
    is_json = prediction_config.format == "jsonl"
    with open_predictor(model, overrides) as predictor:
        appender = None
        appends_spans = bool(has_word_targets and predictor.predicts_spans)
        if overrides.get("append"):
            field_names = ["prediction", "probability"] * top_k + ["spans"] * appends_spans
            appender = AppendingWriter(field_names, prefers_json=is_json)
        for source in expand_inputs(inputs or [STDIN], input_config, {resolve_path(model_path)}):
            table = layout.open_table(source, keeps_rows=bool(appender))
            if appender:
                appender.start_table(table)
            writes_conll = has_word_targets and table.format in conll.FORMATS
            writes_conll &= not (is_json or prediction_config.top)
            blocks = prefetch_items(layout.read_texts(table))
            for group in group_into_blocks(
                blocks, TextBlock.count_characters, MAX_BLOCK_CHARACTERS // top_k
            ):
                line_numbers, texts, rows = merge_blocks(group)
                # A text over the length limit raises an error, so write the earlier texts first.
                split_index = _find_overlong_text(texts, predictor.max_text_length)
                for part in (slice(split_index), slice(split_index, None)):
                    predictions = predictor.predict_texts(
                        texts[part], top_k, format_row_prefix(source), line_numbers[part]
                    )
                    if (min_probability := prediction_config.min_probability) and filters_rows:
                        predictions = _filter_predictions(predictions, min_probability)
                    annotations: Iterator[dict[str, Any]] = repeat({})
                    if has_word_targets and (is_json or appender):
                        annotations = map(predictor.annotate_text, texts[part], predictions)
                    if appender:
                        columns = _build_columns(predictions, top_k)
                        if appends_spans:
                            columns.append([annotation["spans"] for annotation in annotations])
                        appender.write_rows(rows[part], columns)
                    elif writes_conll:
                        tags = map(predictor.list_word_tags, texts[part], predictions)
                        write_conll(table, rows[part], tags, model.metadata.columns.target_column)
                    elif predictions:
                        configs = repeat(prediction_config)
                        lines = map(
                            _format_predictions, texts[part], predictions, annotations, configs
                        )
                        stdout.write("".join(lines))


def _find_overlong_text(texts: list[str], max_length: int) -> int:
    """Return the index of the first text longer than `max_length`, or `len(texts)`."""
    return next((index for index, text in enumerate(texts) if len(text) > max_length), len(texts))


def _filter_predictions(
    predictions: list[list[Prediction]], min_probability: float
) -> list[list[Prediction]]:
    """Return each row of `predictions` without those below `min_probability`."""
    return [
        [prediction for prediction in row if prediction.probability >= min_probability]
        for row in predictions
    ]


def _build_columns(predictions: list[list[Prediction]], top_k: int) -> list[list[Any]]:
    """Return a column of texts and one of probabilities for each of the `top_k` ranks."""
    columns: list[list[Any]] = []
    for rank in range(top_k):
        column = [row[rank] if rank < len(row) else None for row in predictions]
        columns.append([prediction and prediction.get_value() for prediction in column])
        columns.append(
            [prediction and round_probability(prediction.probability) for prediction in column]
        )
    return columns


def _format_predictions(
    text: str,
    predictions: list[Prediction],
    annotation: dict[str, Any],
    prediction_config: schema.PredictionConfig,
) -> str:
    """Return the output for the input `text`: one line or, with --top, one for each prediction.

    `annotation` has further fields for JSON.
    """
    if prediction_config.format == "jsonl":
        entries = [
            {"text": prediction.text, "probability": round_probability(prediction.probability)}
            for prediction in predictions
        ]
        return console.format_json({"input": text, "answers": entries, **annotation}) + "\n"
    if not prediction_config.top:
        return (predictions[0].text.replace("\n", "\\n") if predictions else "") + "\n"
    rows = [
        f"{prediction.probability:.4g}\t{console.escape_to_single_line(prediction.text)}"
        for prediction in predictions
    ]
    return "".join(f"{console.escape_to_single_line(text)}\t{row}\n" for row in rows or ["\t"])
