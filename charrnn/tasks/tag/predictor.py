"""Inference for a tagger: a tag for each character, or edits that rewrite the text."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.config.schema import TaskConfig
from charrnn.data import edits
from charrnn.data.examples import tokenize_target
from charrnn.data.packing import PackedBatch
from charrnn.data.restore import FeatureStripper
from charrnn.data.vocabulary import to_code_points
from charrnn.errors import format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.softmax import log_softmax
from charrnn.tasks.predictor import Prediction, Predictor
from charrnn.tasks.supervised.calibration import FORBIDDEN_LOGIT
from charrnn.tasks.tag.network import TaggerNetwork
from charrnn.tasks.tag.word_counts import WordCounter, WordTable

# A long text is processed in chunks, each with CONTEXT_LENGTH more characters on either side.
CHUNK_LENGTH = 768
CONTEXT_LENGTH = 128


def compute_tags(
    text: str, target: str, task_config: TaskConfig, folds_case: bool
) -> Sequence[str] | str:
    """Return the tags that turn `text` into `target`, or an error message if there are none.

    With a target separator, `target` lists one tag per character. Otherwise the tags are edits,
    with an extra one for the end of `text`.
    """
    advice = ""
    if task_config.target_separator:
        tags = tokenize_target(target, task_config.target_separator)
        if len(tags) == len(text):
            return tags
        cause = f"there are {len(tags):,} tags for {len(text):,} characters"
    else:
        if text_edits := edits.compute_edits(text, target):
            return edits.fold_replacements(text, text_edits) if folds_case else text_edits
        if max(len(text), len(target)) > edits.MAX_DIFF_LENGTH:
            return (
                f"the pair has over {edits.MAX_DIFF_LENGTH:,} characters, the limit where the "
                "target deletes or replaces some; split it into shorter rows"
            )
        cause = "the target is too unlike its text to be aligned with it"
        advice = f"{format_option('task', 'translate')} needs no alignment"
    if len(target.split()) == len(text.split()) > 1:
        advice = f"if it has a tag for each word, use {format_option('tag_unit', 'word')}"
    return f"{cause}; {advice}" if advice else cause


def find_forbidden_edits(metadata: ModelMetadata) -> Bools:
    """Return a (symbols, tags) mask of the edits that are ruled out for each symbol.

    It is True where no training row changed, or kept, the symbol as the edit does.
    """
    labels = metadata.labels
    vocabulary = metadata.vocabulary
    is_forbidden = np.zeros((len(vocabulary), len(labels.names)), bool)
    always_changed_ids = vocabulary.encode(to_code_points(labels.always_changed))
    for tag_id, characters in enumerate(labels.characters):
        keeps_character = labels.names[tag_id].endswith(edits.KEEP)
        if keeps_character:
            is_forbidden[always_changed_ids, tag_id] = True
        else:
            is_forbidden[:, tag_id] = True
            is_forbidden[vocabulary.encode(to_code_points(characters)), tag_id] = False
        is_forbidden[vocabulary.unknown_id, tag_id] = not keeps_character
    return is_forbidden


class TagPredictor(Predictor):
    """Predicts one of C tags for each character, independently of the other characters' tags."""

    @cached_property
    def _is_forbidden(self) -> Bools:
        return find_forbidden_edits(self.metadata)

    @cached_property
    def _stripper(self) -> FeatureStripper:
        return FeatureStripper(self.metadata.task_config.restored_features)

    @cached_property
    def _word_counter(self) -> WordCounter:
        return WordCounter(self.metadata)

    @cached_property
    def _word_table(self) -> WordTable | None:
        return WordTable.from_tensors(self.model.statistics)

    def add_word_logits(self, logits: Floats, batch: PackedBatch) -> Floats:
        """Return `logits` (T * B, C) plus the word counts'. `batch` has one text in each row."""
        if self._word_table is None:
            return logits
        is_text = np.arange(len(batch.inputs)) < batch.lengths.T
        indices = np.arange(len(logits)).reshape(batch.inputs.shape).T[is_text]
        symbol_ids = batch.inputs.T[is_text]
        result = logits.copy()
        result[indices] += self._word_counter.compute_logits(self._word_table, symbol_ids)
        return result

    def mask_logits(self, logits: Floats, batch: PackedBatch) -> Floats:
        """Return `logits` (T * B, C) with the forbidden edits of `batch`'s inputs masked."""
        return np.where(self._is_forbidden[batch.inputs.ravel()], logits + FORBIDDEN_LOGIT, logits)

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        separator = self.metadata.task_config.target_separator

        def select_top_tags(logits: Floats) -> Floats:
            """Return each position's top tag ids, followed by their log probabilities."""
            log_probabilities = log_softmax(logits)
            if top_k > 1:
                top_ids = np.argsort(-log_probabilities, -1)[..., :top_k]
            else:
                top_ids = log_probabilities.argmax(-1)[..., None]
            top_scores = np.take_along_axis(log_probabilities, top_ids, -1)
            return np.concatenate([top_ids, top_scores], -1, dtype=np.float32)

        predictions = []
        results = self._compute_logits(list(map(self.prepare_text, texts)), select_top_tags)
        for text, result in zip(texts, results, strict=True):
            # Only edits apply to the end-of-text position.
            top_ids, top_scores = np.hsplit(result[:-1] if separator else result, 2)
            # Different edit sequences can give the same output, so their probabilities are summed.
            probabilities: dict[str, float] = {}
            for tag_ids, score in _iterate_best_sequences(top_ids.astype(int), top_scores, top_k):
                output = self._format_output(text, tag_ids)
                probabilities[output] = probabilities.get(output, 0) + math.exp(score)
            ranked = sorted(probabilities.items(), key=lambda item: -item[1])
            predictions.append([Prediction(output, probability) for output, probability in ranked])
        return predictions

    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Ints]]:
        ids_by_tag = self.metadata.labels.build_id_map()
        folds_case = self.metadata.normalization.folds_case
        results = []
        logits_by_text = self._compute_logits(texts, np.copy)
        for text, target, logits in zip(texts, targets, logits_by_text, strict=True):
            tags = compute_tags(text, target, self.metadata.task_config, folds_case)
            if isinstance(tags, str):
                target_ids = np.array([-1] * len(text))
            else:
                target_ids = np.array([ids_by_tag.get(tag, -1) for tag in tags])
            target_ids[logits[np.arange(len(target_ids)), target_ids] < FORBIDDEN_LOGIT / 2] = -1
            results.append((logits[: len(target_ids)], target_ids))
        return results

    def evaluate_batch(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[tuple[Floats, Ints]], list[str]]:
        """Return the target logits and top-1 predictions, from one forward pass where possible.

        A text needs a second pass if `prepare_text` changes it or its logits were truncated.
        """
        results = self.compute_target_logits(texts, targets)
        end_count = 0 if self.metadata.task_config.target_separator else 1
        outputs = []
        for text, (logits, _) in zip(texts, results, strict=True):
            is_reusable = self.prepare_text(text) == text and len(logits) == len(text) + end_count
            outputs.append(self._format_output(text, logits.argmax(1)) if is_reusable else None)
        pending = [text for text, output in zip(texts, outputs, strict=True) if output is None]
        recomputed = (best.text for best, *_ in self.predict_top_k(pending, 1))
        return results, [next(recomputed) if output is None else output for output in outputs]

    def prepare_text(self, text: str) -> str:
        if self.metadata.task_config.target_separator:
            return text
        return text.strip().translate(self._stripper)

    def _compute_logits(
        self, texts: Sequence[str], transform: Callable[[Floats], Floats]
    ) -> list[Floats]:
        """Return each text's masked logits (length + 1, C), after `transform` of the last axis.

        `transform` runs on each batch, and must not return a view of its argument.
        """

        def run_batch(network: TaggerNetwork, batch: PackedBatch, _: Ints) -> list[Floats]:
            logits = network.head.compute_logits(network.forward(batch))
            logits = self.mask_logits(self.add_word_logits(logits, batch), batch)
            values = transform(logits).reshape(*batch.inputs.shape, -1)
            return [values[:length, row] for row, length in enumerate(batch.lengths[0].tolist())]

        starts_by_text = [range(0, len(text) + 1, CHUNK_LENGTH) for text in texts]
        chunks = [
            text[max(0, start - CONTEXT_LENGTH) : start + CHUNK_LENGTH + CONTEXT_LENGTH]
            for text, starts in zip(texts, starts_by_text, strict=True)
            for start in starts
        ]
        results = iter(self.map_batches(chunks, run_batch))
        return [
            np.concatenate(
                [next(results)[min(start, CONTEXT_LENGTH) :][:CHUNK_LENGTH] for start in starts]
            )
            for starts in starts_by_text
        ]

    def _format_output(self, text: str, tag_ids: Ints) -> str:
        """Return the tags joined by the target separator or, without one, the edited `text`."""
        tags = [self.label_names[tag_id] for tag_id in tag_ids.tolist()]
        separator = self.metadata.task_config.target_separator
        return separator.join(tags) if separator else self._apply_edits(text, tags)

    def _apply_edits(self, text: str, text_edits: list[str]) -> str:
        """Apply `text_edits` to `text`, preserving its leading and trailing white space."""
        trimmed = text.strip()
        if trimmed.translate(self._stripper) != trimmed:
            text_edits = list(self._merge_existing_marks(trimmed, iter(text_edits)))
        if self.metadata.normalization.folds_case:
            text_edits = edits.capitalize_replacements(trimmed, text_edits)
        never_doubled = self.metadata.labels.never_doubled
        text_edits = edits.drop_doubled_insertions(trimmed, text_edits, never_doubled)
        return text.replace(trimmed, edits.apply_edits(trimmed, text_edits), 1)

    def _merge_existing_marks(self, text: str, stripped_edits: Iterator[str]) -> Iterator[str]:
        """Yield edits for `text` that preserve its capitals, accents and punctuation marks.

        `stripped_edits` are the edits for the network's input, which had those features removed.
        """
        stripped_characters = [character.translate(self._stripper) for character in text]
        follows_mark = False
        for character, stripped in zip([*text, "\0"], [*stripped_characters, "\0"], strict=True):
            edit = next(stripped_edits) if stripped else edits.KEEP
            insertion, _, change = edit.partition(edits.KEEP)
            if follows_mark:
                insertion = ""
            if stripped != character:
                change = ""
            yield insertion + edits.KEEP + change
            follows_mark = not stripped


