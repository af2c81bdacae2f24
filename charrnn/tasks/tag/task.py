"""Training of a tagger: the target of each character is a tag or an edit."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.config.schema import TaskConfig
from charrnn.data import edits
from charrnn.data.dataset import Dataset
from charrnn.data.edits import KEEP
from charrnn.data.examples import normalize_dataset
from charrnn.data.ngrams import Uints
from charrnn.data.packing import PackedBatch, Placement
from charrnn.data.spans import Spans, concatenate_ranges
from charrnn.data.window import PADDING
from charrnn.model.metadata import Labels, ModelMetadata
from charrnn.model.model import Model
from charrnn.tasks.base import build_labels
from charrnn.tasks.predictor import Predictor
from charrnn.tasks.supervised import probes
from charrnn.tasks.supervised.batches import UnknownTokenMask
from charrnn.tasks.supervised.privacy import find_private_names
from charrnn.tasks.supervised.rehearsal import Pair
from charrnn.tasks.supervised.statistics import CALIBRATION, HEAD_SCALE, REHEARSAL_POINTS
from charrnn.tasks.supervised.task import SupervisedTask, add_bigrams
from charrnn.tasks.supervised.validation import HeldOutLogits
from charrnn.tasks.tag.predictor import TagPredictor, compute_tags
from charrnn.tasks.tag.word_counts import (
    VALIDATION_WORD_COUNTS,
    WORD_COUNTS,
    WORD_SCALE,
    WordCounter,
    WordTable,
)

MAX_TAGS = 50_000
# Dropout is reduced below this number of embedding rows per training character.
FULL_DROPOUT_TABLE_RATIO = 0.1
MIN_DROPOUT_SCALE = 0.45
# The probe that tests whether letter case is informative classifies windows around characters.
PROBE_RADIUS = 2  # characters on either side
MAX_PROBE_POSITIONS = 40_000
MAX_COUNTED_CHARACTERS = 1_000_000  # for the word counts; a larger table is sampled


def _encode_tags(
    dataset: Dataset, task_config: TaskConfig, folds_case: bool
) -> tuple[list[str], Ints]:
    """Return the distinct tags, and each corpus character's index among them, or PADDING.

    The result is cached in `dataset`.
    """
    cache_key = f"tags, folds_case={folds_case}"
    if cache_key not in dataset.table.cache:
        indices_by_tag: dict[str, int] = {}
        tag_indices = np.full(len(dataset.corpus), PADDING, np.int32)
        for row, start in enumerate(dataset.table.row_spans.starts.tolist()):
            tags = compute_tags(
                dataset.get_row_text(row), dataset.table.targets[row], task_config, folds_case
            )
            if isinstance(tags, str):
                raise dataset.make_input_error(row, tags)
            tag_indices[start : start + len(tags)] = [
                indices_by_tag.setdefault(tag, len(indices_by_tag)) for tag in tags
            ]
        dataset.table.cache[cache_key] = list(indices_by_tag), tag_indices
    return dataset.table.cache[cache_key]


@dataclass(frozen=True)
class TagTask(SupervisedTask):
    """Aligned many-to-many training: one target for each input character."""

    predictor_class = TagPredictor
    max_example_length = 128
    task_coefficients: ClassVar = {
        "epochs": 30,
        "learning_rate": 0.005,
        "weight_decay": 0.006,
        "weight_drop": 0.02,
        "label_smoothing": 0,
    }

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        has_mixed_case = cls.has_mixed_case(dataset)
        names, tag_indices = _encode_tags(dataset, task_config, folds_case=True)
        if not task_config.target_separator:
            changes = _collect_changes(dataset, names, tag_indices)
            changes_case = any(change.startswith(("^", "v")) for change, _ in changes)
            if (has_mixed_case and changes_case) or _has_lowercasing_replacement(dataset, changes):
                return True
        if not has_mixed_case:
            return False
        positions = dataset.training_spans.get_all_indices()[0]
        is_probed = (tag_indices >= 0) & _find_cased_windows(dataset)
        positions = positions[is_probed[positions]]
        positions = positions[:: 1 + len(positions) // MAX_PROBE_POSITIONS]
        windows = [_get_probe_window(dataset, position) for position in positions.tolist()]
        tags = [names[index] for index in tag_indices[positions]]
        return probes.is_case_informative(windows, tags, device)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        names, tag_indices = _encode_tags(
            dataset, initial_metadata.task_config, initial_metadata.normalization.folds_case
        )
        positions = dataset.training_spans.get_all_indices()[0]
        # Bin 0 counts PADDING.
        tag_counts = np.bincount(tag_indices[positions] + 1, minlength=len(names) + 1)[1:].tolist()
        counts = Counter(
            {name: count for name, count in zip(names, tag_counts, strict=True) if count}
        )
        spans = zip(dataset.training_spans.starts, dataset.training_spans.stops, strict=True)
        names_by_row = (
            (names[index] for index in set(tag_indices[start:stop].tolist()) - {PADDING})
            for start, stop in spans
        )
        for name in find_private_names(dataset, names_by_row, base_metadata):
            del counts[name]
        if initial_metadata.task_config.target_separator:
            labels = build_labels(counts, base_metadata, MAX_TAGS)
        else:
            labels = build_labels(Counter({KEEP: 1, **counts}), base_metadata, MAX_TAGS)
            labels = _constrain_edits(dataset, initial_metadata, labels, base_metadata)
        if len(labels.names) < 2:
            raise dataset.make_input_error(
                0,
                "in this and every other row, all characters have the same tag or are unchanged, "
                "so there is nothing to learn",
            )
        return add_bigrams(dataset, replace(initial_metadata, labels=labels), base_metadata)

    def get_planner_coefficients(self) -> dict[str, float]:
        """Return the planner's coefficients, with dropout scaled by the embedding tables' size.

        Large tables overfit without dropout, but a small alphabet underfits with it.
        """
        defaults = super().get_planner_coefficients()
        table_row_count = len(self.metadata.vocabulary) + len(self.metadata.bigrams)
        scale = min(1.0, table_row_count / self.epoch_size / FULL_DROPOUT_TABLE_RATIO)
        return defaults | {"dropout": defaults["dropout"] * max(scale, MIN_DROPOUT_SCALE)}

    @cached_property
    def _target_ids(self) -> np.ndarray:
        """The tag id of each corpus character, or PADDING if it has no tag in the model."""
        folds_case = self.metadata.normalization.folds_case
        names, tag_indices = _encode_tags(self.dataset, self.metadata.task_config, folds_case)
        ids_by_tag = self.metadata.labels.build_id_map()
        tag_ids = [ids_by_tag.get(name, PADDING) for name in names]
        return np.array([*tag_ids, PADDING], np.int32)[tag_indices]  # index -1 maps to PADDING

    def is_learnable(self, pair: Pair) -> bool:
        return not isinstance(compute_tags(*pair, self.metadata.task_config, False), str)

    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]:
        """Return the training texts and their lengths. Overlong texts are split evenly."""
        text_spans = self.normalized_dataset.training_spans
        chunk_counts = -(-text_spans.lengths // sequence_length)
        is_overlong = chunk_counts > 1
        overlong_texts = zip(
            text_spans.starts[is_overlong].tolist(),
            text_spans.lengths[is_overlong].tolist(),
            chunk_counts[is_overlong].tolist(),
            strict=True,
        )
        boundaries = [
            start + length * index // chunk_count
            for start, length, chunk_count in overlong_texts
            for index in range(chunk_count)
        ]
        chunks = text_spans.split_at(np.array(boundaries, np.int64))
        return chunks, chunks.lengths

    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch:
        target_ids = self._target_ids[example_spans.get_all_indices()[0]]
        offsets = placement.compute_offsets(example_spans.lengths)
        return batch._replace(targets=placement.scatter_by_step(offsets, target_ids, PADDING))

    @property
    def prior_weights(self) -> Floats:
        """Of the network, and of the word counts, which are stored only if they lower the loss."""
        return np.array([1, 0], np.float32)

    def compute_statistics(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        statistics = super().compute_statistics(base_model, shared_statistics, device)
        inherited = _get_inherited_statistics(base_model, shared_statistics)
        rows = np.arange(self.dataset.table.input_row_count)
        statistics[WORD_COUNTS] = self._count_words(rows, inherited.get(WORD_COUNTS))
        if WORD_SCALE in inherited:
            # A run that validates nothing would otherwise drop the base model's counts.
            weights = inherited.get(HEAD_SCALE, 1), inherited[WORD_SCALE]
            statistics[CALIBRATION] = np.hstack(weights).astype(np.float32)
        return statistics

    def prepare_validation(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        statistics = super().prepare_validation(base_model, shared_statistics, device)
        if not self.dataset.validation_spans.total_length:
            return statistics
        base_counts = _get_inherited_statistics(base_model, shared_statistics).get(WORD_COUNTS)
        counts = self._count_words(self.dataset.training_rows, base_counts)
        return statistics | {VALIDATION_WORD_COUNTS: counts}

    def _count_words(self, rows: Ints, base_counts: Uints | None) -> Uints:
        """Return `base_counts` plus the word counts of the distinct texts in `rows`."""
        row_spans = self.dataset.table.row_spans
        rows = rows[:: 1 + row_spans.select(rows).total_length // MAX_COUNTED_CHARACTERS]
        normalize = self.metadata.normalization.apply
        rows_by_text = {normalize(self.dataset.get_row_text(row)): row for row in rows.tolist()}
        positions = row_spans.select(list(rows_by_text.values())).get_all_indices()[0]
        counter = WordCounter(self.metadata)
        return counter.count_tags(list(rows_by_text), self._target_ids[positions], base_counts)

    def score_pairs(
        self, predictor: Predictor, pairs: list[Pair], indices: Ints | None
    ) -> HeldOutLogits:
        held_out = super().score_pairs(predictor, pairs, indices)
        counts = predictor.model.statistics.get(VALIDATION_WORD_COUNTS, np.zeros((0, 3), np.uint32))
        counter = WordCounter(predictor.metadata)
        symbol_ids = counter.encode_texts([text for text, _ in pairs])
        word_logits = counter.compute_logits(WordTable(counts), symbol_ids)
        # A row's end symbol is scored only if it has an edit.
        lengths = np.array([len(text) + 1 for text, _ in pairs])
        scored_lengths = np.bincount(held_out.rows, minlength=len(pairs))
        positions = concatenate_ranges(np.cumsum(lengths) - lengths, scored_lengths)
        return held_out._replace(logits=np.dstack([held_out.logits, word_logits[positions]]))

    def apply_calibration(self, model: Model, weights: Floats) -> Model:
        statistics = dict(model.statistics)
        statistics.pop(VALIDATION_WORD_COUNTS, None)
        counts = statistics.pop(WORD_COUNTS, ())
        if len(counts) and weights[1]:
            statistics |= {WORD_COUNTS: counts, WORD_SCALE: weights[1:]}
        return super().apply_calibration(replace(model, statistics=statistics), weights)


def _get_inherited_statistics(
    base_model: Model | None, shared_statistics: dict[str, Any]
) -> dict[str, Any]:
    """Return the statistics of `base_model`, or none if the run does not rehearse it."""
    return base_model.statistics if base_model and REHEARSAL_POINTS in shared_statistics else {}


def _has_lowercasing_replacement(dataset: Dataset, changes: set[tuple[str, str]]) -> bool:
    """Return whether a capital is replaced by lower-case text, which case folding rules out."""
    capitals = {
        character for change, character in changes if change.startswith("=") and character.isupper()
    }
    if not capitals:
        return False
    for text, target in map(dataset.get_pair, dataset.training_rows):
        if not capitals.isdisjoint(text):
            text_edits = edits.compute_edits(text, target) or []
            if edits.capitalize_replacements(text, text_edits) != text_edits:
                return True
    return False


def _find_cased_windows(dataset: Dataset) -> Bools:
    """Return a mask of the corpus characters within PROBE_RADIUS of a cased letter.

    The other windows are the same with and without case folding, so the probe skips them.
    """
    characters = map(chr, dataset.corpus.alphabet)
    is_cased = np.array([character.lower() != character.upper() for character in characters])
    counts = np.convolve(is_cased[dataset.corpus.codes], np.ones(2 * PROBE_RADIUS + 1, np.uint8))
    return counts[PROBE_RADIUS:-PROBE_RADIUS] > 0


def _get_probe_window(dataset: Dataset, position: int) -> str:
    """Return the character at `position` between delimiters, with its context in the same row."""
    corpus = dataset.corpus
    before = corpus.get_text(max(0, position - PROBE_RADIUS), position).rpartition("\0")[2]
    after = corpus.get_text(position, position + PROBE_RADIUS + 1).partition("\0")[0]
    return f"{before}\1{after[:1]}\2{after[1:]}"


def _collect_changes(dataset: Dataset, names: list[str], tag_indices: Ints) -> set[tuple[str, str]]:
    """Return the distinct (change, character) pairs in the training rows.

    A change is an edit without its insertion. `names` and `tag_indices` are from `_encode_tags`.
    """
    alphabet = dataset.corpus.alphabet
    positions = dataset.training_spans.get_all_indices()[0]
    keys = tag_indices[positions].astype(np.int64) * len(alphabet) + dataset.corpus.codes[positions]
    return {
        (names[key // len(alphabet)].partition(KEEP)[2], chr(alphabet[key % len(alphabet)]))
        for key in np.unique(keys).tolist()
    }


def _constrain_edits(
    dataset: Dataset, metadata: ModelMetadata, labels: Labels, base: ModelMetadata | None
) -> Labels:
    """Return `labels` with the constraints on edits that the training rows and `base` imply."""
    changes = [name.partition(KEEP)[2] for name in labels.names]
    characters_by_change: dict[str, set[str]] = {change: set() for change in changes}
    normalized_dataset = normalize_dataset(dataset, metadata.normalization)
    names, tag_indices = _encode_tags(
        dataset, metadata.task_config, metadata.normalization.folds_case
    )
    for change, character in _collect_changes(normalized_dataset, names, tag_indices):
        if change in characters_by_change:
            characters_by_change[change].add(character)
    unchanged = characters_by_change.pop("")
    insertions = [name.partition(KEEP)[0] for name in labels.names]
    edge_characters = {
        character for insertion in insertions for character in insertion[:1] + insertion[-1:]
    }
    if base:
        for change, base_characters in zip(changes, base.labels.characters, strict=False):
            if change in characters_by_change:
                characters_by_change[change].update(base_characters)
        unchanged |= set(filter(None, base.vocabulary.symbols)) - set(base.labels.always_changed)
        edge_characters -= set("".join(insertions[: len(base.labels.names)]))
        edge_characters |= set(base.labels.never_doubled)
    changed = set().union(*characters_by_change.values())
    return replace(
        labels,
        characters=tuple(
            "".join(sorted(characters_by_change.get(change, ()))) for change in changes
        ),
        always_changed="".join(sorted(changed - unchanged)),
        never_doubled="".join(sorted(edge_characters - _find_doubled_characters(dataset))),
    )


def _find_doubled_characters(dataset: Dataset) -> set[str]:
    """Return the characters that are doubled more often in the targets than in the texts."""

    def count_doubled(strings: Iterable[str]) -> Counter[str]:
        return Counter(re.findall(r"([^\0])(?=\1)", "\0".join(strings)))

    texts, targets = zip(*map(dataset.get_pair, dataset.training_rows), strict=True)
    return set(count_doubled(targets) - count_doubled(texts))
