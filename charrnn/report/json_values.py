"""Converts arrays to compact JSON values."""

import base64
from typing import Any

import numpy as np

Json = dict[str, Any]


def round_to_list(values: Any, significant_digits: int = 4) -> list[Any]:
    """Return `values` as rounded nested lists. NaN and infinity, which JSON lacks, become ±1e30."""
    finite = np.nan_to_num(np.asarray(values, float), nan=1e30, posinf=1e30, neginf=-1e30)
    rounded = [float(f"{value:.{significant_digits}g}") for value in finite.ravel().tolist()]
    return np.reshape(rounded, finite.shape).tolist()


def encode_quantized(values: Any) -> str:
    """Return `values` in [-1, 1] as row-major int8 in base64, which keeps the page small."""
    return base64.b64encode(np.round(values * 127).astype(np.int8).tobytes()).decode()


def find_top_indices(values: Any, count: int) -> Any:
    """Return the column indices of each row's `count` largest `values`, in descending order."""
    count = min(count, values.shape[1])
    columns = np.argpartition(values, -count, axis=1)[:, -count:]
    order = np.argsort(-np.take_along_axis(values, columns, 1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, 1)
