"""Helpers that read and rewrite model files."""

import json

import safetensors.numpy

from charrnn.io import serialization


def read_model_file(path):
    """Return the header fields, without the checksum, and the tensors of the file `path`."""
    with safetensors.safe_open(path, "numpy") as file:
        fields = json.loads(file.metadata()["charrnn"])
    del fields["checksum"]
    return fields, safetensors.numpy.load_file(path)


def write_model_file(path, fields, tensors):
    """Write `fields` and `tensors` to `path` with a matching checksum, without validating them."""
    metadata = json.dumps(fields | {"checksum": serialization.compute_checksum(fields, tensors)})
    safetensors.numpy.save_file(tensors, path, {"charrnn": metadata})


def walk_json(node):
    """Yield each (container, key) in the JSON value `node`, but only two items of each list."""
    for key in node if isinstance(node, dict) else range(min(2, len(node))):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from walk_json(node[key])
