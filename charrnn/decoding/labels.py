"""Proposals from a label-conditioned model, with labels sampled by their training frequency."""

import difflib
import itertools
from collections.abc import Iterator

import numpy as np

from charrnn import rng
from charrnn.backends.base import Backend
from charrnn.decoding.ancestral import AncestralSource
from charrnn.decoding.generator import Generator
from charrnn.decoding.proposals import Proposal, ProposalSource
from charrnn.decoding.request import SampleRequest
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model

_SAMPLES_PER_BATCH = 2048
# The number of samples that one label generates at a time doubles within these limits.
_MIN_GENERATION_SIZE = 16
_MAX_GENERATION_SIZE = 512


def get_label_id(metadata: ModelMetadata, name: str) -> int:
    """Return the id of the label `name`. Letter case is ignored where that is unambiguous."""
    names = metadata.labels.names
    if not names:
        raise SettingError(
            f"{format_option('label')} needs a model that was trained with "
            f"{format_option('label_column')}"
        )
    if name in names:
        return names.index(name)
    matches = [index for index, label in enumerate(names) if label.casefold() == name.casefold()]
    if len(matches) == 1:
        return matches[0]
    nearest = ", ".join(difflib.get_close_matches(name, names, n=5, cutoff=0))
    raise SettingError(f"the model has no label {name!r:.60}; the nearest are {nearest}")


class LabelledSource(ProposalSource):
    """Samples a label for each output, and proposes that label's texts until one is accepted.

    Each label has its own random stream, so the first samples do not depend on the count.
    """

    def __init__(self, request: SampleRequest, model: Model, backend: Backend) -> None:
        super().__init__(request)
        self._model = model
        self._backend = backend
        self._sources: dict[int, AncestralSource] = {}
        self._streams: dict[int, Iterator[Proposal]] = {}

    def iter_batches(self) -> Iterator[Iterator[Proposal]]:
        cumulative_counts = np.cumsum(self._model.metadata.labels.counts, dtype=float)
        key = np.uint64(rng.derive_key(self.request.seed, "labels"))
        for start in itertools.count(0, _SAMPLES_PER_BATCH):
            stop = min(start + _SAMPLES_PER_BATCH, self.request.count)
            uniforms = rng.draw_uniform(key, np.arange(start, stop, dtype=np.uint64))
            points = uniforms * cumulative_counts[-1]
            labels = np.searchsorted(cumulative_counts[:-1], points, "right")
            yield self._iter_proposals(labels.tolist())

    def count_generated_characters(self, text: str) -> int:
        assert self.label is not None
        return self._sources[self.label].count_generated_characters(text)

    def _iter_proposals(self, labels: list[int]) -> Iterator[Proposal]:
        request = self.request
        for label in labels:
            self.label = label
            if label not in self._streams:
                self._streams[label] = self._iter_label_proposals(label)
            accepted_count = request.accepted_count
            while request.accepted_count == accepted_count:
                yield next(self._streams[label])

    def _iter_label_proposals(self, label: int) -> Iterator[Proposal]:
        request = self.request
        model = self._model.condition_on_label(label, self._backend)
        seed = rng.derive_key(request.seed, "label", label)
        generator = Generator(model, request.sampling, request.prompt, seed, self._backend)
        source = self._sources[label] = AncestralSource(request, generator, allow_partial=False)
        generated_count = 0
        while True:
            size = min(max(_MIN_GENERATION_SIZE, generated_count), _MAX_GENERATION_SIZE)
            for proposals in source.generate_samples(generated_count, size):
                yield from proposals
            generated_count += size
