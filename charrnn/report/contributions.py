"""Separates a language model's logits into the network's and the n-gram table's."""

import math
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats
from charrnn.nn.softmax import log_softmax
from charrnn.report.probe import CHUNK_SIZE, Activations, Probe


class Contribution(NamedTuple):
    """The part of T predictions that comes from the network, or from the table."""

    top_logits: Floats  # (T, TOP_K): of the whole model's top symbols
    bits: Floats  # (T,): each target's loss under the softmax of these logits alone


def compute_contributions(probe: Probe, activations: Activations) -> dict[str, Contribution]:
    """Return the contributions of "network" and "table", whose logits sum to the model's.

    The network's logits are centered, which changes no probability. The table's are not, so a
    symbol without an entry has 0.
    """
    chunks: dict[str, list[tuple[Floats, Floats]]] = {"network": [], "table": []}
    for start in range(0, len(activations.bits), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        outputs = activations.outputs[rows]
        network_logits = probe.compute_network_logits(outputs)
        table_logits = probe.network.head.compute_logits(outputs) - network_logits
        network_logits -= network_logits.mean(axis=1, keepdims=True)
        for name, logits in (("network", network_logits), ("table", table_logits)):
            nats = -log_softmax(logits)[np.arange(len(logits)), activations.window.targets[rows]]
            top_logits = np.take_along_axis(logits, activations.top_ids[rows], 1)
            chunks[name].append((top_logits, nats / math.log(2)))
    return {
        name: Contribution(*map(np.concatenate, zip(*results, strict=True)))
        for name, results in chunks.items()
    }
