"""The loss of each character in a stream, computed as a batch.

A stream is sequential, and a batch of one row leaves most of a processor idle. So a block of text
is split into stripes, which are the rows of a batch. The initial state of a stripe that starts a
record is known. Any other stripe starts from zeros, and is then recomputed from the previous
stripe's final state until the states of the two passes converge. That takes few steps, because
the influence of an RNN's initial state usually decays quickly.
"""

from functools import partial

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import Backend, Resets
from charrnn.data.vocabulary import CodePoints
from charrnn.data.window import Window, build_window
from charrnn.model.model import Model
from charrnn.nn.language import LanguageNetwork
from charrnn.scoring.prefixes import Remainder, score_prefixes
from charrnn.scoring.scores import Scores
from charrnn.scoring.workers import WorkerNetworks

SCORING_BLOCK_SIZE = 1 << 19  # the recommended number of characters per call of `Scorer.score`
STRIPES_PER_WORKER = 24
MIN_STRIPE_LENGTH = 2048  # characters between a boundary inside a record and the previous one
WINDOW_CHARACTERS_PER_WORKER = 3072  # in one forward pass
MIN_CHECKPOINT_INTERVAL = 32  # steps between convergence checks
STATE_TOLERANCE = 2e-5  # between two states, relative to 1 + their magnitude
# Quantized states never converge exactly: in int8, two passes stay about 0.01 apart.
QUANTIZED_STATE_TOLERANCE = 0.06
# If mismatches remain after this many batched passes, the state does not decay. Stripes are then
# recomputed one at a time, in order.
MAX_BATCHED_RECOMPUTATIONS = 2

# A symbol's ID, paired with the state (1, L, S * H) after all the symbols that precede it.
StreamContext = tuple[Floats, int]


class Scorer:
    """Scores one stream of text. Each call continues from the state that the last one left.

    Each new text in the stream starts from `context`, which defaults to the zero state and the
    start symbol. The `alternative_count` most probable symbols are recorded at each position.
    """

    def __init__(
        self,
        model: Model,
        backend: Backend,
        alternative_count: int = 0,
        context: StreamContext | None = None,
    ) -> None:
        self.workers = WorkerNetworks(model, backend)
        self.backend = backend
        self.network = self.workers.network
        self.vocabulary = model.metadata.vocabulary
        self._alternative_count = min(alternative_count, len(self.vocabulary))
        self._context: StreamContext = context or (
            self.network.make_zero_state(1),
            self.vocabulary.start_id,
        )
        # `last_id` is the latest symbol, and `state` is the state before it is fed as an input.
        self.state, self.last_id = self._context

    def advance_state(self, points: CodePoints) -> None:
        """Advance the state over the code points `points`, such as a prompt's."""
        for start in range(0, len(points), SCORING_BLOCK_SIZE):
            block = points[start : start + SCORING_BLOCK_SIZE]
            is_start = np.zeros(len(block), bool)
            if len(block) > MIN_STRIPE_LENGTH:
                self.score(block, is_start)
                continue
            window = self.build_window(block, is_start)
            state_indices = np.zeros((len(block), 1), int)
            resets = Resets(window.resets[:, None], self._context[0], state_indices)
            _, self.state = self.network.forward(window.inputs, resets, self.state)
            self.last_id = int(window.targets[-1])

    def build_window(self, points: CodePoints, is_start: Bools) -> Window:
        """Return the one-dimensional teacher-forced window for the arguments of `score`."""
        ids = self.vocabulary.encode(points)
        window = build_window(ids, self.last_id, is_start, self.vocabulary)
        window.inputs[window.resets] = self._context[1]
        return window

    def score(self, points: CodePoints, is_start: Bools) -> Scores:
        """Score the code points `points` (n,). `is_start` (n,) is True where a new text starts."""
        window = self.build_window(points, is_start)
        scores = Scores.allocate(len(points), self._alternative_count)
        if len(points):
            remainder = score_prefixes(self.workers, window, scores, self._context[0])
            self.state = _StripedBlock(self, remainder, scores).score_from_state(self.state)
            self.last_id = int(window.targets[-1])
        if self.vocabulary.unknown_id is not None:
            scores.unknown[:] = window.targets == self.vocabulary.unknown_id
        if scores.unknown.any():
            scores.nats[:] += self.vocabulary.compute_unknown_penalty(points, window.targets)
        return scores


