"""The `charrnn export` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from charrnn.cli.options import PathType, define_command
from charrnn.config import schema
from charrnn.config.options import Overrides

if TYPE_CHECKING:
    from charrnn.model.model import Model

_MODULE_SUFFIXES = ".js", ".mjs"
_PAGE_SUFFIXES = ".html", ".htm"


@define_command("export", schema.EXPORT_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
def export(model_path: str, overrides: Overrides) -> None:
    """Export a model to ONNX or JavaScript, for use in other runtimes.

    For a language model, a FILE named .js or .mjs is an ES module, and .html is an offline page.
    Any other is an ONNX graph, with its vocabulary in FILE.json, and requires the onnx extra.

    \b
    Examples:
      charrnn export book.safetensors -o book.onnx
      charrnn export names.safetensors -o names.js
    """
    from charrnn.model.model import Model

    model = Model.load(model_path)
    output_config = schema.OnnxFileConfig.from_overrides(overrides)
    label = None if model.metadata.spec.is_supervised else overrides.get("label")
    is_javascript = Path(output_config.output).suffix.lower() in _MODULE_SUFFIXES + _PAGE_SUFFIXES
    write_files = _write_javascript if is_javascript else _write_onnx
    write_files(model, label, model_path, output_config.output, output_config.force)


def _write_onnx(
    model: Model, label: str | None, model_path: str, output_path: str, force: bool
) -> None:
    from charrnn.api.operations import select_label
    from charrnn.export import extract_metadata_json, to_onnx
    from charrnn.io.output_paths import open_output

    with (
        open_output(output_path, ".onnx", [model_path], force) as write_graph,
        open_output(f"{output_path}.json", ".json", [model_path], force) as write_metadata,
    ):
        graph = to_onnx(select_label(model, label))
        write_graph(graph)
        write_metadata(extract_metadata_json(graph))


def _write_javascript(
    model: Model, label: str | None, model_path: str, output_path: str, force: bool
) -> None:
    from charrnn.api.operations import select_label
    from charrnn.export.javascript.module import render_module, render_page
    from charrnn.io.output_paths import open_output

    path = Path(output_path)
    suffix = path.suffix.lower()
    with open_output(output_path, suffix, [model_path], force) as write_file:
        if label:
            model = select_label(model, label)
        source = render_page(model, path.stem) if suffix in _PAGE_SUFFIXES else render_module(model)
        write_file(source.encode())
