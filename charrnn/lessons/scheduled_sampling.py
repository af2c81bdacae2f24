"""Scheduled sampling (Bengio et al., 2015): some training inputs are sampled from the model.

Under teacher forcing a model never reads its own errors, but at inference it must continue from
them. Each sampled input depends on the earlier ones, so an extra forward pass selects the inputs
step by step. No gradient flows through sampling, so the resulting batch is trained on as usual.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Floats, Ints, Keys
from charrnn.backends.base import Resets
from charrnn.data.packing import PackedBatch
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.softmax import softmax

# Maps a time index, token ids (B,) and a state to the head's inputs (B, H) and the next state.
StepFunction = Callable[[int, Ints, Floats], tuple[Floats, Floats]]


def sample_inputs(
    network: Any, batch: Any, state: Floats, probability: float, keys: Keys, end_id: int | None
) -> Any:
    """Return a copy of `batch` in which each input is sampled from `network` with `probability`.

    `network` is a language model, which starts from `state`, or a translator. `keys` (B,) are the
    rows' random keys. A sequence's first input is never replaced. `end_id` is never fed back,
    because it is not fed back at inference either.
    """
    if isinstance(batch, PackedBatch):
        inputs = batch.decoder_inputs.copy()
        new_batch = batch._replace(decoder_inputs=inputs)
        is_start = batch.start_mask
        run_step = _make_decoder_step(network, batch)
        state = network.decoder.make_zero_state(len(keys))
    else:
        inputs = batch.inputs.copy()
        new_batch = batch._replace(inputs=inputs)
        is_start = batch.resets
        run_step = _make_language_model_step(network, batch)
    counters = np.arange(2 * len(inputs), dtype=np.uint64)[:, None]
    mask_uniforms, token_uniforms = np.split(rng.draw_uniform(keys, counters), 2)
    is_sampled: Bools = (mask_uniforms < probability) & ~is_start
    for t in range(1, len(inputs)):
        outputs, state = run_step(t - 1, inputs[t - 1], state)
        cumulative = softmax(network.head.compute_logits(outputs)).cumsum(axis=1)
        sampled_ids = (cumulative >= token_uniforms[t, :, None] * cumulative[:, -1:]).argmax(axis=1)
        np.copyto(inputs[t], sampled_ids, where=is_sampled[t] & (sampled_ids != end_id))
    return new_batch


def _make_language_model_step(network: LanguageNetwork, batch: Any) -> StepFunction:
    feature_ids = network.encoder.get_feature_ids(batch)

    def run_step(t: int, ids: Ints, state: Floats) -> tuple[Floats, Floats]:
        resets = Resets(batch.resets[t : t + 1])
        step_feature_ids = [array[t] for array in feature_ids]
        return network.encoder.forward(ids, state, resets, feature_ids=step_feature_ids)

    return run_step


def _make_decoder_step(network: Any, batch: PackedBatch) -> StepFunction:
    memory, initial_states = network.encode(batch)

    def run_step(t: int, ids: Ints, state: Floats) -> tuple[Floats, Floats]:
        resets = Resets(batch.start_mask[t : t + 1], initial_states, batch.slots[t : t + 1])
        source_spans = len(ids), batch.step_start_offsets[t], batch.step_lengths[t]
        return network.decode(ids, resets, state, memory, source_spans)

    return run_step
