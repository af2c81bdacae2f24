"""Jordan's network, real-time recurrent learning and scheduled sampling."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import charrnn
from charrnn.backends import open_backend
from charrnn.config.schema import Architecture
from charrnn.data.tables.frames import convert_pairs
from charrnn.lessons.rtrl import RTRLNetwork
from charrnn.lessons.scheduled_sampling import sample_inputs
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.generate.network import build_language_network
from charrnn.training.job import open_job
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.networks import NetworkTestCase, make_test_case, parametrize_cells
from tests.support.tasks import make_pairs, write_table
from tests.support.training import train_until_yield

LESSON_OVERRIDES = {
    "jordan": {"cell": "jordan", "hidden": 20, "dropout": 0.1, "weight_drop": 0.1},
    "rtrl": {"gradient": "rtrl", "hidden": 5, "embedding": 3},
    "scheduled_sampling": {"scheduled_sampling": 0.5, "hidden": 20},
}


def compute_jordan_log_probabilities(weights, inputs, resets, h):
    """Return the log probabilities (T, B, V) for `inputs` (T, B), in the dtype of `weights`."""

    def apply_head(h):
        logits = h @ weights["head.weight"].T + weights["head.bias"]
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    log_probabilities = []
    for ids, is_reset in zip(inputs, resets, strict=True):
        context = np.exp(apply_head(h * ~is_reset[:, None]))
        h = np.tanh(
            weights["embedding.weight"][ids] @ weights["rnn.weight_ih_l0"].T
            + context @ weights["rnn.weight_hh_l0"].T
            + weights["rnn.bias_ih_l0"]
            + weights["rnn.bias_hh_l0"]
        )
        log_probabilities.append(apply_head(h))
    return np.array(log_probabilities)


def train_and_get_first_batch(sources, **options):
    """Train a small model, and return it with the batch of step 0 and the final state."""
    with open_job(sources, {"hidden": 16, "layers": 1, "steps": 150, **options}) as job:
        for _ in job.run_steps():
            pass
        return job.run.get_best_model(), job.batches.get_batch(0), job.run.recurrent_state


# The input projection is computed per symbol for 11 symbols, and per token for 70.
@pytest.mark.parametrize("symbol_count", [11, 70])
def test_jordan_loss_and_gradient_match_equations(backend, symbol_count):
    case = make_test_case("vanilla", layers=1, symbol_count=symbol_count)
    window = case.window
    architecture = Architecture("jordan", 1, 19, 7)
    make_network = partial(build_language_network, architecture, symbol_count)
    weights = FlatParameters.create_random(make_network().build_layout(), 1)
    weights.flat *= 4
    jordan_case = NetworkTestCase(architecture, make_network, weights, window, case.state)
    result = jordan_case.run_step(backend)

    def compute_loss(flat_weights):
        log_probabilities = compute_jordan_log_probabilities(
            weights.with_buffer(flat_weights).tensors,
            window.inputs,
            window.resets,
            case.state[:, 0],
        )
        losses = -np.take_along_axis(log_probabilities, window.targets[..., None], 2)
        return losses[window.targets >= 0].mean()

    assert result.loss == pytest.approx(compute_loss(weights.flat.astype(float)), rel=1e-5)
    for name, tensor_slice in weights.slices.items():
        direction = np.zeros(len(weights.flat))
        shape = direction[tensor_slice].shape
        direction[tensor_slice] = np.random.default_rng(0).standard_normal(shape)
        # The complex-step method gives the directional derivative.
        expected = compute_loss(weights.flat + 1e-20j * direction).imag * 1e20
        assert result.gradient.flat @ direction == pytest.approx(expected, rel=1e-3, abs=1e-6), name


def test_jordan_line_scores_match_equations(run_command, words_path):
    model = charrnn.train(words_path, cell="jordan", records="line", hidden=300, steps=30)
    vocabulary = model.metadata.vocabulary
    weights = model._model.parameters.tensors
    lines = words_path.read_text().split()
    for line, bits in list(zip(lines, model.score_each(lines), strict=True))[::150]:
        ids = [vocabulary.start_id, *map(vocabulary.symbols.index, line), vocabulary.end_id]
        inputs = np.array(ids[:-1])[:, None]
        resets = np.zeros(inputs.shape, bool)
        h = np.zeros((1, 300))
        log_probabilities = compute_jordan_log_probabilities(weights, inputs, resets, h)[:, 0]
        expected_nats = -log_probabilities[np.arange(len(inputs)), ids[1:]].mean()
        assert bits == pytest.approx(expected_nats / np.log(2), rel=1e-4)


def test_jordan_scores_are_unchanged_when_vocabulary_grows(run_command, prose_path):
    base = charrnn.train(prose_path, cell="jordan", hidden=20, steps=60, output="base")
    tuned = charrnn.train(text="Žluťoučký kůň " * 9, init_from="base", steps=1, learning_rate=1e-9)
    assert len(tuned.metadata.vocabulary) > len(base.metadata.vocabulary)
    text = SHAKESPEARE_TEXT[3000:3300]
    assert tuned.score(text).nats_per_char == pytest.approx(base.score(text).nats_per_char, 1e-5)


@parametrize_cells
@pytest.mark.parametrize("layers", [1, 2])
def test_rtrl_gradients_sum_to_untruncated_bptt_gradient(backend, cell, layers):
    case = make_test_case(cell, layers, hidden=5, embedding=3, step_count=24, batch_size=3)
    case.window.targets[:] = np.abs(case.window.targets)
    case.window.resets[:, 0] = False
    case.state[:] = 0
    expected = case.run_step(backend)

    def make_network():
        return RTRLNetwork(case.make_network())

    starts = range(0, 24, 4)
    state = make_network().make_zero_state(3)
    mean_gradient = 0
    mean_loss = 0
    for start in starts:
        window = case.window.select(slice(start, start + 4))
        window_case = case._replace(make_network=make_network, window=window, state=state)
        result = window_case.run_step(backend)
        state = result.state
        mean_gradient += result.gradient.flat / len(starts)
        mean_loss += result.loss / len(starts)
    assert mean_loss == pytest.approx(expected.loss, rel=1e-6)
    assert_allclose(mean_gradient, expected.gradient.flat, atol=1e-5 * np.abs(mean_gradient).max())


def test_only_rtrl_gradient_reaches_inputs_before_the_window():
    case = make_test_case("lstm", 1, hidden=5, embedding=3, step_count=6, batch_size=1)
    case.window.inputs[:, 0] = [7, 1, 1, 1, 1, 1]
    case.window.targets[:] = 2
    case.window.resets[:] = False

    def find_ids_with_gradient(make_network):
        """Return the ids whose embeddings have a gradient in the last of six one-step windows."""
        state = make_network().make_zero_state(1)
        for t in range(6):
            window = case.window.select(slice(t, t + 1))
            window_case = case._replace(make_network=make_network, window=window, state=state)
            result = window_case.run_step(open_backend("cpu", 1))
            state = result.state
        return np.flatnonzero(result.gradient.tensors["embedding.weight"].any(axis=1)).tolist()

    assert find_ids_with_gradient(case.make_network) == [1]
    assert find_ids_with_gradient(lambda: RTRLNetwork(case.make_network())) == [1, 7]


def test_sampled_inputs_are_conditioned_on_earlier_sampled_inputs(prose_path):
    model, batch, state = train_and_get_first_batch(
        [str(prose_path)], batch_size=300, seq_length=8, steps=30
    )
    network = model.bind_network(open_backend("cpu"))
    keys = np.arange(300, dtype=np.uint64) * 977
    unsampled, half_sampled, sampled = (
        sample_inputs(network, batch, state, probability, keys, None) for probability in (0, 0.5, 1)
    )
    assert_array_equal(unsampled.inputs, batch.inputs)
    assert_array_equal(sampled.targets, batch.targets)
    assert_array_equal(sampled.inputs[sampled.resets], batch.inputs[batch.resets])
    expected_fraction = (sampled.inputs != batch.inputs).mean() / 2
    assert (half_sampled.inputs != batch.inputs).mean() == pytest.approx(expected_fraction, rel=0.1)

    # The mean loss of the model's own samples equals its entropy, unlike that of the true text.
    log_probabilities = oracle.compute_log_probabilities(
        model.metadata.architecture,
        model.parameters.tensors,
        sampled.inputs,
        sampled.resets,
        state,
    )[0][:-1]
    losses = -np.take_along_axis(log_probabilities, sampled.inputs[1:, :, None], 2)
    entropy = -(np.exp(log_probabilities) * log_probabilities).sum(2).mean()
    assert losses[~sampled.resets[1:]].mean() == pytest.approx(entropy, abs=0.08)


def test_sampled_decoder_inputs_match_targets_only_after_training():
    pairs = convert_pairs([(word, word[::-1]) for word in ["abc", "bca", "cab", "ac", "ba"] * 40])
    model, batch, state = train_and_get_first_batch(
        [pairs], task="translate", label_smoothing=0, dropout=0
    )
    keys = np.arange(len(state), dtype=np.uint64)
    has_target = batch.targets >= 0

    def sample_decoder_inputs(model):
        network = model.bind_network(open_backend("cpu"))
        return sample_inputs(network, batch, state, 1, keys, 0).decoder_inputs

    assert (sample_decoder_inputs(model) == batch.decoder_inputs)[has_target].mean() > 0.95
    random_weights = FlatParameters.create_random(model.parameters.layout, 0)
    untrained_ids = sample_decoder_inputs(Model(model.metadata, random_weights))
    assert (untrained_ids == batch.decoder_inputs)[has_target].mean() < 0.8
    assert untrained_ids[has_target & ~batch.start_mask].all()  # the end token is never an input


@pytest.mark.parametrize(("probability", "expected_step"), [(0.0, 10), (0.3, 60)])
def test_best_step_excludes_scheduled_sampling_ramp(prose_path, probability, expected_step):
    overrides = {"hidden": 8, "steps": 100, "scheduled_sampling": probability}
    with open_job([str(prose_path)], overrides) as job:
        for step, val_loss in {10: 1.0, 30: 1.5, 50: 2.0, 60: 1.9, 100: 2.1}.items():
            job.run.trainer_state.step = step
            job.run.add_log_entry(val_loss, job.task.get_loss_tolerance)
        assert job.run.trainer_state.best_step == expected_step


@pytest.mark.parametrize("lesson", LESSON_OVERRIDES)
@pytest.mark.parametrize("records", ["none", "line"])
def test_lesson_trains_resumes_samples_and_scores(run_command, lesson, records):
    inputs = [str(write_file("text.txt", SHAKESPEARE_TEXT[:3000]))]
    overrides = {"records": records, "steps": 40, "batch_size": 5, "seq_length": 6}
    overrides |= LESSON_OVERRIDES[lesson]
    train_until_yield(inputs, overrides | {"output": "uninterrupted"}, None)
    train_until_yield(inputs, overrides | {"output": "resumed"}, 7)
    for yield_index in (15, None):
        train_until_yield([], {"resume": "resumed"}, yield_index)
    assert Path("resumed").read_bytes() == Path("uninterrupted").read_bytes()
    evaluation = run_command("eval", "resumed", "text.txt", "--format", "json").rows[0]
    assert evaluation["nats_per_char"] < 4
    one_sample, many_samples = (
        run_command("sample", "resumed", "-n", count, "--length", 30, "--seed", 1).out
        for count in (1, 200)
    )
    assert one_sample.strip()
    assert many_samples.startswith(one_sample)


@pytest.mark.parametrize("task_options", [{"task": "translate"}, {"label_column": "2"}, {}])
def test_scheduled_sampling_changes_weights_independently_of_threads(run_command, task_options):
    path = write_table("pairs.tsv", make_pairs(task_options.get("task", "classify"))[:200])

    def train_weights(**options):
        model = charrnn.train(
            path, hidden=9, steps=6, precision="float32", **task_options, **options
        )
        return model._model.parameters.flat

    baseline_weights = train_weights(scheduled_sampling=0, threads=1)
    weights = train_weights(scheduled_sampling=0.5, threads=1)
    assert_allclose(weights, train_weights(scheduled_sampling=0.5, threads=2), atol=1e-4)
    assert np.abs(weights - baseline_weights).max() > 1e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gradient rtrl --hidden 256", "operations for each character"),
        ("--gradient rtrl --dropout 0.1", "needs --dropout 0"),
        ("--gradient rtrl --task tag", "needs --task generate"),
        ("--gradient rtrl --label-column 2", "needs --gradient bptt"),
        ("--gradient rtrl --cell jordan", "needs --gradient bptt"),
        ("--cell jordan --layers 2", "needs --layers 1"),
        ("--cell jordan --task classify", "needs --task generate"),
        ("--scheduled-sampling 0.1 --task tag", "needs --task generate or translate"),
    ],
)
def test_incompatible_options_are_rejected(run_failing_command, prose_path, flags, message):
    assert message in run_failing_command("train", prose_path, *flags.split(), status=2)
