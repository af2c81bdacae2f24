"""Finds the tags, edits and tokens that a model file must not store: those unique to one row."""

from collections import Counter
from collections.abc import Iterable

from charrnn.data.dataset import Dataset
from charrnn.data.unique_labels import MAX_UNIQUE_LENGTH
from charrnn.model.metadata import ModelMetadata


def find_private_names(
    dataset: Dataset, names_by_row: Iterable[Iterable[str]], base: ModelMetadata | None
) -> set[str]:
    """Return the names over MAX_UNIQUE_LENGTH that one training row has, and that `base` lacks.

    `names_by_row` has an element for each training row of `dataset`. Duplicate rows count once.
    """
    row_counts = Counter[str]()
    seen_rows = set[tuple[str, str]]()
    for row, names in zip(dataset.training_rows.tolist(), names_by_row, strict=True):
        long_names = {name for name in names if len(name.replace("\0", "")) > MAX_UNIQUE_LENGTH}
        if long_names and (pair := dataset.get_pair(row)) not in seen_rows:
            seen_rows.add(pair)
            row_counts.update(long_names)
    unique_names = {name for name, count in row_counts.items() if count == 1}
    return unique_names - set(base.labels.names if base else ())