def _iterate_best_sequences(
    top_ids: Ints, log_probabilities: Floats, count: int
) -> Iterator[tuple[Ints, float]]:
    """Yield up to `count` tag sequences and their log probabilities, the most probable first.

    `top_ids` and `log_probabilities` are (positions, ranks). Positions are independent, so each
    result differs from the best sequence by a subset of the `count - 1` cheapest substitutions.
    """
    best_score = float(log_probabilities[:, 0].sum(dtype=float))
    costs = log_probabilities[:, :1] - log_probabilities[:, 1:]
    # A candidate is a total cost, and the rank of the tag at each substituted position.
    candidates: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    if count > 1:
        for flat_index in np.argsort(costs, None)[: count - 1].tolist():
            position, column = divmod(flat_index, costs.shape[1])
            extensions = [
                (cost + float(costs[position, column]), {**ranks, position: column + 1})
                for cost, ranks in candidates
                if position not in ranks
            ]
            candidates = heapq.nsmallest(count, candidates + extensions, key=lambda item: item[0])
    for cost, ranks in candidates:
        tag_ids = top_ids[:, 0].copy()
        for position, rank in ranks.items():
            tag_ids[position] = top_ids[position, rank]
        if cost < -FORBIDDEN_LOGIT / 2:
            yield tag_ids, best_score - cost
