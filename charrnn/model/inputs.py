"""Builds the readers of a trained model's inputs, from its metadata and the user's options."""

from __future__ import annotations

from typing import TYPE_CHECKING

from charrnn.config.options import Overrides
from charrnn.config.schema import ColumnConfig, InputColumnConfig, InputConfig
from charrnn.data.tables.inputs import InputLayout
from charrnn.model.metadata import ModelMetadata

if TYPE_CHECKING:
    from charrnn.data.example_reader import ExampleReader


def get_input_layout(metadata: ModelMetadata, overrides: Overrides) -> InputLayout:
    """Return the rules by which the model reads a source as lines or as a table."""
    requested_columns = InputColumnConfig.from_overrides(overrides).column
    return InputLayout(
        metadata.task_config,
        metadata.columns,
        requested_columns,
        InputConfig.from_overrides(overrides),
    )


def make_example_reader(metadata: ModelMetadata, overrides: Overrides) -> ExampleReader:
    """Return a reader of the model's training columns, or of those that `overrides` names."""
    columns = ColumnConfig.from_overrides({**metadata.columns.to_dict(), **overrides})
    header_hint = columns.label_column
    labels = metadata.labels.names
    if not metadata.spec.is_supervised and (overrides.get("label") or not labels):
        columns = ColumnConfig(columns.column)
    input_config = InputConfig.from_overrides(overrides)
    return metadata.spec.get_reader_class()(
        metadata.task_config, columns, input_config, labels, header_hint=header_hint
    )
