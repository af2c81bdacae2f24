"""Checks each task's gradients on packed batches against per-text references."""

import runpy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import charrnn
from charrnn.backends.cpu import backend as cpu_module
from charrnn.backends.cpu.runtime import pool
from charrnn.data.tables.frames import convert_pairs
from charrnn.model.model import build_network
from charrnn.training.data_parallel import DataParallel
from charrnn.training.job import open_job
from tests.support import oracle
from tests.support.files import ROOT
from tests.support.gradients import assert_step_matches_oracle
from tests.support.networks import parametrize_cells
from tests.support.tasks import TASK_VARIANTS, make_pairs

parametrize_variants = pytest.mark.parametrize("variant", TASK_VARIANTS)
NETWORK_OPTIONS = {"layers": 2, "hidden": 9, "embedding": 5, "batch_size": 3, "seq_length": 24}
LABEL_SMOOTHING = 0.1


def run_first_step(variant, cell, backend, **overrides):
    """Return a run with perturbed weights, its first batch, and that batch's step result."""
    options = NETWORK_OPTIONS | TASK_VARIANTS.get(variant, {})
    options |= {"cell": cell, "steps": 1, "dropout": 0, "weight_drop": 0} | overrides
    # With `val_frac` set, opening the job does not cross-validate. Only the step uses `backend`.
    options |= {"label_smoothing": LABEL_SMOOTHING, "val_frac": 0, "threads": 1}
    with open_job([convert_pairs(make_pairs(variant)[:150])], options) as job:
        run = job.run
        batch = job.batches.get_batch(0)
    run.weights.flat += np.random.default_rng(0).uniform(-0.2, 0.2, len(run.weights.flat))
    make_network = partial(build_network, run.metadata)
    parallel = DataParallel(make_network, run.weights, run.metadata.training_config, backend)
    parallel.gradients[0].flat[:] = np.nan  # the step must overwrite every element
    return run, batch, parallel.forward_backward(batch, run.recurrent_state, 0)


def unpack_examples(batch):
    """Yield the symbol ids, bigram ids, decoder inputs and targets of each example in `batch`."""
    batch_size = batch.inputs.shape[1]
    for slot, row in zip(*np.nonzero(batch.lengths), strict=True):
        start_offset = batch.start_offsets[slot, row]
        first_step = start_offset // batch_size
        input_steps = slice(first_step, first_step + batch.lengths[slot, row])
        target_indices = input_steps
        decoder_inputs = np.zeros(0, int)
        if batch.decoder_inputs.size:
            is_decoder_step = batch.step_lengths[:, row] > 0
            target_indices = is_decoder_step & (batch.step_start_offsets[:, row] == start_offset)
            decoder_inputs = batch.decoder_inputs[target_indices, row]
        elif batch.targets.shape != batch.inputs.shape:
            target_indices = [slot]
        yield (
            batch.inputs[input_steps, row],
            batch.bigrams[input_steps, row],
            decoder_inputs,
            batch.targets[target_indices, row],
        )


@parametrize_cells
@parametrize_variants
def test_loss_and_gradients_match_oracle(backend, variant, cell):
    run, batch, step = run_first_step(variant, cell, backend)
    assert (batch.lengths > 0).sum() > 2 * batch.inputs.shape[1]
    assert_step_matches_oracle(
        run,
        step,
        list(unpack_examples(batch)),
        oracle.compute_task_log_probabilities,
        LABEL_SMOOTHING,
    )


@parametrize_variants
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_gradients_with_dropout_match_finite_differences(backend, variant, dropout):
    run, batch, _ = run_first_step(variant, "lstm", backend, dropout=dropout, weight_drop=dropout)
    assert_finite_differences_match(run, batch, backend)


def assert_finite_differences_match(run, batch, backend):
    """Compare the gradient along a random direction with a central difference of the loss."""
    training_config = replace(run.metadata.training_config, label_smoothing=0)
    make_network = partial(build_network, run.metadata)

    def run_step(flat_weights):
        weights = run.weights.with_buffer(flat_weights)
        parallel = DataParallel(make_network, weights, training_config, backend)
        return parallel.forward_backward(batch, run.recurrent_state, 0)

    gradient = run_step(run.weights.flat).gradient.flat
    direction = np.sign(gradient) * np.random.default_rng(2).random(len(gradient), np.float32)
    epsilon = 3e-4
    upper_loss = run_step(run.weights.flat + epsilon * direction).loss
    lower_loss = run_step(run.weights.flat - epsilon * direction).loss
    expected = (upper_loss - lower_loss) / (2 * epsilon)
    assert gradient @ direction == pytest.approx(expected, rel=2e-3)


def test_label_embedding_gradient_matches_finite_differences(backend):
    run, batch, step = run_first_step("labelled", "gru", backend, label_column="2", dropout=0.2)
    assert step.gradient.tensors["labels.weight"].all()
    assert_finite_differences_match(run, batch, backend)


@parametrize_cells
@parametrize_variants
def test_gradients_match_pytorch(backend, variant, cell):
    torch = pytest.importorskip("torch")
    run, batch, step = run_first_step(variant, cell, backend)
    build_torch_network = runpy.run_path(str(ROOT / "scripts/torch_tasks.py"))["from_tensors"]
    network = build_torch_network(run.weights.tensors, cell)
    examples = list(unpack_examples(batch))
    logits = torch.cat(
        [network(*(torch.tensor(ids)[:, None] for ids in inputs))[:, 0] for *inputs, _ in examples]
    )
    targets = torch.tensor(np.concatenate([targets for *_, targets in examples]))
    torch.nn.functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING).backward()
    for name, tensor in network.named_parameters():
        assert_allclose(
            step.gradient.tensors[name], tensor.grad.numpy(), rtol=1e-3, atol=2e-6, err_msg=name
        )


@pytest.mark.parametrize("variant", [*TASK_VARIANTS, "labelled"])
def test_replay_is_exact_and_thread_count_changes_only_rounding(variant, monkeypatch):
    monkeypatch.setattr(pool, "MIN_FLOPS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_module, "MICRO_BATCH_BYTES", 1)
    monkeypatch.setattr(cpu_module, "MIN_MICRO_BATCH_ROWS", 2)
    options = (
        NETWORK_OPTIONS
        | TASK_VARIANTS.get(variant, {})
        | {"batch_size": 9, "dropout": 0.2, "precision": "float32"}
    )
    train = partial(
        charrnn.train,
        pairs=make_pairs(variant)[:150],
        steps=8,
        val_frac=0,
        optimizer="sgd",
        learning_rate=0.1,
        **options,
    )
    replayed_weights = train(threads=2)._model.parameters.flat
    assert_allclose(replayed_weights, train(threads=1)._model.parameters.flat, atol=1e-5)
    monkeypatch.setattr(cpu_module, "ReplayedFunction", lambda function: function)
    assert_array_equal(replayed_weights, train(threads=2)._model.parameters.flat)
