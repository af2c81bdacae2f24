"""Advances a batch of samples in parallel, a few milliseconds per call."""

from functools import partial

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Ints
from charrnn.backends.base import MIN_COMPUTE_BOUND_ROWS, ActiveSamples, Backend, SamplingFilters
from charrnn.backends.buffers import Buffers
from charrnn.config.schema import SamplingConfig
from charrnn.data.vocabulary import to_code_points
from charrnn.decoding.loop import create_sampling_loop
from charrnn.decoding.prefix_tree import PrefixTree
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.scoring.scorer import Scorer

FLOPS_PER_CALL = 1e9  # about 10 ms, after which Python can print and handle Ctrl-C
MIN_STEPS_PER_CALL = 16  # so a call on a large batch exceeds FLOPS_PER_CALL several times
MAX_STEPS_PER_CALL = 1024
MAX_SHORT_SAMPLE_LENGTH = 64  # characters
PREFIX_TREE_OVERHEAD_FLOPS = 1e7  # the cost of one level of the prefix tree
_MIN_TEMPERATURE = 1e-30
_NO_SHARED_STATES = np.zeros(0, np.int64)


class Generator:
    """A model after reading `prompt`, with the filters and random key for sampling from there."""

    def __init__(
        self, model: Model, sampling: SamplingConfig, prompt: str, seed: int, backend: Backend
    ) -> None:
        metadata = model.metadata
        self.backend = backend
        self.vocabulary = metadata.vocabulary
        self.key = np.uint64(rng.derive_key(seed, "samples"))
        scorer = Scorer(model, backend)
        scorer.advance_state(to_code_points(prompt))
        self.state = scorer.state  # (1, L, S * H), before the prompt's last token is read
        self.last_id = scorer.last_id
        self.workers = scorer.workers
        self.banned_ids = get_banned_ids(metadata)

        self.buffers = [Buffers() for _ in range(backend.worker_count)]
        self.is_greedy = is_greedy_sampling(sampling)
        temperature = min(max(sampling.temperature, _MIN_TEMPERATURE), 1 / _MIN_TEMPERATURE)
        top_k = sampling.top_k if sampling.top_k < len(self.vocabulary) else 0
        end_id = self.vocabulary.end_id if metadata.text_format.has_records else None
        self.filters = SamplingFilters(
            1 / temperature,
            top_k,
            float(sampling.top_p),
            float(sampling.min_p),
            -1 if end_id is None else end_id,
        )

        self.flops_per_token = scorer.network.flops_per_token
        self.recurrent_weight_count = scorer.network.count_recurrent_weights()
        # Quantization would change a greedy sample wherever two logits nearly tie.
        allow_quantization = sampling.precision == "auto" and not self.is_greedy
        self.run_loop = create_sampling_loop(scorer.network, self.banned_ids, allow_quantization)

    def get_max_batch_size(self, sample_length: float) -> int:
        """Return the largest efficient batch size for samples of `sample_length` characters.

        Short samples share more prefixes in a large batch. Long ones gain from fitting the cache.
        """
        step_count = 2 if sample_length <= MAX_SHORT_SAMPLE_LENGTH else 10
        rows_per_worker = FLOPS_PER_CALL / step_count / self.flops_per_token
        return self.backend.worker_count * int(np.clip(rows_per_worker, 48, 1024))


def is_greedy_sampling(sampling: SamplingConfig) -> bool:
    """Return whether `sampling` always selects the most probable token."""
    return sampling.temperature == 0 or sampling.top_k == 1


def get_banned_ids(metadata: ModelMetadata) -> list[int]:
    """Return the token ids that are never generated."""
    vocabulary = metadata.vocabulary
    banned_ids = [
        vocabulary.unknown_id,
        None if metadata.text_format.has_records else vocabulary.end_id,
    ]
    if metadata.text_format.records == "line" and "\n" in vocabulary.symbols:
        banned_ids.append(vocabulary.symbols.index("\n"))  # it would split a record in two
    return [token_id for token_id in banned_ids if token_id is not None]


