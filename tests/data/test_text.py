"""The text reader, record parsing, the in-memory corpus and validation splits."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from charrnn.config.schema import InputConfig, TextFormat, TrainingConfig
from charrnn.data import splits
from charrnn.data.corpus import Corpus
from charrnn.data.dataset import Dataset, load_dataset
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser, is_list_like
from charrnn.data.spans import Spans
from tests.support.files import SHAKESPEARE_TEXT, write_file

# Accents in either order, Hangul jamo and an Oriya vowel that compose, line endings and an emoji.
EDGE_CASE_CHARACTERS = "ae \r\n\u0301\u0323\u0307\u1100\u1161\u11a8\u0b47\u0b3e\ufeffé春😀"
CHUNK_BOUNDARIES = st.lists(st.integers(0, 120), max_size=30)


def split_chunks(content, boundaries):
    return [content[start:stop] for start, stop in pairwise([0, *sorted(boundaries), None])]


def get_span_texts(dataset: Dataset, spans: Spans):
    return list(map(dataset.corpus.get_text, spans.starts, spans.stops))


def get_records(dataset, spans):
    return "".join(get_span_texts(dataset, spans)).split("\0")[:-1]


def load_files(paths, text_format=None, **training_options) -> Dataset:
    sources = [str(path) for path in paths]
    training_config = TrainingConfig(**training_options)
    return load_dataset(sources, [], text_format or TextFormat(), InputConfig(), training_config)


@given(
    st.text(EDGE_CASE_CHARACTERS, max_size=30),
    CHUNK_BOUNDARIES,
    st.sampled_from(["utf-8", "utf-16-le", "gb18030"]),
)
def test_normalized_text_is_independent_of_chunk_boundaries(text, boundaries, encoding):
    reader = TextReader(TextFormat(), InputConfig(encoding))
    chunks = reader.decode(split_chunks(text.encode(encoding), boundaries), "test")
    expected = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text.removeprefix("\ufeff")))
    assert "".join(reader.normalize_chunks(chunks)) == expected


@pytest.mark.parametrize(
    ("text_format", "separator_pattern"),
    [
        (TextFormat("line"), "\n"),
        (TextFormat("paragraph"), r"\n\s*\n"),
        (TextFormat("file"), "never"),
        (TextFormat(separator="%%"), "%%"),
        (TextFormat(separator="\n% \n"), "\n% \n"),
    ],
)
@given(
    text=st.lists(st.sampled_from(["a", "b", " ", "\t", "\n", "%", "\n% \n"])).map("".join),
    boundaries=CHUNK_BOUNDARIES,
)
def test_records_are_independent_of_chunk_boundaries(
    text_format, separator_pattern, text, boundaries
):
    records = [re.sub(r"\A\s*\n", "", part.rstrip()) for part in re.split(separator_pattern, text)]
    expected = "".join(record + "\0" for record in records if record)
    assert (
        "".join(RecordParser(text_format).parse_chunks(split_chunks(text, boundaries))) == expected
    )


def test_byte_record_keeps_bytes_that_are_unicode_whitespace():
    parser = RecordParser(TextFormat("line", bytes=True))
    assert "".join(parser.parse_chunks(["voil\xc3\xa0 \r\n\0\n"])) == "voil\xc3\xa0\u0100\0\u0100"


@pytest.mark.parametrize(("alphabet_size", "code_width"), [(256, 1), (257, 2), (65_537, 4)])
def test_corpus_uses_narrowest_code_type(alphabet_size, code_width):
    rare_characters = "".join(chr(0x20000 + index) for index in range(alphabet_size - 2))
    chunks = ["ab" * 600_000, rare_characters, "ba"]
    corpus = Corpus()
    corpus.add_files([chunks])
    assert corpus.codes.itemsize == code_width
    assert corpus.get_text(0, len(corpus)) == "".join(chunks)
    assert corpus.counts[:3].tolist() == [600_001, 600_001, 1]


def test_val_from_end_selects_the_end_of_each_file(tmp_path):
    texts = [SHAKESPEARE_TEXT[:9000], SHAKESPEARE_TEXT[9000:10000]]
    paths = [write_file(tmp_path / str(index), text) for index, text in enumerate(texts)]
    dataset = load_files(paths, val_from="end")
    assert get_span_texts(dataset, dataset.validation_spans) == [texts[0][-450:], texts[1][-50:]]
    assert get_span_texts(dataset, dataset.training_spans) == [texts[0][:-450], texts[1][:-50]]


def test_validation_spans_are_stratified_and_end_at_line_boundaries(tmp_path):
    dataset = load_files([write_file(tmp_path / "plays", SHAKESPEARE_TEXT[:200_000])])
    spans = dataset.validation_spans
    assert spans.total_length == pytest.approx(10_000, abs=60)
    decile_counts = np.bincount(spans.get_indices(0, spans.total_length)[0] // 20_000)
    assert len(decile_counts) == 10
    assert decile_counts.min() > 600
    assert decile_counts.max() < 1400
    assert np.mean([text.endswith("\n") for text in get_span_texts(dataset, spans)]) > 0.95
    assert all(text.endswith("\n") for text in get_span_texts(dataset, dataset.training_spans)[:-1])


@given(
    st.lists(st.integers(1, 4000), min_size=1, max_size=5),
    st.sampled_from(["ab", "a b ", "abc\n", "a" * 900 + "\n"]),
    st.floats(0.01, 0.9),
)
def test_training_and_validation_spans_partition_the_files(file_sizes, pattern, fraction):
    corpus = Corpus()
    files = corpus.add_files([[(pattern * size)[:size]] for size in file_sizes])
    validation_spans = splits.sample_stratified_spans(corpus, files, fraction, 0)
    partition = validation_spans, files.subtract_spans(validation_spans)
    indices = np.concatenate([spans.get_indices(0, spans.total_length)[0] for spans in partition])
    assert sorted(indices) == list(range(sum(file_sizes)))
    assert set(files.starts) <= {start for spans in partition for start in spans.starts}
    assert validation_spans.total_length == pytest.approx(
        fraction * sum(file_sizes), rel=0.5, abs=2
    )


def test_val_from_end_selects_last_records_including_duplicates(tmp_path):
    first_log = [f"a {index % 7}" for index in range(300)]
    second_log = [f"b {index % 7}" for index in range(100)]
    paths = [
        write_file(tmp_path / lines[0][0], "\n".join(lines)) for lines in (first_log, second_log)
    ]
    dataset = load_files(paths, TextFormat("line"), val_from="end", val_frac=0.1)
    assert get_records(dataset, dataset.validation_spans) == first_log[-30:] + second_log[-10:]
    assert get_records(dataset, dataset.training_spans) == first_log[:-30] + second_log[:-10]


def test_validation_size_is_capped_unless_val_frac_is_set(tmp_path):
    path = write_file(tmp_path / "big", "abcde" * 1_000_000)
    assert load_files([path]).validation_spans.total_length == 100_000
    assert load_files([path], val_from="end").validation_spans.total_length == 200_000
    assert load_files([path], val_frac=0.1).validation_spans.total_length == 500_000


@pytest.mark.parametrize("max_tracked", [1 << 18, 512])
def test_validation_set_has_only_unique_records(tmp_path, monkeypatch, max_tracked):
    monkeypatch.setattr(splits, "_MAX_TRACKED_RECORDS", max_tracked)
    monkeypatch.setattr(splits, "_MAX_RECORD_GROUPS", max_tracked)
    lines = [f"item {number}" for number in np.random.default_rng(0).integers(40_000, size=60_000)]
    path = write_file(tmp_path / "list", "\n".join(lines))
    line_counts = Counter(lines)
    validation_sets = []
    for seed in (0, 1):
        dataset = load_files([path], TextFormat("line"), seed=seed)
        validation_records = get_records(dataset, dataset.validation_spans)
        assert {line_counts[record] for record in validation_records} == {1}
        assert (
            Counter(validation_records + get_records(dataset, dataset.training_spans))
            == line_counts
        )
        assert all(text.endswith("\0") for text in get_span_texts(dataset, dataset.training_spans))
        validation_sets.append(set(validation_records))
    first_set, second_set = validation_sets
    unique_count = sum(count == 1 for count in line_counts.values())
    expected_count = 0.05 * unique_count if max_tracked > 512 else 215
    assert len(first_set) == pytest.approx(expected_count, rel=0.15)
    assert len(first_set & second_set) < 0.2 * len(first_set)


def test_list_detection_accepts_words_and_rejects_verse(words_path):
    assert is_list_like(words_path.read_text())
    assert not is_list_like(SHAKESPEARE_TEXT[:65536])


def test_list_detection_accepts_long_lines_unless_prose_or_wrapped():
    repeat_counts = range(10, 40)
    assert is_list_like(
        "".join(f"CC(=O)Oc1ccccc1{'CN' * count}C(=O)O\n" for count in repeat_counts)
    )
    assert not is_list_like(("ACGT" * 15 + "\n") * 30)
    assert not is_list_like("".join("春風又綠江南岸，" * count + "\n" for count in repeat_counts))
