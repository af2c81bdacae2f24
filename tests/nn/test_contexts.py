"""N-gram logits beside the network, against a dictionary of counts and the float64 oracle."""

import math
import pickle
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from charrnn.config.schema import Architecture, TrainingConfig
from charrnn.data import contexts
from charrnn.data.contexts import ContextTable, count_contexts
from charrnn.model.model import Model
from charrnn.nn.contexts import WEIGHT_SCALE, ContextLanguageNetwork
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.generate.context_counts import CountedWindow
from charrnn.training.data_parallel import DataParallel
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.model_files import read_model_file, write_model_file
from tests.support.training import train_until_yield

ORDER = 4
TEXT = SHAKESPEARE_TEXT[2000:22000]
OPTIONS = {"ngram_order": ORDER, "hidden": 16, "layers": 1, "embedding": 8, "val_frac": 0.0}


def iter_contexts(inputs, resets):
    """Yield the contexts of each position, the shortest first."""
    history = ()
    for symbol, is_reset in zip(inputs, resets, strict=True):
        history = (*(() if is_reset else history), symbol)[-ORDER:]
        yield [history[-order:] for order in range(2, len(history) + 1)]


def count_successors(inputs, targets, resets):
    counts = defaultdict(Counter)
    for position_contexts, target in zip(iter_contexts(inputs, resets), targets, strict=True):
        for context in position_contexts:
            counts[context][target] += 1
    return counts