class SampleBatch:
    """`size` samples, from `first_index` on. A sample's random numbers depend only on its index."""

    def __init__(self, generator: Generator, first_index: int, size: int) -> None:
        self.generator = generator
        self.size = size
        self.position = 0  # the number of steps taken
        indices = np.arange(first_index, first_index + size, dtype=np.uint64)
        keys = rng.draw_bits(generator.key, indices)
        state = np.empty((size, *generator.state.shape[1:]), np.float32)
        last_ids = np.full(size, generator.last_id)
        self.streams = ActiveSamples(state, last_ids, _NO_SHARED_STATES, keys, np.arange(size))

    def drop_samples(self, indices: list[int]) -> None:
        """Stop generating the samples at `indices`, which are relative to this batch."""
        self._retain_rows(~np.isin(self.streams.batch_indices, indices))

    def advance(self, max_steps: float) -> tuple[list[int], list[str], list[bool]]:
        """Extend every active sample by at most `max_steps` tokens.

        Return those samples' indices in this batch, their new texts, and whether each one ended.
        """
        generator = self.generator
        indices = np.sort(self.streams.batch_indices)
        row_count = len(indices)
        step_flops = generator.flops_per_token * max(
            MIN_COMPUTE_BOUND_ROWS, row_count / generator.backend.worker_count
        )
        step_budget = np.clip(FLOPS_PER_CALL / step_flops, MIN_STEPS_PER_CALL, MAX_STEPS_PER_CALL)
        step_count = int(min(max_steps, step_budget))
        output_ids = np.full((self.size, step_count), -1)
        is_active = np.zeros(row_count, bool)
        total_flops = (
            max(MIN_COMPUTE_BOUND_ROWS, row_count) * step_count * generator.flops_per_token
        )
        job = partial(self._advance_rows, output_ids, is_active)
        generator.backend.run_row_slices(
            job, row_count, total_flops, generator.recurrent_weight_count
        )
        self._retain_rows(is_active)
        self.position += step_count

        output_ids = output_ids[indices]
        is_text = (output_ids >= 0) & (output_ids != generator.filters.end_id)
        lengths = is_text.sum(axis=1)
        texts = generator.vocabulary.decode_batch(output_ids[is_text], lengths)
        return indices.tolist(), texts, (lengths < step_count).tolist()

    def _advance_rows(self, output_ids: Ints, is_active: Bools, worker: int, rows: slice) -> None:
        """Fill `output_ids` for the streams in `rows`, and mark the active ones in `is_active`."""
        streams = _select_rows(self.streams, rows)
        offset = 0
        if not self.position:
            offset, streams = self._sample_shared_prefixes(streams, output_ids, worker)
        active_count = self.generator.run_loop(
            streams, self.generator.filters, self.position + offset, output_ids[:, offset:]
        )
        is_active[rows][:active_count] = True

    def _sample_shared_prefixes(
        self, streams: ActiveSamples, output_ids: Ints, worker: int
    ) -> tuple[int, ActiveSamples]:
        """Take the first steps with one state for each distinct prefix, while that saves work.

        Return the number of steps taken, and the unfinished streams, each with its own state.
        """
        generator = self.generator
        _, _, _, keys, batch_indices = streams
        tree = PrefixTree(len(keys), generator.last_id)
        states = generator.state
        # Alternate between two buffers, because the first access to new memory is slow.
        spare_states = generator.buffers[worker].get_array("states", *streams.state.shape)
        t = 0
        while t < output_ids.shape[1] and tree.is_sharing_profitable(
            generator.flops_per_token, PREFIX_TREE_OVERHEAD_FLOPS
        ):
            buffer = (streams.state if t % 2 else spare_states)[: len(tree.parents)]
            states = np.take(states, tree.parents, 0, buffer, "clip")
            shared_streams = ActiveSamples(states, tree.token_ids, tree.nodes, keys, batch_indices)
            generator.run_loop(shared_streams, generator.filters, t, output_ids[:, t : t + 1])
            ids = output_ids[batch_indices, t]
            is_active = ids != generator.filters.end_id
            tree.append_tokens(ids)
            tree.retain_sequences(is_active)
            keys = keys[is_active]
            batch_indices = batch_indices[is_active]
            t += 1
        active_streams = _select_rows(streams, slice(len(keys)))
        np.take(states, tree.parents[tree.nodes], 0, active_streams.state, "clip")
        active_streams.last_ids[:] = tree.token_ids[tree.nodes]
        active_streams.keys[:] = keys
        active_streams.batch_indices[:] = batch_indices
        return t, active_streams

    def _retain_rows(self, mask: Bools) -> None:
        if not mask.all():
            self.streams = _select_rows(self.streams, mask)


def _select_rows(streams: ActiveSamples, rows: slice | Bools) -> ActiveSamples:
    state, last_ids, _, keys, batch_indices = streams
    return ActiveSamples(
        state[rows], last_ids[rows], _NO_SHARED_STATES, keys[rows], batch_indices[rows]
    )
