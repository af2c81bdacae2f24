"""The word tagger's arithmetic: gradients, inference, decoding and ONNX, against references."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import charrnn
from charrnn.api.operations import open_predictor
from charrnn.backends.cpu import backend as cpu_module
from charrnn.backends.cpu.runtime import pool
from charrnn.cells import CELLS
from charrnn.data.tables.frames import convert_pairs
from charrnn.model.model import build_network
from charrnn.nn.softmax import log_softmax
from charrnn.tasks.words import bio, decoding
from charrnn.tasks.words import predictor as predictor_module
from charrnn.tasks.words.features import FEATURE_COUNT, WordVocabulary
from charrnn.training.data_parallel import DataParallel
from charrnn.training.job import open_job
from tests.support import oracle
from tests.support.files import read_python_snippets
from tests.support.gradients import assert_step_matches_oracle
from tests.support.words import SMALL_OPTIONS, make_sentences, train_inaccurate_tagger

SENTENCES = [
    *(words for words, _ in make_sentences(5, seed=1)),
    ["Ünknown", "AT", "Ж", "the" + "x" * 30 + "ing"],
    ["one"],
]
LABEL_SMOOTHING = 0.1


def run_first_step(backend, **overrides):
    """Return a run with perturbed weights, its first batch, and a function that runs a step."""
    options = {"task": "tag", "layers": 2, "hidden": 7, "embedding": 5, "batch_size": 3}
    options |= {"seq_length": 64, "steps": 1, "weight_drop": 0, "val_frac": 0.1} | overrides
    with open_job([convert_pairs(make_sentences(40))], options | {"device": backend.name}) as job:
        run = job.run
        batch = job.batches.get_batch(0)
    run.weights.flat += np.random.default_rng(0).uniform(-0.2, 0.2, len(run.weights.flat))

    def run_step(flat_weights):
        make_network = partial(build_network, run.metadata)
        weights = run.weights.with_buffer(flat_weights)
        parallel = DataParallel(make_network, weights, run.metadata.training_config, backend)
        parallel.gradients[0].flat[:] = np.nan  # the step must overwrite every element
        return parallel.forward_backward(batch, run.recurrent_state, 0)

    return run, batch, run_step


def unpack_sentences(batch):
    """Yield the symbol ids of each word, the feature ids and the targets of each sentence."""
    batch_size = batch.inputs.shape[1]
    feature_ids = batch.feature_ids.reshape(FEATURE_COUNT, -1, batch_size)
    starts, ends = np.argwhere(batch.sentence_start_mask.T), np.argwhere(batch.sentence_end_mask.T)
    for (row, start), (_, end) in zip(starts, ends, strict=True):
        steps = slice(start, end + 1)
        bounds = zip(batch.first_offsets[steps, row], batch.last_offsets[steps, row], strict=True)
        words = [batch.inputs.ravel()[first : last + 1 : batch_size] for first, last in bounds]
        yield words, feature_ids[:, steps, row].T, batch.targets[steps, row]


@pytest.mark.parametrize(
    ("cell", "direction"), [("lstm", "both"), ("gru", "both"), ("vanilla", "forward")]
)
def test_loss_and_gradients_match_oracle(backend, cell, direction):
    run, batch, run_step = run_first_step(
        backend, cell=cell, direction=direction, dropout=0, label_smoothing=LABEL_SMOOTHING
    )
    step = run_step(run.weights.flat)
    sentences = list(unpack_sentences(batch))
    assert len(sentences) > batch.inputs.shape[1]
    assert_step_matches_oracle(
        run, step, sentences, oracle.compute_word_log_probabilities, LABEL_SMOOTHING
    )


def test_gradients_with_dropout_match_finite_differences(backend):
    run, _, run_step = run_first_step(backend, dropout=0.3, label_smoothing=0)
    gradient = run_step(run.weights.flat).gradient.flat
    offset = 3e-4 * np.sign(gradient) * np.random.default_rng(2).random(len(gradient), np.float32)
    difference = run_step(run.weights.flat + offset).loss - run_step(run.weights.flat - offset).loss
    assert gradient @ offset == pytest.approx(difference / 2, rel=2e-3)


def test_replay_is_exact_and_thread_count_changes_only_rounding(monkeypatch):
    monkeypatch.setattr(pool, "MIN_FLOPS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_module, "MICRO_BATCH_BYTES", 1)
    monkeypatch.setattr(cpu_module, "MIN_MICRO_BATCH_ROWS", 2)
    options = {"batch_size": 9, "dropout": 0.2, "precision": "float32", "val_frac": 0.1}
    options |= {"steps": 6, "optimizer": "sgd", "learning_rate": 0.1} | SMALL_OPTIONS

    def train_weights(thread_count):
        model = charrnn.train(pairs=make_sentences(60), **options | {"threads": thread_count})
        return model._model.parameters.flat

    replayed_weights = train_weights(2)
    assert_allclose(replayed_weights, train_weights(1), atol=1e-5)
    monkeypatch.setattr(cpu_module, "ReplayedFunction", lambda function: function)
    assert_array_equal(replayed_weights, train_weights(2))


def test_inference_matches_oracle_and_encodes_each_distinct_word_once(backend, monkeypatch):
    model = train_inaccurate_tagger()._model
    predictor = predictor_module.WordPredictor(model, backend)
    encode = WordVocabulary(model.metadata).encode
    encoded_words = []
    monkeypatch.setattr(
        WordVocabulary, "encode", lambda _, words: encoded_words.extend(words) or encode(words)
    )
    logits_by_sentence = predictor.compute_logits(SENTENCES)
    weights = {name: tensor.astype(float) for name, tensor in model.parameters.tensors.items()}
    for words, logits in zip(SENTENCES, logits_by_sentence, strict=True):
        symbol_ids, lengths, feature_ids = encode(words)
        spellings = [ids[:length] for ids, length in zip(symbol_ids, lengths, strict=True)]
        expected = oracle.compute_word_log_probabilities(
            model.metadata.architecture, weights, spellings, feature_ids
        )
        assert_allclose(logits - logits[:, :1], expected - expected[:, :1], atol=1e-3)
        assert_allclose(predictor.compute_logits([words])[0], logits, atol=1e-4)
    assert sorted(encoded_words) == sorted({word for words in SENTENCES for word in words})


def test_predictions_are_independent_of_other_sentences_and_of_cache_eviction(monkeypatch):
    model = train_inaccurate_tagger()
    texts = list(map(" ".join, SENTENCES))
    monkeypatch.setattr(predictor_module, "MAX_CACHED_WORDS", 8)
    with open_predictor(model._model, {}) as predictor:
        assert [predictor.predict_top_k([text], 2)[0] for text in texts] == model.top(texts, 2)
        assert len(predictor._cache_indices) < 16


@pytest.mark.parametrize("top_k", [1, 7, 700])
@pytest.mark.parametrize("is_bio", [True, False])
@pytest.mark.parametrize("length", [1, 4])
def test_decoder_matches_exhaustive_search(top_k, is_bio, length):
    model = train_inaccurate_tagger()._model
    names = model.metadata.labels.names
    transition_scores = decoding.compute_transition_scores(model) if is_bio else None
    logits = 2 * np.random.default_rng(0).standard_normal((3, length, len(names)), np.float32)
    results = decoding.decode_tags(log_softmax(logits), transition_scores, top_k)
    for sentence_logits, sentence_results in zip(logits, results, strict=True):
        scores = {}
        for path in product(range(len(names)), repeat=length):
            tags = [names[tag_id] for tag_id in path]
            if not is_bio or bio.convert_to_bio(tags) == tags:
                scores[path] = sentence_logits[range(length), path].sum(dtype=float)
                scores[path] += transition_scores[(-1, *path[:-1]), path].sum() if is_bio else 0
        log_partition = np.logaddexp.reduce(list(scores.values()))
        expected_scores = sorted(scores.values(), reverse=True)[:top_k]
        paths, log_probabilities = zip(*sentence_results, strict=True)
        assert len(set(map(tuple, paths))) == len(paths)
        assert_allclose([scores[tuple(path)] for path in paths], expected_scores, atol=1e-4)
        assert_allclose(log_probabilities, expected_scores - log_partition, atol=1e-4)


def test_transitions_are_counted_within_sentences_and_added_to_a_base_model():
    base_counts = decoding.count_transitions([[0, 1, 1], [1, -1, 0]], 2)
    assert base_counts.tolist() == [[0, 1], [0, 1], [1, 1]]
    counts = decoding.count_transitions([[2, 0]], 3, base_counts)
    assert counts.tolist() == [[0, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("cell", CELLS)
def test_onnx_graph_and_documented_snippet_reproduce_predict(run_command, cell):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = train_inaccurate_tagger(cell=cell, layers=1 if cell == "lstm" else 2)
    model.save("m")
    run_command("export", "m")
    onnx.checker.check_model("model.onnx", full_check=True)
    namespace = {}
    exec(read_python_snippets("words.md")[-1], namespace)
    assert [" ".join(namespace["tag"](words)) for words in SENTENCES] == model.predict(SENTENCES)

    with open_predictor(model._model, {}) as predictor:
        (expected,) = predictor.compute_logits([SENTENCES[0]])
    points = [list(map(ord, word.ljust(24, "\0"))) for word in SENTENCES[0]]
    assert_allclose(namespace["session"].run(None, {"words": points})[0], expected, atol=1e-3)