def compute_table_logits(counts, weights, position_contexts, symbol_count, excluded_id=-1):
    def quantize(count):
        return round(3 * math.log2(count))

    logits = np.zeros(symbol_count, weights.dtype)
    for context in position_contexts:
        successors = counts[context] - Counter([excluded_id])
        if successors.total() >= 4:
            by_total, by_distinct = weights.reshape(ORDER - 1, 2, -1, 46)[len(context) - 2]
            total_level = quantize(successors.total())
            for symbol, count in successors.items():
                logits[symbol] += by_total[total_level // 2, total_level - quantize(count)]
                logits[symbol] += by_distinct[quantize(len(successors)) // 2, quantize(count)]
    return WEIGHT_SCALE * logits


def add_logits(log_probabilities, logits):
    logits = log_probabilities + logits
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def compute_expected_nats(model, text):
    """Return the oracle's loss for each character of `text`, for a model of `TEXT`."""
    vocabulary = model.metadata.vocabulary
    training_ids, ids = (list(map(vocabulary.symbols.index, part)) for part in (TEXT, text))
    counts = count_successors(
        [vocabulary.start_id, *training_ids[:-1]], training_ids, [False] * len(TEXT)
    )
    weights = model.parameters.tensors["contexts.weight"].astype(float)
    table_logits = [
        compute_table_logits(counts, weights, position_contexts, len(vocabulary))
        for position_contexts in iter_contexts([vocabulary.start_id, *ids[:-1]], [False] * len(ids))
    ]
    network_logits = oracle.compute_sequence_log_probabilities(model, ids)[:-1]
    return -add_logits(network_logits, table_logits)[np.arange(len(ids)), ids]


@pytest.fixture(scope="module")
def model():
    return charrnn.train(text=TEXT, steps=100, **OPTIONS)


def test_gradient_leaves_each_position_out_of_the_counts(backend):
    generator = np.random.default_rng(0)
    symbol_count = 4
    step_count, batch_size = shape = 12, 20
    inputs, targets = generator.integers(symbol_count, size=(2, *shape))
    resets = generator.random(shape) < 0.1
    resets[0] = True
    stream = [array.T.ravel() for array in (inputs, targets, resets)]
    counts = count_successors(*stream)
    statistics = count_contexts(*stream, ORDER).to_tensors()
    counted_ids = np.where(generator.random(shape) < 0.8, targets, -1)
    architecture = Architecture("lstm", 1, 8, 4, ORDER)
    make_network = partial(ContextLanguageNetwork, architecture, symbol_count)
    weights = FlatParameters.create_random(make_network().build_layout(), 1)
    weights.flat += generator.uniform(-0.5, 0.5, weights.flat.shape)
    state = make_network().make_zero_state(batch_size)

    def compute_loss(flat_weights):
        tensors = weights.with_buffer(flat_weights).tensors
        network_logits, _ = oracle.compute_log_probabilities(
            architecture, tensors, inputs, resets, state
        )
        table_logits = [
            compute_table_logits(counts, tensors["contexts.weight"], *arguments)
            for arguments in zip(
                iter_contexts(stream[0], stream[2]),
                [symbol_count] * inputs.size,
                counted_ids.T.ravel(),
                strict=True,
            )
        ]
        table_logits = np.reshape(table_logits, (batch_size, step_count, -1)).swapaxes(0, 1)
        log_probabilities = add_logits(network_logits, table_logits)
        return -np.take_along_axis(log_probabilities, targets[..., None], -1).mean()

    config = TrainingConfig(batch_size, step_count)
    parallel = DataParallel(
        lambda: make_network().attach_statistics(statistics), weights, config, backend
    )
    batch = CountedWindow(inputs, targets, resets, inputs, counted_ids)
    for step in range(4):  # the last one is replayed
        result = parallel.forward_backward(batch, state, step)
    assert result.loss == pytest.approx(compute_loss(weights.flat.astype(float)), rel=1e-5)
    for name in ("contexts.weight", "head.weight", "rnn.weight_hh_l0"):
        direction = np.zeros(len(weights.flat))
        direction[weights.slices[name]] = generator.standard_normal(weights.tensors[name].size)
        expected = compute_loss(weights.flat + 1e-20j * direction).imag * 1e20
        assert result.gradient.flat @ direction == pytest.approx(expected, rel=1e-3)


def test_every_interface_gives_the_oracle_distribution(model, monkeypatch):
    text = TEXT[100:6000]  # long enough for several stripes
    expected = compute_expected_nats(model._model, text)
    assert model.score(text).nats_per_char == pytest.approx(expected.mean(), rel=1e-5)
    state = model.state(text[:150]).advance(text[150:153])
    assert -math.log(state.predict()[text[153]]) == pytest.approx(expected[153], rel=1e-4)
    (bits,) = model.score_each([text[153:170]], context=state)
    assert bits * math.log(2) == pytest.approx(expected[153:170].mean(), rel=1e-4)

    monkeypatch.setattr("charrnn.scoring.prefixes.LEVEL_OVERHEAD_FLOPS", 1)
    lines = [f"and the {word}" for word in ("king", "queen", "rest", "kind")] * 20
    expected_bits = [compute_expected_nats(model._model, line).mean() for line in lines[:4]]
    assert_allclose(np.multiply(model.score_each(lines)[:4], math.log(2)), expected_bits, rtol=1e-4)

    greedy = model.sample("the ", length=30, temperature=0)
    for end in range(4, len(greedy)):
        assert greedy[end] == next(iter(model.predict(greedy[:end])))
    completion, probability = model.complete("the ki", 1)[0]
    assert probability < math.exp(-compute_expected_nats(model._model, completion)[6:].sum())
    assert pickle.loads(pickle.dumps(model)).score(text[:99]) == model.score(text[:99])


def test_table_lowers_the_loss_on_unseen_text(model):
    plain_model = charrnn.train(text=TEXT, steps=100, **OPTIONS | {"ngram_order": 0})
    unseen_text = SHAKESPEARE_TEXT[22000:26000]
    plain_loss = plain_model.score(unseen_text).nats_per_char
    assert model.score(unseen_text).nats_per_char < plain_loss - 0.1


def test_fine_tuning_and_adapting_keep_the_table(model):
    new_text = "Ωmega " + SHAKESPEARE_TEXT[22000:24000]
    for new_model in (
        charrnn.train(text=new_text, init_from=model, steps=20),
        model.adapted(new_text),
    ):
        assert new_model.score(new_text).nats_per_char < model.score(new_text).nats_per_char
        assert_allclose(*(m._model.statistics["contexts.entries"] for m in (model, new_model)))


def test_labelled_records_train_resume_and_sample(run_command):
    words = sorted(set(filter(str.isalpha, TEXT.lower().split())))
    rows = [f"{word}\tlower\n{word.upper()}\tupper\n" for word in words]
    path = str(write_file("rows.tsv", "".join(rows)))
    options = OPTIONS | {"label_column": "2", "steps": 150, "ngram_dropout": 0.2}
    train_until_yield([path], options | {"output": "whole"}, None)
    train_until_yield([path], options | {"output": "resumed"}, 40)
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("whole").read_bytes()
    samples = charrnn.load("whole").samples(20, label="upper", match=".{3}[^S]", seed=1)
    assert sum(map(str.isupper, samples)) >= 18


def test_table_counts_only_training_text_and_omits_rare_contexts(monkeypatch):
    def count_entries(text, **options):
        model = charrnn.train(text=text, steps=1, **OPTIONS | options)
        return int(ContextTable.from_tensors(model._model.statistics).counts.sum())

    # The record "abc" has 3 contexts of two symbols, 2 of three and 1 of four, with its start.
    assert count_entries("abc\n" * 7 + "hunter2\n", records="line") == 7 * 6
    assert count_entries("ab" * 8192, val_frac=0.5) < 3 * 8192 * 1.05
    monkeypatch.setattr("charrnn.tasks.generate.context_counts.MAX_COUNTED_CHARACTERS", 4096)
    assert count_entries("ab" * 8192) == pytest.approx(3 * 4096, abs=20)
    monkeypatch.setattr(contexts, "MAX_ENTRIES", 500)
    ids = np.frombuffer(TEXT.encode(), np.uint8).astype(np.int64)
    assert 300 < len(count_contexts(ids[:-1], ids[1:], ids[1:] < 0, ORDER).symbols) <= 500


def test_text_without_a_repeated_context_has_an_empty_table(backend):
    text = "".join(map(chr, range(0x4E00, 0x4E40)))
    model = charrnn.train(text=text, steps=3, device=backend.name, **OPTIONS)
    assert not len(ContextTable.from_tensors(model._model.statistics).keys)
    assert len(model.sample(length=5, device=backend.name)) == 5


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("rows", (0, contexts.KEY), 2**32 - 1),
        ("rows", (1, contexts.OFFSET), 2**31),
        ("rows", (-1, contexts.OFFSET), 2**31),
        ("rows", (0, contexts.TOTAL), 1),
        ("entries", 0, 2**32 - 1),
        ("bucket.offsets", 1, 2**31),
        ("entries", 0, 0),
    ],
)
def test_load_validates_table(model, tmp_path, name, index, value):
    model.save(path := tmp_path / "model")
    fields, tensors = read_model_file(path)
    tensors[f"contexts.{name}"][index] = value
    write_model_file(path, fields, tensors)
    with pytest.raises(charrnn.ModelFileError, match="context"):
        Model.load(path)


@pytest.mark.parametrize(
    "options",
    [{"ngram_order": 1}, {"hidden": 3}, {"cell": "jordan"}, {"gradient": "rtrl"}, {"task": "tag"}],
)
def test_unsupported_combination_is_refused(options):
    with pytest.raises(charrnn.SettingError, match="ngram_order"):
        charrnn.train(text=TEXT, **OPTIONS | options)
