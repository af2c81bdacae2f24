"""Checksummed safetensors files, written atomically and read as untrusted input."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np
import safetensors

from charrnn.errors import InputError, ModelFileError
from charrnn.io.atomic import write_atomically
from charrnn.io.migrations import FORMAT_VERSION, migrate_file

_METADATA_KEY = "charrnn"  # only one, because safetensors writes several keys in random order
_NUMPY_DTYPES = {"F32": "<f4", "U32": "<u4"}
_INTEGER_SUFFIXES = (
    ".counts",
    ".keys",
    ".offsets",
    ".labels",
    ".bits",
    ".rows",
    ".entries",
    ".points",
)

Tensors = Mapping[str, Any]


def save_file(path: Path, file_type: str, header: Any, tensors: Tensors) -> None:
    """Write the dataclass `header` and `tensors` to `path` atomically.

    `file_type` is "model" or "resume". A field's key in the file is its name, unless its
    metadata has a "key".
    """
    tensors = {
        name: np.ascontiguousarray(tensor, _NUMPY_DTYPES[_get_dtype(name)])
        for name, tensor in tensors.items()
    }
    fields = {"format_version": FORMAT_VERSION, "kind": file_type, **_encode_value(header)}
    metadata = json.dumps(
        {**fields, "checksum": compute_checksum(fields, tensors)}, allow_nan=False
    )
    write_atomically(path, _serialize_file(tensors, metadata))


@contextmanager
def open_file[Header](
    path: Path, file_type: str, header_type: type[Header]
) -> Iterator[tuple[Header, dict[str, Any]]]:
    """Yield the header of the file `path`, as a `header_type`, and its tensors.

    The caller validates them inside the block, where a `ValueError` or `SettingError` is reported
    as damage to the file. An `InputError` concerns a text, so it propagates unchanged.
    """
    if not path.is_file():
        raise ModelFileError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    try:
        fields, tensors = _read_file(path, file_type)
        yield _decode_value(header_type, fields), tensors
    except InputError:
        raise
    except (ValueError, RecursionError, OverflowError) as error:
        raise ModelFileError(f"{path} is damaged: {error!s:.200}") from None
    except safetensors.SafetensorError:
        raise ModelFileError(
            f"{path} is not a charrnn {file_type} file, or is damaged or truncated"
        ) from None
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror or error}") from None


def compute_checksum(fields: Mapping[str, Any], tensors: Tensors) -> str:
    """Return the SHA-256 of the header's `fields` and of the shapes and contents of `tensors`."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([fields, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _get_dtype(tensor_name: str) -> str:
    return "U32" if tensor_name.endswith(_INTEGER_SUFFIXES) else "F32"


def _serialize_file(tensors: Tensors, metadata: str) -> list[Any]:
    """Return a safetensors file as buffers. The library's writer would copy every tensor twice."""
    header: dict[str, Any] = {"__metadata__": {_METADATA_KEY: metadata}}
    offset = 0
    for name, tensor in tensors.items():
        offsets = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _get_dtype(name), "shape": tensor.shape, "data_offsets": offsets}
        offset += tensor.nbytes
    encoded_header = json.dumps(header, separators=(",", ":")).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)  # aligns the tensors
    length_prefix = len(encoded_header).to_bytes(8, "little")
    return [length_prefix, encoded_header, *(tensor.data for tensor in tensors.values())]


def _read_file(path: Path, file_type: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header's fields and the tensors, verified and migrated to the current version."""
    # Raise the operating system's error, because the library reports every one as "not found".
    path.open("rb").close()
    with safetensors.safe_open(path, "numpy") as file:
        fields = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        if not isinstance(fields, dict):
            raise ModelFileError(f"{path} is a safetensors file, but not one that charrnn wrote")
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, newer than this charrnn's "
                f"{FORMAT_VERSION}; upgrade charrnn"
            )
        names = file.keys()
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()) != _get_dtype(name):
                raise ValueError(f"tensor {name!r} has dtype {dtype}, expected {_get_dtype(name)}")
        tensors = {name: file.get_tensor(name) for name in names}
    if fields.pop("checksum", None) != compute_checksum(fields, tensors):
        raise ValueError("its checksum does not match")
    if fields.pop("kind", None) != file_type:
        raise ModelFileError(f"{path} is a charrnn file, but not a {file_type} file")
    migrate_file(fields.pop("format_version", None), file_type, fields, tensors)
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise ValueError(f"tensor {name!r} contains a value that is not finite")
    return fields, tensors


def _get_fields_by_key(dataclass: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.metadata.get("key", field.name): field for field in dataclasses.fields(dataclass)}


def _encode_value(value: Any) -> Any:
    """Return `value` with each dataclass in it replaced by a dict."""
    if dataclasses.is_dataclass(value):
        fields = _get_fields_by_key(value)
        return {key: _encode_value(getattr(value, field.name)) for key, field in fields.items()}
    return list(map(_encode_value, value)) if isinstance(value, tuple | list) else value


def _decode_value(annotation: Any, value: Any, name: str = "the header") -> Any:
    """Convert the JSON `value` of the field `name` to `annotation`, or raise `ValueError`."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is UnionType:
        if value is None and NoneType in type_arguments:
            return None
        return _decode_value(type_arguments[0], value, name)
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_decode_value(type_arguments[0], item, name) for item in value)
    if (
        isinstance(annotation, type)
        and dataclasses.is_dataclass(annotation)
        and isinstance(value, dict)
    ):
        fields = _get_fields_by_key(annotation)
        if value.keys() == fields.keys():
            return annotation(
                **{
                    field.name: _decode_value(field.type, value[key], key)
                    for key, field in fields.items()
                }
            )
    if annotation is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if annotation is int and type(value) is int and 0 <= value < 2**64:
        return value
    if annotation in (str, bool) and type(value) is annotation:
        return value
    raise ValueError(f"{name} has an invalid type or value: {value!r:.60}")
