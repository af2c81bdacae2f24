"""The accept/reject loop, which turns a source's proposals into the requested samples."""

import math
from collections.abc import Iterator

from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig, SamplingConfig
from charrnn.decoding.ancestral import AncestralSource
from charrnn.decoding.generator import Generator
from charrnn.decoding.labels import LabelledSource
from charrnn.decoding.proposals import ProposalSource, Status
from charrnn.decoding.request import SampleRequest
from charrnn.errors import CharRNNError, format_option
from charrnn.model.model import Model

# Rejection sampling raises an error at either limit. Both counters reset on an accepted sample.
MAX_CONSECUTIVE_REJECTIONS = 20_000
MAX_REJECTED_CHARACTERS = 2_000_000

# Part of a sample: (text, is_last, is_finished). A sample is finished if it ended at the end token
# or a stop string, not at the length limit. All of its chunks precede those of the next sample.
Chunk = tuple[str, bool, bool]


class Sampler:
    """Generates the samples that `sampling` requests from `model`. It can be iterated once."""

    def __init__(
        self, model: Model, sampling: SamplingConfig, input_config: InputConfig, backend: Backend
    ) -> None:
        self._request = SampleRequest(model.metadata, sampling, input_config)
        self._source = _create_source(self._request, model, backend)
        self.records = self._request.records
        self.is_endless = self._request.is_endless
        self.labels: list[int] = []  # of the latest batch's samples, if the model has labels
        self.truncated_count = 0  # the number of output samples that reached the length limit
        self._rejection_count = 0
        self._rejected_characters = 0

    def iter_chunks(self) -> Iterator[list[Chunk]]:
        """Yield the samples' text in batches, as soon as it can no longer be rejected.

        If too few proposals are accepted, raise CharRNNError after yielding those that were.
        """
        request = self._request
        source = self._source
        allows_repeats = not request.rejects_repeats
        has_started = False  # whether part of the current sample has been output
        for proposals in source.iter_batches():
            chunks: list[Chunk] = []
            self.labels = []
            failure_reason = None
            for text, status in proposals:
                output_text = text if has_started else request.echo + text
                is_finished = status is Status.FINISHED
                if status is Status.PARTIAL:
                    chunks.append((output_text, False, False))
                    has_started = True
                elif (
                    has_started
                    or (allows_repeats and is_finished and text.strip())  # the fast path
                    or self._accept_proposal(text, status)
                ):
                    chunks.append((output_text, True, is_finished))
                    has_started = False
                    if source.label is not None:
                        self.labels.append(source.label)
                    self.truncated_count += status is Status.TRUNCATED
                    self._rejection_count = self._rejected_characters = 0
                    request.accepted_count += 1
                    if request.accepted_count == request.count:
                        yield chunks
                        return
                elif failure_reason := self._record_rejection(text, status):
                    break
            if chunks:
                yield chunks
            if failure_reason:
                raise self._make_failure_error(failure_reason)
        raise self._make_failure_error(source.format_failure_reason())

    def iter_samples(self) -> Iterator[list[Chunk]]:
        """Yield the same batches as `iter_chunks`, with each sample joined into one chunk."""
        parts = []
        for chunks in self.iter_chunks():
            samples = []
            for text, is_last, is_finished in chunks:
                parts.append(text)
                if is_last:
                    samples.append(("".join(parts), True, is_finished))
                    parts = []
            if samples:
                yield samples

    def _accept_proposal(self, text: str, status: Status) -> bool:
        """Return whether a complete proposal is accepted, and if so record it as seen."""
        request = self._request
        if status is Status.FINISHED:
            if request.is_blank(text):
                return False
        elif status is Status.EXCLUDED or self._is_overlong_record(status):
            return False
        return not request.rejects_repeats or request.add_if_new(text)

    def _is_overlong_record(self, status: Status) -> bool:
        return status is Status.TRUNCATED and self._request.rejects_truncated

    def _record_rejection(self, text: str, status: Status) -> str | None:
        """Count a rejected proposal. At the retry limit, return the reason for stopping."""
        if not self._source.is_retry_limited:
            return None
        self._rejection_count += 1
        self._rejected_characters += self._source.count_generated_characters(text)
        if not (
            self._request.is_greedy  # a retry would produce the same text
            or self._rejection_count >= MAX_CONSECUTIVE_REJECTIONS
            or self._rejected_characters >= MAX_REJECTED_CHARACTERS
        ):
            return None
        if self._is_overlong_record(status):
            return (
                f"records do not end within {self._request.max_length:,} characters; "
                f"set {format_option('length')}"
            )
        return self._source.format_failure_reason()

    def _make_failure_error(self, reason: str) -> CharRNNError:
        request = self._request
        total = "" if request.count == math.inf else f" of {request.count:,}"
        return CharRNNError(f"found only {request.accepted_count:,}{total} samples: {reason}")


def _create_source(request: SampleRequest, model: Model, backend: Backend) -> ProposalSource:
    if request.sampling.match:
        from charrnn.decoding.matching import MatchingSource  # imported late, for start-up time

        return MatchingSource(request, model, backend)
    if model.metadata.labels.names:
        return LabelledSource(request, model, backend)
    generator = Generator(model, request.sampling, request.prompt, request.seed, backend)
    return AncestralSource(request, generator, allow_partial=True)
