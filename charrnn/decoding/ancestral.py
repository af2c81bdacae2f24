"""Proposals by ancestral sampling: one token at a time, from the model's distribution."""

import math
from collections.abc import Iterator

from charrnn.decoding.exclusion import LineFilter, find_first_stop
from charrnn.decoding.generator import Generator, SampleBatch
from charrnn.decoding.proposals import Proposal, ProposalSource, Status
from charrnn.decoding.request import DEFAULT_LENGTH, SampleRequest

MAX_BUFFERED_CHARACTERS = 1 << 24  # of samples that cannot be output until earlier ones end
_ASSUMED_UNLIMITED_LENGTH = 100 * DEFAULT_LENGTH


class AncestralSource(ProposalSource):
    """Proposes the samples of `generator` in index order, cut at stop strings and the length.

    With `allow_partial`, a sample that can no longer be rejected is proposed as it is generated.
    """

    def __init__(self, request: SampleRequest, generator: Generator, allow_partial: bool) -> None:
        super().__init__(request)
        self._generator = generator
        self._is_streaming = allow_partial and not request.needs_complete_samples
        self._filters_lines = bool(
            request.exclusions and not request.records.has_records and request.max_length
        )
        self._generated_length = 0  # of the current batch, including lines that were filtered out

    def iter_batches(self) -> Iterator[list[Proposal]]:
        request = self.request
        expected_length = max(request.max_length, 1)
        if expected_length == math.inf:
            expected_length = _ASSUMED_UNLIMITED_LENGTH
        max_size = min(
            MAX_BUFFERED_CHARACTERS / expected_length,
            self._generator.get_max_batch_size(expected_length),
        )
        generated_count = 0
        while True:
            # Size the batch by the acceptance rate so far.
            missing_count = request.count - request.accepted_count
            needed_count = missing_count * (generated_count + 1) / (request.accepted_count + 1)
            size = math.ceil(min(needed_count, max_size))
            yield from self.generate_samples(generated_count, size)
            generated_count += size

    def count_generated_characters(self, text: str) -> int:
        return self._generated_length if self._filters_lines else len(text)

    def generate_samples(self, first_index: int, size: int) -> Iterator[list[Proposal]]:
        """Generate `size` samples from `first_index` on, and yield proposals once they are due."""
        request = self.request
        batch = SampleBatch(self._generator, first_index, size)
        texts = [""] * size  # generated, but not yet proposed
        statuses: list[Status | None] = [None] * size  # None until the sample ends
        line_filters = self._create_line_filters(size)
        # This many trailing characters could be the start of a stop string.
        holdback = max(map(len, request.stops), default=1) - 1
        index = 0  # of the next sample to propose
        has_started = False  # whether part of that sample has been proposed
        while index < size:
            self._extend_texts(batch, texts, statuses, line_filters, holdback)
            proposals = []
            while index < size and (status := statuses[index]) is not None:
                proposals.append((texts[index], status))
                texts[index] = ""
                index += 1
                has_started = False
            if index < size and self._is_streaming:
                prefix = texts[index][: max(0, len(texts[index]) - holdback)]
                if has_started or not request.is_blank(prefix):
                    proposals.append((prefix, Status.PARTIAL))
                    texts[index] = texts[index][len(prefix) :]
                    has_started = True
            yield proposals

    def _extend_texts(
        self,
        batch: SampleBatch,
        texts: list[str],
        statuses: list[Status | None],
        line_filters: list[LineFilter],
        holdback: int,
    ) -> None:
        """Advance `batch`, append to `texts`, and set the `statuses` of the samples that end."""
        stops = self.request.stops
        max_length = self.request.max_length
        # A line filter removes text, so a filtered sample may take more steps than its length.
        results = batch.advance(max_length if line_filters else max_length - batch.position)
        self._generated_length = batch.position
        is_at_limit = not line_filters and batch.position >= max_length
        stopped_indices = []
        for index, new_text, is_finished in zip(*results, strict=True):
            if line_filters:
                new_text = line_filters[index].filter_text(new_text)
            texts[index] += new_text
            if stops:
                search_start = max(0, len(texts[index]) - len(new_text) - holdback)
                if (stop_offset := find_first_stop(texts[index], search_start, stops)) >= 0:
                    texts[index] = texts[index][:stop_offset]
                    is_finished = True
                    stopped_indices.append(index)
            if line_filters and line_filters[index].has_failed:
                statuses[index] = Status.EXCLUDED
                stopped_indices.append(index)
            elif is_finished:
                statuses[index] = Status.FINISHED
            elif is_at_limit:
                statuses[index] = Status.TRUNCATED
            elif line_filters and len(texts[index]) >= max_length:
                statuses[index] = Status.TRUNCATED
                stopped_indices.append(index)
        if stopped_indices:
            batch.drop_samples(stopped_indices)

    def _create_line_filters(self, count: int) -> list[LineFilter]:
        request = self.request
        if not (self._filters_lines and request.exclusions):
            return []
        return [
            LineFilter(request.exclusions, request.prompt, request.max_length, request.stops)
            for _ in range(count)
        ]
