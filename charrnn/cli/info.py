"""The `charrnn info` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from charrnn.cli import console
from charrnn.cli.options import PathType, define_command
from charrnn.config import schema
from charrnn.config.options import Overrides

if TYPE_CHECKING:
    from charrnn.tasks.spec import TaskSpec

MAX_LISTED_LABELS = 30
MAX_LISTED_CHARACTERS = 120


@define_command("info", schema.INFO_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
def info(model_path: str, overrides: Overrides) -> None:
    """Describe a model.

    \b
    Examples:
      charrnn info book.safetensors
      charrnn info book.safetensors --format json | jq .vocabulary
    """
    from charrnn import load

    model = load(model_path)
    fields = model.info()
    if schema.InfoOutputConfig.from_overrides(overrides).format == "json":
        console.StdoutWriter().write(console.format_json(fields) + "\n")
    else:
        console.StdoutWriter().write(_format_fields(fields, model.metadata.spec))


def _format_fields(fields: dict[str, Any], spec: TaskSpec) -> str:
    """Return a line for each of `fields` that has a value and applies to the task `spec`."""
    is_displayed = {
        **dict.fromkeys(("unknown_id", "end_id", "start_id", "history"), False),
        "direction": "direction" in spec.options,
        "attention": "attention" in spec.options,
        "class_weight": "class_weight" in spec.options,
        "labels": not spec.has_numeric_targets,
        "folds_case": spec.is_supervised,
        "decomposes": spec.may_decompose,
    }
    values = fields | {
        "labels": _format_labels(fields, spec),
        "vocabulary": _format_vocabulary(fields),
        "parameters": f"{fields['parameters']:,}",
    }
    if fields["val_loss"] is not None:
        unit = "prediction" if spec.is_supervised else spec.loss_unit
        unit = "of the targets' variance" if spec.has_numeric_targets else f"nats per {unit}"
        values["val_loss"] = f"{fields['val_loss']:.4f} {unit}"
    return "".join(
        f"{name.replace('_', ' ') + ' ':<15}{console.escape_to_single_line(str(value))}\n"
        for name, value in values.items()
        if value is not None and is_displayed.get(name, True)
    )


def _format_labels(fields: dict[str, Any], spec: TaskSpec) -> str | None:
    """Return the label count and the first labels, or None if `fields` has no labels.

    Labels that are single characters of the target text are counted, but not listed.
    """
    labels = fields["labels"]
    if not labels:
        return None
    listing = ""
    has_names = spec.has_label_targets or spec.has_word_targets or fields["target_separator"]
    if has_names or not spec.is_supervised:
        listing = ", ".join(
            label for label in labels[:MAX_LISTED_LABELS] if label and label.isprintable()
        )
        if len(labels) > MAX_LISTED_LABELS:
            listing += "…"
    return f"{len(labels):,}: {listing}" if listing else f"{len(labels):,}"


def _format_vocabulary(fields: dict[str, Any]) -> str:
    """Return the vocabulary's size and its first characters."""
    listing = "every byte" if fields["bytes"] else "".join(filter(None, fields["vocabulary"]))
    if len(listing) > MAX_LISTED_CHARACTERS:
        listing = listing[:MAX_LISTED_CHARACTERS] + "…"
    return f"{len(fields['vocabulary']):,} symbols: {listing}"