class _StripedBlock:
    """The characters of `remainder`, split into stripes. Their results go into `scores`."""

    def __init__(self, scorer: Scorer, remainder: Remainder, scores: Scores) -> None:
        self._scorer = scorer
        self._remainder = remainder
        self._scores = scores
        char_count = len(remainder.indices)

        # Space the boundaries evenly, then round each one down to a whole number of stripe
        # lengths from the start of its record.
        max_stripe_count = STRIPES_PER_WORKER * scorer.backend.worker_count
        boundaries = np.arange(max_stripe_count) * char_count // max_stripe_count
        record_starts = np.append(0, np.flatnonzero(remainder.window.resets))
        record_starts = record_starts[np.searchsorted(record_starts, boundaries, "right") - 1]
        stripe_length = max(MIN_STRIPE_LENGTH, char_count // max_stripe_count)
        self._starts = np.unique(boundaries - (boundaries - record_starts) % stripe_length)
        self._lengths = np.diff(self._starts, append=char_count)

        self._initial_states = scorer.network.make_zero_state(len(self._starts))
        self._final_states = scorer.network.make_zero_state(len(self._starts))
        # Maps a step count to every stripe's state after that many steps of its latest pass.
        self._checkpoints: dict[int, Floats] = {}

    def score_from_state(self, state: Floats) -> Floats:
        """Score the block from `state` (1, L, S * H), and return the final state."""
        self._initial_states[0] = state[0]
        self._score_stripes(np.arange(len(self._starts)))
        # These stripes start inside a record, so they depend on the previous stripe.
        dependent_stripes = np.flatnonzero(~self._remainder.window.resets[self._starts[1:]]) + 1
        recomputation_count = 0
        while len(stale_stripes := self._find_stale_stripes(dependent_stripes)):
            if recomputation_count >= MAX_BATCHED_RECOMPUTATIONS:
                stale_stripes = stale_stripes[:1]
            self._initial_states[stale_stripes] = self._final_states[stale_stripes - 1]
            self._score_stripes(stale_stripes)
            recomputation_count += 1
        return self._final_states[-1:].copy()

    def _find_stale_stripes(self, stripes: Ints) -> Ints:
        """Return the `stripes` whose initial state is not the previous stripe's final state."""
        is_current = self._are_close(self._initial_states[stripes], self._final_states[stripes - 1])
        return stripes[~is_current]

    def _score_stripes(self, stripes: Ints) -> None:
        """Score each of `stripes` to its end, or until its state matches its previous pass's."""
        window_size = WINDOW_CHARACTERS_PER_WORKER * self._scorer.backend.worker_count
        weight_count = self._scorer.network.count_recurrent_weights()
        states = self._initial_states[stripes]
        step = 0
        checkpoint_step = MIN_CHECKPOINT_INTERVAL
        while len(stripes):
            step_count = min(
                max(1, window_size // len(stripes)),
                checkpoint_step - step,
                int(self._lengths[stripes].min()) - step,
            )
            indices = self._starts[stripes] + np.arange(step, step + step_count)[:, None]
            score_rows = partial(self._score_window, indices, states)
            self._scorer.workers.split_rows(score_rows, len(stripes), step_count, weight_count)
            step += step_count

            is_done = self._lengths[stripes] == step
            self._final_states[stripes[is_done]] = states[is_done]
            if step == checkpoint_step:
                checkpoint = self._checkpoints.setdefault(
                    step, np.full_like(self._initial_states, np.nan)
                )
                is_done |= self._are_close(states, checkpoint[stripes])
                checkpoint[stripes] = states
                # The interval grows to about a quarter of the steps so far.
                checkpoint_step += max(MIN_CHECKPOINT_INTERVAL, checkpoint_step // 64 * 16)
            if is_done.any():
                stripes = stripes[~is_done]
                states = states[~is_done]

    def _score_window(
        self, indices: Ints, states: Floats, network: LanguageNetwork, rows: slice
    ) -> None:
        """Score the characters at `indices[:, rows]` (T, B), and update `states[rows]`."""
        remainder = self._remainder
        indices = indices[:, rows].copy()
        window = remainder.window.select(indices)
        resets = Resets(window.resets, remainder.states, remainder.state_indices[indices])
        outputs, states[rows] = network.forward(window.inputs, resets, states[rows])
        score_indices = remainder.indices[indices.ravel()]
        self._scores.fill_rows(score_indices, network.head, outputs, window.targets.ravel())

    def _are_close(self, states: Floats, references: Floats) -> Bools:
        """Return whether each of `states` (B, L, S * H) is within tolerance of its reference."""
        is_float32 = self._scorer.backend.number_format == "float32"
        tolerance = STATE_TOLERANCE if is_float32 else QUANTIZED_STATE_TOLERANCE
        is_close = np.abs(states - references) <= tolerance * (1 + np.abs(references))
        return is_close.all(axis=(1, 2))
