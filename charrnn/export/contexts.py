"""A language model's context table, with its tied weights resolved for an exported model."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.contexts import MIN_ORDER, ContextTable, get_weight_indices
from charrnn.model.model import Model
from charrnn.nn.contexts import WEIGHT_SCALE


class ResolvedTable(NamedTuple):
    """F contexts with E entries, of which many share each of C rows of logits.

    Entry e of a matching context of n symbols adds `logits[codes[e], n - MIN_ORDER]` to the logit
    of `symbols[e]`. There is a column for each n, because a key does not reveal its order.
    """

    keys: Ints  # (F,): the contexts' hashes, ascending
    lengths: Ints  # (F,): each context's number of entries, at least 1
    symbols: Ints  # (E,): ascending within a context
    codes: Ints  # (E,): those of one context are close together
    logits: Floats  # (C, K - MIN_ORDER + 1)


def resolve_context_table(model: Model) -> ResolvedTable:
    """Return the table of `model`, whose `architecture.ngram_order` K is not 0."""
    table = ContextTable.from_tensors(model.statistics)
    weights = model.parameters.tensors["contexts.weight"]
    counts = table.counts.astype(np.int64)
    groups = np.repeat(np.arange(len(table.keys)), np.diff(table.offsets))
    kept, indices = get_weight_indices(table, MIN_ORDER, groups, counts)
    # Entries that read the same weights at one order do so at every order.
    rows, columns = zip(*indices, strict=True)
    dimensions = np.repeat(weights.shape, len(indices)).tolist()
    _, representatives, codes = np.unique(
        np.ravel_multi_index((*rows, *columns), dimensions), return_index=True, return_inverse=True
    )
    logit_columns = []
    for order in range(MIN_ORDER, model.metadata.architecture.ngram_order + 1):
        _, indices = get_weight_indices(table, order, groups, counts)
        logit_columns.append(sum(weights[index][representatives] for index in indices))
    keys, lengths = np.unique(table.keys[groups[kept]].astype(np.int64), return_counts=True)
    symbols = table.symbols[kept].astype(np.int64)
    return ResolvedTable(keys, lengths, symbols, codes, WEIGHT_SCALE * np.array(logit_columns).T)
