"""Exports a model as an ONNX graph of native recurrent operators."""

import json

from charrnn.errors import CharRNNError
from charrnn.model.model import Model


def to_onnx(model: Model) -> bytes:
    """Return `model` as a serialized ONNX graph, built by its task."""
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise CharRNNError(
            "export needs the onnx extra: pip install onnx, or in a checkout pip install '.[onnx]'"
        ) from None
    return model.metadata.spec.export_onnx(model)


def extract_metadata_json(serialized_graph: bytes) -> bytes:
    """Return the metadata of `serialized_graph` as JSON, since onnxruntime-web cannot read it."""
    import onnx

    entries = onnx.load_from_string(serialized_graph).metadata_props
    properties = {
        "producer": "charrnn",
        **{entry.key: json.loads(entry.value) for entry in entries},
    }
    return json.dumps(properties).encode() + b"\n"
