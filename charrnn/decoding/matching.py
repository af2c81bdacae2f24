"""Proposals that match a regular expression, from sequential Monte Carlo."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from charrnn import rng
from charrnn.backends.base import Backend
from charrnn.decoding.constrained.constraint import build_constraint
from charrnn.decoding.constrained.particles import ParticleFilter
from charrnn.decoding.exclusion import LineFilter
from charrnn.decoding.generator import Generator
from charrnn.decoding.proposals import Proposal, ProposalSource, Status
from charrnn.decoding.request import SampleRequest, get_default_length
from charrnn.errors import SettingError, format_option
from charrnn.model.model import Model

WARM_UP_FLOPS = 2.5e10  # for all labels together
MAX_LABEL_COUNT = 200
MAX_CONSECUTIVE_EMPTY_ROUNDS = 10  # after which a label's matches count as exhausted
_MAX_PROPOSALS_PER_BATCH = 2048


class MatchingSource(ProposalSource):
    """Proposes complete matches of the request's pattern.

    Labels are also sampled conditionally on the pattern, so each label has its own particle filter.
    """

    is_retry_limited = False

    def __init__(self, request: SampleRequest, model: Model, backend: Backend) -> None:
        super().__init__(request)
        sampling = request.sampling
        self._label_counts = model.metadata.labels.counts
        label_count = len(self._label_counts)
        if label_count > MAX_LABEL_COUNT:
            raise SettingError(
                f"{format_option('match')} needs {format_option('label')} for a model with "
                f"over {MAX_LABEL_COUNT} labels, and this one has {label_count:,}"
            )
        pattern_constraint = build_constraint(
            request.reader.convert_option_text(sampling.match or "", format_option("match")),
            model.metadata,
            request.prompt,
            request.stops,
            None if sampling.length == -1 else sampling.length,
            get_default_length(model.metadata),
        )
        models = [model.condition_on_label(label, backend) for label in range(label_count)] or [
            model
        ]
        self._particle_filters: list[ParticleFilter] = []
        for label, label_model in enumerate(models):
            seed = rng.derive_key(request.seed, "label", label)
            generator = Generator(label_model, sampling, request.prompt, seed, backend)
            self._particle_filters.append(
                ParticleFilter(generator, pattern_constraint, WARM_UP_FLOPS / len(models))
            )
        self._random = np.random.default_rng(rng.derive_key(request.seed, "labels"))

    def iter_batches(self) -> Iterator[Iterator[Proposal]]:
        queues = [self._draw_matches(particles) for particles in self._particle_filters]
        while any(queues):
            yield self._iter_proposals(queues)
            # Refill only after the batch has been output, because a round is slow.
            label = self.label or 0
            if not queues[label]:
                queues[label] = self._draw_matches(self._particle_filters[label])

    def format_failure_reason(self) -> str:
        sampling = self.request.sampling
        is_filtered = sampling.top_k or sampling.top_p < 1 or sampling.min_p
        if is_filtered and not self.request.is_greedy:
            return (
                f"no further match passes the filters; relax {format_option('top_k')}, "
                f"{format_option('top_p')} or {format_option('min_p')}"
            )
        return "all other matches are blank, duplicated, excluded or of negligible probability"

    def _iter_proposals(self, queues: list[deque[Proposal]]) -> Iterator[Proposal]:
        """Yield proposals from `queues`, which has one for each label, until one becomes empty."""
        is_greedy = self.request.is_greedy
        repeats_best = is_greedy and not self.request.sampling.unique
        log_priors = np.log(self._label_counts or [1])
        scores = log_priors + [
            particles.log_match_probability for particles in self._particle_filters
        ]
        for _ in range(_MAX_PROPOSALS_PER_BATCH):
            # The Gumbel-max trick samples a label in proportion to P(label) P(match | label).
            noise = 0 if is_greedy else self._random.gumbel(size=len(scores))
            label = int((scores + noise).argmax())
            if self._label_counts:
                self.label = label
            yield queues[label][0] if repeats_best else queues[label].popleft()
            if not queues[label]:
                return

    def _draw_matches(self, particles: ParticleFilter) -> deque[Proposal]:
        """Return the first nonempty round of `particles`, or mark them as exhausted."""
        for _ in range(MAX_CONSECUTIVE_EMPTY_ROUNDS):
            if matches := particles.sample_round(self._is_acceptable):
                return deque(
                    (text, Status.FINISHED if is_finished else Status.FULL_LENGTH)
                    for text, is_finished in matches
                )
        particles.log_match_probability = -np.inf
        return deque()

    def _is_acceptable(self, text: str) -> bool:
        """Return whether the sampler would accept `text` now. Other matches get zero weight."""
        request = self.request
        if request.exclusions and not request.records.has_records and text:
            # Removing an excluded line would break the match, so the whole sample is rejected.
            line_filter = LineFilter(request.exclusions, request.prompt, len(text), ())
            if line_filter.filter_text(text) != text or line_filter.has_failed:
                return False
        is_empty = not (request.prompt or text)
        return not (is_empty or request.is_blank(text) or request.is_repeat(text))
