"""Sampling from a model conditioned on a constraint, by sequential Monte Carlo.

Masking the symbols that would violate a pattern gives the wrong distribution: for `k.*ith` it
generates an arbitrary name, and then appends "ith". Here a batch of prefixes, the particles, is
extended in parallel. Each is weighted by its probability, and resampling favours those most likely
to end in a match. That lookahead only allocates the computation: the importance weights cancel it.

A lineage is the set of descendants of a particle that survived resampling with a probability
below 1. Its members are correlated, so they count as one sample in variance estimates.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Floats, Ints
from charrnn.decoding.constrained.constraint import Constraint
from charrnn.decoding.constrained.prefix_cache import ROOT_HASHES, ParticleStep, PrefixCache
from charrnn.decoding.constrained.resampling import resample_optimal, resample_systematic
from charrnn.decoding.generator import Generator
from charrnn.decoding.loop import filter_probabilities
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.softmax import softmax
from charrnn.scoring.aggregation import Doubles

FLOPS_PER_ROUND = 4e9
FLOPS_PER_SYMBOL = 300  # the time to weight one child of a particle, in equivalent FLOPs
MIN_PARTICLES = 64
MAX_PARTICLES = 1024
NO_LINEAGE = -1  # for a particle that has survived every resampling with probability 1


class _Matches(NamedTuple):
    """Completed matches. The text of each is the first `lengths` symbols of a particle."""

    steps: Ints  # the number of symbols in the particle
    particle_indices: Ints  # among the particles of that length
    lengths: Ints
    log_weights: Doubles
    lineages: Ints


class ParticleFilter:
    """A particle filter that samples from `generator` under `constraint`, one round at a time.

    Up to `warmup_flops` are spent on initial rounds, which only fit the lookahead and fill the
    prefix cache.
    """

    def __init__(self, generator: Generator, constraint: Constraint, warmup_flops: float) -> None:
        self._generator = generator
        self._constraint = constraint
        self._random = np.random.default_rng(generator.key)
        vocabulary_size = len(constraint.symbol_classes)
        class_count = len(constraint.class_sizes)
        self._class_membership = np.eye(class_count, dtype=np.float32)[constraint.symbol_classes]
        flops_per_step = generator.flops_per_token + FLOPS_PER_SYMBOL * vocabulary_size
        flops_per_particle = flops_per_step * (constraint.expected_steps + 1)
        self._particle_count = int(
            np.clip(FLOPS_PER_ROUND / flops_per_particle, MIN_PARTICLES, MAX_PARTICLES)
        )
        # (states, classes): class probabilities, summed over the particles that visited each state.
        self._class_counts = np.zeros(constraint.transitions.shape)
        self._prefix_cache = PrefixCache(1 / self._particle_count)
        self._round_count = 0
        self._next_lineage = 0
        self._accepted_fraction = 1.0  # of the latest round's weight
        self._recent_rounds = deque[tuple[float, float]](maxlen=8)  # log total weight and variance
        # The latest round's estimate that an unconstrained sample matches and is accepted.
        self.log_match_probability = -np.inf

        self._run_round(self._particle_count // 4)
        for _ in range(int(warmup_flops / flops_per_particle / self._particle_count)):
            _, weights, lineages, _ = self._run_round(self._particle_count)
            if (
                self._round_count > 2
                and _estimate_variance(weights, lineages) < 8 / self._particle_count
            ):
                break

    def sample_round(self, is_accepted: Callable[[str], bool]) -> list[tuple[str, bool]]:
        """Run one round, and return unweighted samples whose text satisfies `is_accepted`.

        Each text is paired with whether it ended before the step limit. Greedy decoding returns
        all accepted matches, in descending order of probability.
        """
        samples, weights, lineages, log_total = self._run_round(self._particle_count)
        weights = weights * np.array([is_accepted(text) for text, _ in samples])
        self._accepted_fraction = weights.sum()
        if not weights.any():
            return []
        self.log_match_probability = log_total + np.log(weights.sum())
        if self._generator.is_greedy:
            ranking = np.argsort(-weights, kind="stable")
            return [samples[index] for index in ranking if weights[index]]

        # The number of samples is proportional to the round's total weight. Its mean is half the
        # effective sample size, so two samples rarely share a lineage. That mean has a lower bound
        # if particles are cheap: short samples may then share a prefix, which correlates them but
        # does not change the marginal distribution of each.
        weights /= weights.sum()
        self._recent_rounds.append((log_total, _estimate_variance(weights, lineages)))
        log_totals, variances = np.transpose(self._recent_rounds)
        relative_totals = softmax(log_totals) * len(log_totals)
        mean_count = 0.5 / max(np.mean(relative_totals**2 * variances), 0.25 / self._particle_count)
        min_mean_count = (self._particle_count - MIN_PARTICLES) / 16
        sample_count = max(relative_totals[-1] * max(mean_count, min_mean_count), 1 + 1e-9)
        order = np.argsort(lineages, kind="stable")
        selected = order[resample_systematic(weights[order] * sample_count, self._random)]
        return [samples[index] for index in self._random.permutation(selected)]

    def _run_round(
        self, particle_count: int
    ) -> tuple[list[tuple[str, bool]], Doubles, Ints, float]:
        """Return matches, their normalized weights, their lineages and the log total weight."""
        if self._round_count.bit_count() <= 1:  # after 0, 1, 2, 4, 8, ... rounds
            self._fit_lookahead()
        self._round_count += 1
        matches, history = self._propagate_particles(particle_count)
        log_total = np.logaddexp.reduce(matches.log_weights, initial=-np.inf)
        weights = np.exp(matches.log_weights - log_total)
        self._prefix_cache.add_round(history, matches.steps, matches.particle_indices, weights)
        survivors, weights, lineages = self._select_survivors(
            weights, matches.lineages, 4 * particle_count
        )
        matches = _Matches._make(column[survivors] for column in matches)
        is_finished = (matches.steps < self._constraint.max_steps).tolist()
        samples = list(zip(self._decode_matches(matches, history), is_finished, strict=True))
        return samples, weights, lineages, log_total

    def _propagate_particles(self, particle_count: int) -> tuple[_Matches, list[ParticleStep]]:
        """Extend and resample the particles. Return the matches and each step's particles."""
        generator = self._generator
        constraint = self._constraint
        symbol_classes = constraint.symbol_classes
        vocabulary_size = len(symbol_classes)
        state_count = len(constraint.transitions)

        # These have one row per particle. The first particle is the prompt.
        recurrent_states = generator.state
        last_ids = np.array([generator.last_id])
        automaton_states = np.array([constraint.start_state])
        log_weights = np.zeros(1)
        lineages = np.array([NO_LINEAGE])
        hashes = ROOT_HASHES

        log_match_weight = -np.inf  # the total over all matches so far
        match_batches: list[_Matches] = []
        history: list[ParticleStep] = []

        def record_matches(step: int, end_probabilities: Floats | Bools, trim_length: int) -> float:
            """Record the particles that can end at `step`. Return the new `log_match_weight`."""
            indices = np.flatnonzero(end_probabilities)
            steps = np.full(len(indices), step)
            match_weights = log_weights[indices] + np.log(end_probabilities[indices], dtype=float)
            match_batches.append(
                _Matches(steps, indices, steps - trim_length, match_weights, lineages[indices])
            )
            return float(np.logaddexp.reduce(match_weights, initial=log_match_weight))

        for step in range(constraint.max_steps):
            probabilities = np.empty((len(last_ids), vocabulary_size), np.float32)
            recurrent_states = recurrent_states.copy()
            predict_rows = partial(self._predict_next, last_ids, recurrent_states, probabilities)
            generator.workers.split_rows(predict_rows, len(last_ids))
            class_probabilities = probabilities @ self._class_membership
            targets = constraint.transitions[automaton_states]
            np.add.at(self._class_counts, automaton_states, class_probabilities)
            for trim_length in range(targets.max() + 1 - state_count):
                is_end = targets == state_count + trim_length
                end_probabilities = (class_probabilities * is_end).sum(axis=1)
                log_match_weight = record_matches(step, end_probabilities, trim_length)

            # A child's score is its weight times its estimated probability of reaching a match,
            # divided by exp(log_scale) to avoid underflow.
            lookahead = self._lookahead[constraint.max_steps - step - 1]
            log_potentials = log_weights[:, None] + lookahead[targets]
            log_potentials[(targets >= state_count) | (class_probabilities < 1e-30)] = -np.inf
            if (log_scale := log_potentials.max()) == -np.inf:
                break
            potentials = np.exp(log_potentials - log_scale).astype(np.float32)
            scores = (probabilities * potentials[:, symbol_classes]).ravel()
            # Children whose score is small relative to the matches so far are pruned at random.
            match_weight = np.exp(min(log_match_weight - log_scale, 50))
            min_threshold = match_weight * self._accepted_fraction / (4 * particle_count)
            cached_parents, cached_ids = self._prefix_cache.find_children(step, hashes)
            forced_indices = cached_parents * vocabulary_size + cached_ids
            survivors, survivor_scores, lineages = self._select_survivors(
                scores, lineages, particle_count, min_threshold, forced_indices
            )
            if not len(survivors):
                break
            parents, last_ids = np.divmod(survivors, vocabulary_size)
            recurrent_states = recurrent_states[parents]
            automaton_states = targets[parents, symbol_classes[last_ids]]
            log_weights = np.log(survivor_scores) + log_scale - lookahead[automaton_states]
            hashes = rng.draw_bits(hashes[parents], last_ids.astype(np.uint64) + 1)
            history.append(ParticleStep(parents, last_ids, hashes))
        else:
            record_matches(constraint.max_steps, constraint.is_accepting[automaton_states], 0)
        record_matches(0, np.zeros(0, bool), 0)  # np.concatenate needs at least one array
        return _Matches(*map(np.concatenate, zip(*match_batches, strict=True))), history

    def _predict_next(
        self,
        last_ids: Ints,
        states: Floats,
        probabilities: Floats,
        network: LanguageNetwork,
        rows: slice,
    ) -> None:
        """Advance `states[rows]` by `last_ids[rows]`, and fill `probabilities[rows]` (B, V)."""
        logits, states[rows] = network.predict_logits(last_ids[rows], states[rows])
        logits[:, self._generator.banned_ids] = -np.inf
        if self._generator.is_greedy:
            probabilities[rows] = softmax(logits)
        else:
            probabilities[rows] = filter_probabilities(logits, self._generator.filters)

    def _select_survivors(
        self,
        scores: Floats | Doubles,
        parent_lineages: Ints,
        max_count: int,
        min_threshold: float = 0.0,
        forced_indices: Ints | Sequence[int] = (),
    ) -> tuple[Ints, Doubles, Ints]:
        """Resample `scores`, and return the survivors' indices, reweighted scores and lineages.

        `scores` has equally many consecutive elements for each of `parent_lineages`. The other
        parameters are as for `resample_optimal`. Greedy decoding takes the `max_count` highest.
        """
        if self._generator.is_greedy:
            survivor_count = min(max_count, np.count_nonzero(scores))
            survivors = np.argsort(-scores, kind="stable")[:survivor_count]
            inclusion_probabilities = np.ones(len(survivors))
        else:
            survivors, inclusion_probabilities = resample_optimal(
                scores, max_count, self._random, min_threshold, forced_indices
            )
        lineages = parent_lineages[survivors * len(parent_lineages) // max(1, len(scores))]
        new_roots = np.flatnonzero((inclusion_probabilities < 1) & (lineages == NO_LINEAGE))
        lineages[new_roots] = self._next_lineage + new_roots
        self._next_lineage += len(survivors)
        return survivors, scores[survivors] / inclusion_probabilities, lineages

    def _fit_lookahead(self) -> None:
        """Recompute the lookahead from the class counts, smoothed by their overall distribution."""
        class_sizes = self._constraint.class_sizes
        prior_counts = self._class_counts.sum(axis=0) + class_sizes / class_sizes.sum()
        counts = self._class_counts + prior_counts / prior_counts.sum()
        class_probabilities = counts / counts.sum(axis=1, keepdims=True)
        self._lookahead = self._constraint.compute_lookahead(class_probabilities)

    def _decode_matches(self, matches: _Matches, history: list[ParticleStep]) -> list[str]:
        """Return the text of each of `matches`, by following parent indices through `history`."""
        indices = matches.particle_indices.copy()
        ids = np.zeros((len(indices), len(history)), np.int64)
        for step, (parents, symbol_ids, _) in reversed(list(enumerate(history))):
            active = np.flatnonzero(matches.steps > step)
            ids[active, step] = symbol_ids[indices[active]]
            indices[active] = parents[indices[active]]
        is_text = np.arange(len(history)) < matches.lengths[:, None]
        return self._generator.vocabulary.decode_batch(ids[is_text], matches.lengths)


def _estimate_variance(weights: Doubles, lineages: Ints) -> float:
    """Return 1 / effective sample size for normalized `weights`, with a lineage as one sample."""
    _, lineage_indices = np.unique(lineages, return_inverse=True)
    lineage_weights = np.bincount(lineage_indices, weights * (lineages != NO_LINEAGE))
    return float(np.square(lineage_weights).sum())
