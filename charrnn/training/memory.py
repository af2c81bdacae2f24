"""Rejects a run that cannot fit in memory, before it starts."""

import math

from charrnn import resources
from charrnn.config.schema import TrainingConfig
from charrnn.errors import CharRNNError, format_option
from charrnn.nn.network import Network
from charrnn.nn.parameters import count_parameters

MAX_ROWS_PER_WORKER = 32  # whose activations a worker holds at one time
# The weights, two packed copies, two optimizer states, best and rollback weights, and temporaries.
WEIGHT_COPIES = 9
BYTES_PER_BATCH_POSITION = 150  # indices, ids and masks


def require_memory(
    network: Network, training_config: TrainingConfig, thread_count: int, text_bytes: int = 0
) -> None:
    """Raise an error if the estimated memory use, including `text_bytes`, exceeds the limit."""
    shard_count = min(thread_count, training_config.batch_size)  # each has its own gradient buffer
    weight_bytes = 4 * count_parameters(network.build_layout()) * (WEIGHT_COPIES + shard_count)
    active_row_count = min(training_config.batch_size, shard_count * MAX_ROWS_PER_WORKER)
    batch_bytes = training_config.seq_length * active_row_count * network.count_activation_bytes()
    state_bytes = 3 * 4 * training_config.batch_size * math.prod(network.state_shape)
    batch_bytes += (
        state_bytes
        + training_config.seq_length * training_config.batch_size * BYTES_PER_BATCH_POSITION
    )

    required_bytes = weight_bytes + batch_bytes + text_bytes
    available_bytes = resources.get_memory_limit()
    if required_bytes > available_bytes:
        names = (
            ["hidden", "layers", "embedding"]
            if weight_bytes > batch_bytes
            else ["batch_size", "seq_length"]
        )
        *options, last_option = map(format_option, names)
        raise CharRNNError(
            f"training would need about {required_bytes / 1e9:,.1f} GB of memory, but the limit is "
            f"{available_bytes / 1e9:,.1f} GB; lower {', '.join(options)} or {last_option}"
        )
