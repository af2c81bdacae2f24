"""The training batches of a language model."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from charrnn.config.schema import InputConfig, TextFormat, TrainingConfig
from charrnn.data.dataset import load_dataset
from charrnn.data.vocabulary import Vocabulary
from charrnn.data.window import PADDING
from charrnn.tasks.generate.batches import TextBatches
from tests.support.files import SHAKESPEARE_TEXT, write_file


def make_batches(
    directory, file_contents, text_format, batch_size, seq_length
) -> tuple[TextBatches, Vocabulary]:
    paths = [
        str(write_file(directory / str(index), content))
        for index, content in enumerate(file_contents)
    ]
    training_config = TrainingConfig(batch_size, seq_length, val_frac=0)
    dataset = load_dataset(paths, [], text_format, InputConfig(), training_config)
    vocabulary = dataset.build_vocabulary(1)
    return TextBatches(dataset, vocabulary, training_config), vocabulary


def read_columns(batches: TextBatches, column_count, seq_length):
    """Return the inputs, targets and resets of the first `column_count` time steps."""
    windows = [batches.get_batch(step) for step in range(-(-column_count // seq_length))]
    return (np.concatenate(field)[:column_count] for field in zip(*windows, strict=True))


@given(
    st.lists(st.integers(1, 30), max_size=7), st.integers(1, 9), st.integers(1, 40), st.booleans()
)
def test_each_character_is_a_target_once_per_epoch_with_its_context(
    tmp_path_factory, lengths, batch_size, seq_length, has_records
):
    # All bytes are distinct, so each target identifies its position. Bytes are never unknown.
    stops = np.cumsum([20, *lengths]) + 33
    files = [bytes(range(start, stop)) for start, stop in zip([33, *stops], stops, strict=False)]
    text_format = TextFormat("file" if has_records else "none", bytes=True)
    # A block of the default size would hold hundreds of epochs, of which this test reads three.
    with patch("charrnn.tasks.generate.batches._BLOCK_SIZE", 256):
        batches, vocabulary = make_batches(
            tmp_path_factory.getbasetemp() / "files", files, text_format, batch_size, seq_length
        )
    inputs, targets, resets = read_columns(batches, 3 * batches.epoch_length, seq_length)

    expected_counts = Counter(b"".join(files))
    if has_records:
        expected_counts[vocabulary.end_id] += len(files)
    for epoch_targets in targets.reshape(3, -1):
        assert Counter(epoch_targets[epoch_targets != PADDING].tolist()) == expected_counts

    is_text = targets != PADDING
    assert (resets[is_text] == np.isin(targets[is_text], [file[0] for file in files])).all()
    assert (inputs[resets] == vocabulary.start_id).all()
    # A state that carries over has read the preceding text.
    assert (inputs[1:] == targets[:-1])[~resets[1:]].all()
    is_interior = ~resets & (targets != vocabulary.end_id)
    assert (inputs[is_interior] + 1 == targets[is_interior]).all()
    assert resets[0].all() or not has_records


def test_records_need_little_padding_and_are_shuffled_each_epoch(tmp_path):
    text = SHAKESPEARE_TEXT[:300_000]
    batches, _ = make_batches(tmp_path, [text], TextFormat("paragraph"), 32, 64)
    _, targets, _ = read_columns(batches, 2 * batches.epoch_length, 64)
    assert (targets == PADDING).mean() < 0.002
    assert (targets[: batches.epoch_length] != targets[batches.epoch_length :]).mean() > 0.8


def test_unknown_symbol_mostly_replaces_rare_characters(tmp_path):
    text = "".join(f"{'ab' * 50}{chr(0x4E00 + index)}" for index in range(300))
    batches, vocabulary = make_batches(tmp_path, [text], TextFormat(), 1, 64)
    inputs, targets, _ = read_columns(batches, len(text), 64)
    replaced_indices = np.flatnonzero(targets == vocabulary.unknown_id)
    assert len(replaced_indices) == pytest.approx(150, rel=0.2)
    assert np.mean([text[index] not in "ab" for index in replaced_indices]) > 0.95
    assert (inputs[1:] == targets[:-1]).all()


def test_running_text_resets_state_at_random_line_starts(tmp_path):
    text = SHAKESPEARE_TEXT[:600_000]
    batches, vocabulary = make_batches(tmp_path, [text], TextFormat(bytes=True), 1, 64)
    _, targets, resets = read_columns(batches, 600_000, 64)
    assert resets.sum() == pytest.approx(300, rel=0.2)
    assert (targets[:-1][resets[1:]] == vocabulary.symbols.index("\n")).all()
