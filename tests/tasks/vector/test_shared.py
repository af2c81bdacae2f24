"""What regression and multi-label classification share: gradients, resume, ONNX and the report."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from charrnn.arrays import to_host
from charrnn.data.ngrams import SparseTargets
from charrnn.data.tables.frames import convert_pairs
from charrnn.model.model import build_network
from charrnn.nn.vector_head import compute_logistic_loss
from charrnn.tasks.supervised.ngram_model import FeatureSet
from charrnn.tasks.vector.ngram_trainer import VectorNgramTrainer
from charrnn.training.data_parallel import DataParallel
from charrnn.training.job import open_job
from tests.support import oracle
from tests.support.browser import Page, open_browser
from tests.support.files import write_file
from tests.support.tasks import WORDS
from tests.support.training import train_until_yield
from tests.support.vector_tasks import VECTOR_VARIANTS, make_vector_pairs, train_vector_model

parametrize_variants = pytest.mark.parametrize("variant", VECTOR_VARIANTS)
TEXTS = ["toast", "Жat", "i", "queue"]


def compute_oracle_outputs(architecture, tensors, ids, bigram_ids):
    """Return the head's outputs, as log-odds against an appended class whose logit is 0."""
    tensors = tensors | {
        name: np.concatenate([tensors[name], 0 * tensors[name][:1]])
        for name in ("head.weight", "head.bias")
    }
    row = oracle.compute_task_log_probabilities(architecture, tensors, ids, bigram_ids, None)[0]
    return row[:-1] - row[-1]


@parametrize_variants
def test_loss_and_gradients_match_oracle(backend, variant):
    options = {"layers": 1, "hidden": 9, "embedding": 5, "batch_size": 3, "seq_length": 24}
    options |= {"steps": 1, "dropout": 0, "weight_drop": 0, "val_frac": 0.1, "device": backend.name}
    pairs = make_vector_pairs(variant, WORDS[:60])
    with open_job([convert_pairs(pairs)], options | VECTOR_VARIANTS[variant]) as job:
        run = job.run
        batch = job.batches.get_batch(0)
    assert (batch.lengths == 0).any()  # so padding is covered
    metadata = run.metadata
    run.weights.flat += np.random.default_rng(0).uniform(-0.2, 0.2, len(run.weights.flat))
    make_network = partial(build_network, metadata)
    parallel = DataParallel(make_network, run.weights, metadata.training_config, backend)
    parallel.gradients[0].flat[:] = np.nan
    step = parallel.forward_backward(batch, run.recurrent_state, 0)

    def compute_loss(flat_weights):
        tensors = run.weights.with_buffer(flat_weights).tensors
        losses = []
        for slot, row in zip(*np.nonzero(batch.lengths), strict=True):
            steps = batch.start_offsets[slot, row] // 3 + np.arange(batch.lengths[slot, row])
            outputs = compute_oracle_outputs(
                metadata.architecture, tensors, batch.inputs[steps, row], batch.bigrams[steps, row]
            )
            target = pairs[batch.targets[slot, row]][1]
            if scale := metadata.target_scale:
                losses.append((outputs[0] - (target - scale.mean) / scale.std) ** 2)
            else:
                signs = np.where([name in target for name in metadata.labels.names], -1, 1)
                losses.append(np.log(1 + np.exp(signs * outputs)).sum())
        return np.mean(losses)

    flat_weights = run.weights.flat.astype(float)
    assert step.loss == pytest.approx(compute_loss(flat_weights), rel=1e-5)
    generator = np.random.default_rng(1)
    for name, tensor_slice in run.weights.slices.items():
        direction = np.zeros_like(flat_weights)
        direction[tensor_slice] = generator.standard_normal(direction[tensor_slice].shape)
        expected = compute_loss(flat_weights + 1e-20j * direction).imag * 1e20
        assert step.gradient.flat @ direction == pytest.approx(expected, rel=1e-3, abs=1e-6), name


@parametrize_variants
def test_captured_steps_match_the_reference_backend(backend, variant):
    def train_weights(device):
        options = {"layers": 1, "hidden": 9, "embedding": 5, "batch_size": 3, "seq_length": 24}
        options |= {"optimizer": "sgd", "learning_rate": 0.1, "precision": "float32", "steps": 4}
        pairs = make_vector_pairs(variant, WORDS[:60])
        model = charrnn.train(
            pairs=pairs, **VECTOR_VARIANTS[variant], **options, val_frac=0.1, device=device
        )
        return model._model.parameters.flat

    if backend.name == "numpy":
        pytest.skip("it is the reference")
    assert_allclose(train_weights(backend.name), train_weights("numpy"), atol=1e-4)


