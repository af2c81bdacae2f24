"""Test data, and helpers that read and write files."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHAKESPEARE_TEXT = (ROOT / "data/shakespeare.txt").read_text("utf-8")
TINY_FLAGS = [
    "--layers",
    2,
    "--hidden",
    24,
    "--embedding",
    8,
    "--batch-size",
    6,
    "--seq-length",
    12,
]


def write_file(path, content):
    """Write the text or bytes `content` to `path`, creating its directory. Return the `Path`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_log(path):
    """Return the entries of the training log `path`, without their nondeterministic times."""
    return [json.loads(line) | {"seconds": None} for line in Path(path).read_text().splitlines()]


def read_python_snippets(page):
    """Return the Python code blocks of the file `page` in docs/."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
