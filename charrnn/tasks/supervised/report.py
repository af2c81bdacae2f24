"""Builds the report's data for a classifier, tagger or translator, and selects its texts."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from charrnn.backends.base import Backend
from charrnn.config.options import Overrides
from charrnn.config.schema import ReportConfig
from charrnn.data.example_reader import Example
from charrnn.data.normalization import decompose
from charrnn.data.restore import FeatureStripper
from charrnn.data.sources import Source
from charrnn.errors import SettingError, format_option
from charrnn.model.inputs import get_input_layout, make_example_reader
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.report.inputs import EmptyInputError, announce_truncation, format_count
from charrnn.report.json_values import Json
from charrnn.tasks.predictor import Predictor
from charrnn.tasks.supervised.mistakes import judge_examples
from charrnn.tasks.supervised.mistakes_report import summarize_mistakes

# Characters per text. The costs of occlusion and of attention are quadratic in this.
MAX_DISPLAYED_LENGTH = 255


class ReportText(NamedTuple):
    """A text that the report explains."""

    model_input: str  # after preprocessing and truncation
    original_length: int  # before truncation

    def to_json(self, metadata: ModelMetadata) -> Json:
        """Return the displayed characters, the indices of the unknown ones, and both lengths."""
        displayed = self.model_input[:MAX_DISPLAYED_LENGTH]
        symbols = set(metadata.vocabulary.symbols)
        normalized = metadata.normalization.apply(displayed)
        return {
            "characters": list(displayed),
            "unknown": [index for index, symbol in enumerate(normalized) if symbol not in symbols],
            "inputLength": len(self.model_input),
            "originalLength": self.original_length,
        }

    def make_occluded_variants(self, metadata: ModelMetadata) -> list[str]:
        """Return one variant per displayed character, with an unknown character substituted for it.

        Training also masks characters as unknown, so the variants are in distribution.
        """
        text = self.model_input
        symbols = set(metadata.vocabulary.symbols)
        candidates = map(chr, range(0x10FFFF, 0, -1))
        unknown = next(character for character in candidates if character not in symbols)
        indices = range(min(len(text), MAX_DISPLAYED_LENGTH))
        return [text[:index] + unknown + text[index + 1 :] for index in indices]


class ReportSection(NamedTuple):
    """The part of the report that explains a task's predictions."""

    name: str  # of its files in `report/assets/sections`
    explain_examples: Callable[[Model, Sequence[ReportText], Backend], list[Json]]
    max_text_length: int = MAX_DISPLAYED_LENGTH  # characters of each text that the model is given


def build_report(
    predictor: Predictor,
    section: ReportSection,
    sources: Sequence[Source],
    overrides: Overrides,
    backend: Backend,
) -> Json:
    """Return the report's data: the mistakes on `sources`, and `section` for selected texts."""
    metadata = predictor.metadata
    report_config = ReportConfig.from_overrides(overrides)
    task_name = metadata.task_config.task
    if report_config.units:
        raise SettingError(
            f"{format_option('units')} is for language models, "
            f"and this one was trained to {task_name}"
        )
    if not sources:
        logging.getLogger(__name__).warning(
            f"with no texts to {task_name}, the page shows only the training; name a file of them"
        )
        return {"sections": ["training"]}
    selection = TextSelection(metadata, report_config.length, section.max_text_length)
    verdicts = judge_examples(predictor, _read_inputs(metadata, sources, overrides, selection))
    mistakes, mistaken_texts = summarize_mistakes(verdicts, metadata.spec.has_label_targets)
    if not selection.texts:
        raise EmptyInputError
    texts = list(map(selection.prepare_text, mistaken_texts))
    texts += [text for text in selection.texts if text not in texts[: len(mistaken_texts)]]
    has_targets = bool(mistakes["exampleCount"])
    section_names = ["examples", section.name, "training"]
    if long_text_count := sum(text.original_length > MAX_DISPLAYED_LENGTH for text in texts):
        logging.getLogger(__name__).warning(
            f"the report shows only the first {MAX_DISPLAYED_LENGTH} characters of "
            f"{format_count(long_text_count, 'longer text')}, whatever {format_option('length')} is"
        )
    character_count = sum(len(text.model_input) for text in selection.texts)
    shown_amount = (
        f"{format_count(len(selection.texts), 'text')} "
        f"({format_count(character_count, 'character')})"
    )
    return {
        "sections": ["mistakes", *section_names] if has_targets else section_names,
        **announce_truncation(
            selection.is_truncated,
            shown_amount,
            report_config.length,
            ", besides the mistakes on all of it" if has_targets else "",
        ),
        "examples": section.explain_examples(predictor.model, texts, backend),
        "mistakes": mistakes if has_targets else None,
    }


class TextSelection:
    """The first texts of the input that fit in `max_total_length` characters."""

    def __init__(
        self, metadata: ModelMetadata, max_total_length: int, max_text_length: int
    ) -> None:
        self._max_text_length = max_text_length
        self.texts: list[ReportText] = []
        self.is_truncated = False
        self._metadata = metadata
        self._remaining_length = max_total_length
        task_config = metadata.task_config
        self._preprocess: Callable[[str], str]  # the same preprocessing as in training
        if task_config.restore:
            self._preprocess = FeatureStripper(task_config.restored_features).strip_features
        elif task_config.spec.has_aligned_targets and task_config.target_separator:
            self._preprocess = str  # every character has a tag, including outer whitespace
        else:
            self._preprocess = str.strip

    def prepare_text(self, text: str) -> ReportText:
        """Preprocess `text` and truncate it to the maximum length."""
        text = self._preprocess(text)
        if self._metadata.normalization.decomposes:  # the network reads decomposed characters
            text = decompose(text)
        return ReportText(self._preprocess(text[: self._max_text_length]), len(text))

    def add_text(self, text: str) -> None:
        """Select `text` if it is not blank and fits. The first text always fits."""
        if not self.is_truncated and (prepared := self.prepare_text(text)).model_input.strip():
            self.is_truncated = (
                bool(self.texts)
                and min(prepared.original_length, MAX_DISPLAYED_LENGTH) > self._remaining_length
            )
            if not self.is_truncated:
                self.texts.append(prepared)
                self._remaining_length -= len(prepared.model_input)


def _read_inputs(
    metadata: ModelMetadata,
    sources: Sequence[Source],
    overrides: Overrides,
    selection: TextSelection,
) -> Iterator[tuple[Source, Example]]:
    """Offer each text to `selection`, and yield every row that has a target."""
    layout = get_input_layout(metadata, overrides)
    reader = make_example_reader(metadata, {**overrides, "label_column": None})
    for source in sources:
        # Without named columns, any file may hold targets after a tab, as in training.
        may_have_targets = layout.reads_as_table(source) or layout.columns == ("1",)
        if metadata.task_config.restore or not may_have_targets:
            blocks = layout.read_texts(layout.open_table(source))
            for text in (text for block in blocks for text in block.texts):
                selection.add_text(text)
                if selection.is_truncated:
                    break
            continue
        table = reader.open_table(source, is_target_optional=not overrides.get("target_column"))
        has_targets = len(table.paths) > len(layout.columns)
        for block in table:
            examples = reader.convert_block(table, block)
            for text in examples.texts:
                selection.add_text(text)
            if has_targets:
                yield from zip(
                    repeat(source),
                    map(Example, *reader.skip_incomplete_rows(table, block, examples)),
                )
            elif selection.is_truncated:
                break
    reader.warn_of_skipped_rows()