def test_logistic_loss_is_accurate_at_extreme_logits(backend):
    logits = np.tile(np.float32([-1e4, -90, -12.3, -1, 0, 1e-3, 7.7, 90, 1e4]), (2, 1))
    targets = np.repeat(np.float32([[0], [1]]), logits.shape[1], axis=1)
    arrays = [backend.to_device(array.copy()) for array in (logits, 0 * logits, targets)]
    backend.apply_elementwise(compute_logistic_loss, arrays, np.ones((2, 1), np.float32))
    expected = np.logaddexp(0, (1 - 2 * targets) * logits.astype(float))
    assert_allclose(to_host(arrays[1]) ** 2, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("is_logistic", [True, False])
def test_ngram_kernel_matches_reference_and_omits_unique_ngrams(is_logistic):
    texts = [*WORDS[:19], "hunter2"]
    targets = SparseTargets(np.arange(0, 41, 2), np.arange(40) % 3, np.ones(40, np.float32))
    bias = np.zeros(3, np.float32)
    matrices = []
    for device in ("cpu", "numpy"):
        trainer = VectorNgramTrainer(3, FeatureSet.FOLDED, device, is_logistic=is_logistic)
        base = trainer.fit_vectors(texts, targets, bias)
        trainer = replace(trainer, base=base.matrix, replay_texts=WORDS[20:25], replay_count=5)
        matrices.append(trainer.fit_vectors(texts[::-1], targets, bias).matrix)
    assert abs(matrices[0].weights).max() > 0.1
    assert_allclose(matrices[0].weights, matrices[1].weights, atol=1e-4)
    # The last text has two labels, but its digit is in only one text.
    assert_allclose(*base.compute_logits(["hunter2", "hunter7"]))


@parametrize_variants
def test_resumed_run_is_bitwise_identical(run_command, variant):
    rows = [{"x": text, "y": target} for text, target in make_vector_pairs(variant, WORDS[:200])]
    input_paths = [str(write_file("rows.jsonl", "\n".join(map(json.dumps, rows))))]
    options = {"hidden": 8, "layers": 1, "steps": 20, "val_frac": 0.2, "threads": 1}
    options |= VECTOR_VARIANTS[variant]
    train_until_yield(input_paths, options | {"output": "reference"}, None)
    train_until_yield(input_paths, options | {"output": "resumed"}, 9)
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("reference").read_bytes()


@parametrize_variants
def test_onnx_graph_matches_model(variant):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = train_vector_model(variant)
    session = onnxruntime.InferenceSession(model.to_onnx())
    outputs = np.vstack(
        [session.run(None, {"text": np.array(list(map(ord, text)))})[0] for text in TEXTS]
    )
    if variant == "number":
        assert_allclose(outputs[:, 0], model.predict(TEXTS), atol=1e-3)
        return
    probabilities = 1 / (1 + np.exp(-outputs))
    assert_allclose(probabilities, model.predict_proba(TEXTS), atol=1e-4)
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["threshold"])
    assert (probabilities >= threshold).sum(1).tolist() == list(map(len, model.predict(TEXTS)))


@parametrize_variants
def test_model_without_ensemble_weights_is_rejected(variant, tmp_path):
    model = train_vector_model(variant)._model
    statistics = model.statistics | {"calibration.weights": np.ones(2)}
    replace(model, statistics=statistics).save(tmp_path / "damaged")
    with pytest.raises(charrnn.ModelFileError, match=r"calibration\.weights must have"):
        charrnn.load(tmp_path / "damaged")


def test_report_shows_the_outputs(tmp_path):
    table_path = write_file(tmp_path / "rows.tsv", "toast\t40\n<b>at\t1\n")
    with open_browser() as browser:
        page = Page(browser, tmp_path)
        regressor = train_vector_model("number")
        page.open(regressor.report(table_path))
        assert float(page.get_texts("#output-terms td")[4]) == regressor.predict(["toast"])[0]
        page.open(train_vector_model("label set").report(text="its"))
        assert set(page.get_texts("#output-terms td")[:10:5]) == {"has-s", "has-t"}
        assert len(page.get_intensities("#occlusion-text span")) == 3
        page.assert_valid()
