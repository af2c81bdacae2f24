"""Builds the ES module from a model's data, the traced functions and the scripts in `assets/`."""

import json
import logging
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.cells import CELLS
from charrnn.config.schema import TextFormat
from charrnn.data.contexts import MIN_ORDER, extend_hash
from charrnn.data.records import RecordParser
from charrnn.decoding.generator import get_banned_ids
from charrnn.decoding.request import get_default_length
from charrnn.errors import CharRNNError, format_option
from charrnn.export.contexts import resolve_context_table
from charrnn.export.javascript import regex, tracing, webassembly
from charrnn.export.javascript.arrays import encode_base64, encode_floats, encode_integers
from charrnn.model.model import Model
from charrnn.version import __version__

_ASSET_DIRECTORY = Path(__file__).parent / "assets"
_SCRIPT_NAMES = "arrays", "linear", "contexts", "network", "text", "sampling", "api"
# Quantization steps, as fractions of a tensor's root mean square. A weight takes 13 or 10 bits.
_STEP_FRACTION = 2**-11
_GATED_RECURRENT_STEP_FRACTION = 2**-8  # for W_hh; a cell without gates amplifies its errors

_log = logging.getLogger(__name__)


def render_module(model: Model) -> str:
    """Return the module's source, which is ASCII and can be placed in a `script` element."""
    metadata = model.metadata
    if metadata.spec.is_supervised:
        raise CharRNNError(
            f"only a language model has a JavaScript export; export this "
            f"{metadata.spec.model_noun} to a .onnx file"
        )
    if (cell := CELLS.get(metadata.architecture.cell)) is None:
        raise CharRNNError(f"the cell {metadata.architecture.cell} has no JavaScript export")
    model_data = {
        **metadata.vocabulary.to_dict(),
        "banned_ids": get_banned_ids(metadata),
        "default_length": get_default_length(metadata),
        "labels": metadata.labels.names,
        "label_counts": metadata.labels.counts,
        "text_format": _describe_text_format(metadata.text_format),
        "hidden_size": metadata.architecture.hidden,
        "state_count": cell.state_count,
        "panel_rows": webassembly.PANEL_ROWS,
        "kernel": encode_base64(webassembly.assemble_module()),
        "ngram_order": metadata.architecture.ngram_order,
        "contexts": _encode_context_table(model) if metadata.architecture.ngram_order else None,
        **_encode_weights(model),
    }
    parts = [
        f"// A character-level language model, exported by charrnn {__version__}.\n"
        "// It exports sample, score, predict and labels, which are documented at the end.\n",
        f"const MODEL = {_serialize_json(model_data)};\n",
        tracing.trace_cell(cell),
        tracing.trace_integer_function("drawBits", rng.draw_bits),
        tracing.trace_integer_function("extendHash", extend_hash),
        *(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES),
    ]
    return "\n".join(parts)


def render_page(model: Model, title: str) -> str:
    """Return an offline HTML page, named `title`, that samples from `model`."""
    script = f"{render_module(model)}\n{_read_asset('page.js')}"
    substitutions = {"script": script, "title": _serialize_json(title)}
    return re.sub(
        r"\{\{ (\w+) \}\}", lambda match: substitutions[match[1]], _read_asset("page.html")
    )


def _encode_weights(model: Model) -> dict[str, Any]:
    """Return the embeddings, those of labels last, and each linear layer's weights and bias."""
    tensors = dict(model.parameters.tensors)
    embedding = np.vstack(
        [tensors[name] for name in ("embedding.weight", "labels.weight") if name in tensors]
    )
    if len(embedding) < embedding.shape[1]:  # one-hot inputs then need a smaller matrix
        tensors["rnn.weight_ih_l0"] = tensors["rnn.weight_ih_l0"] @ embedding.T
        embedding = np.eye(len(embedding), dtype=np.float32)

    def encode_linear(name_template: str, step_fraction: float) -> dict[str, Any]:
        weight, bias = (tensors[name_template.format(part)] for part in ("weight", "bias"))
        return encode_floats(np.column_stack([weight, bias]), step_fraction)

    is_gated = CELLS[model.metadata.architecture.cell].gate_count > 1
    recurrent_step_fraction = _GATED_RECURRENT_STEP_FRACTION if is_gated else _STEP_FRACTION
    linear_layers = [
        encode_linear(f"rnn.{{}}_{source}_l{layer_index}", step_fraction)
        for layer_index in range(model.metadata.architecture.layers)
        for source, step_fraction in (("ih", _STEP_FRACTION), ("hh", recurrent_step_fraction))
    ]
    return {
        "embedding": encode_floats(embedding, _STEP_FRACTION),
        "linear_layers": [*linear_layers, encode_linear("head.{}", _STEP_FRACTION)],
    }


def _encode_context_table(model: Model) -> dict[str, Any]:
    """Return the fields of the `ResolvedTable` as small differences, which need few bits."""
    keys, lengths, symbols, codes, logits = resolve_context_table(model)
    starts = lengths.cumsum() - lengths
    symbol_gaps = np.diff(symbols, prepend=0) - 1
    symbol_gaps[starts] = symbols[starts]
    base_codes = np.minimum.reduceat(codes, starts)
    return {
        "min_order": MIN_ORDER,
        "key_gaps": encode_integers(np.diff(keys, prepend=0)),
        "extra_lengths": encode_integers(lengths - 1),
        "symbol_gaps": encode_integers(symbol_gaps),
        "base_codes": encode_integers(base_codes),
        "code_offsets": encode_integers(codes - np.repeat(base_codes, lengths)),
        "logits": encode_floats(logits, _STEP_FRACTION),
    }


def _describe_text_format(text_format: TextFormat) -> dict[str, Any]:
    parser = RecordParser(text_format)
    description = {
        "is_bytes": text_format.bytes,
        "has_records": parser.has_records,
        "record_type": parser.record_type,
        "terminator": parser.terminator,
        "whitespace": parser.whitespace
        or "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1)))),
    }
    if parser.ignore_filter:
        try:
            tokens = regex.translate_pattern(parser.ignore_filter.pattern)
        except regex.UnsupportedSyntaxError as error:
            description["ignore_error"] = f"the model's ignore pattern {error}"
            _log.warning(
                "the exported score() will throw an error, because the model's %s pattern %s",
                format_option("ignore"),
                error,
            )
        else:
            # A character class may take kilobytes, so each distinct token is stored once.
            distinct_tokens, indices = np.unique(np.array(tokens, object), return_inverse=True)
            description["ignore"] = {
                "tokens": distinct_tokens.tolist(),
                "indices": indices.tolist(),
            }
    return description


def _serialize_json(value: Any) -> str:
    """Return `value` as ASCII JSON, with "<" escaped so that no text can close a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text("ascii")
