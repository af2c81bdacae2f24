"""A task needs only a spec and a registry entry. This file defines a toy task."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest

import charrnn
from charrnn.data.window import PADDING
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.softmax import softmax
from charrnn.tasks import registry
from charrnn.tasks.base import build_labels, get_row_label_ids
from charrnn.tasks.predictor import Prediction, Predictor
from charrnn.tasks.supervised.network import EncoderNetwork, build_encoder
from charrnn.tasks.supervised.spec import SupervisedSpec
from charrnn.tasks.supervised.task import SupervisedTask


class FinalStateNetwork(EncoderNetwork):
    """Passes the encoder's output at the end of each text to the head."""

    def forward(self, batch):
        outputs = self.get_zeroed_buffer(
            "outputs", batch.last_offsets.size, self.encoder.output_size
        )
        self.backend.gather_rows(
            outputs, self.encoder.encode_sequences(batch), batch.last_offsets.ravel()
        )
        return outputs

    def backward(self, batch, d_outputs):
        d_memory = self.get_zeroed_buffer("d_memory", batch.inputs.size, self.encoder.output_size)
        self.backend.scatter_add_rows(d_memory, d_outputs, batch.last_offsets.ravel(), True)
        self.encoder.backward(d_memory)


class FinalStatePredictor(Predictor):
    def compute_logits(self, texts):
        def run_batch(network, batch, _):
            return list(network.head.compute_logits(network.forward(batch)).copy())

        return np.array(self.map_batches(texts, run_batch))

    def predict_top_k(self, texts, top_k):
        return [
            [
                Prediction(self.label_names[index], float(row[index]))
                for index in np.argsort(-row)[:top_k]
            ]
            for row in softmax(self.compute_logits(texts))
        ]

    def compute_target_logits(self, texts, targets):
        target_ids = np.array([[self.label_names.index(target)] for target in targets])
        return list(zip(self.compute_logits(texts)[:, None], target_ids, strict=True))


@dataclass(frozen=True)
class FinalStateTask(SupervisedTask):
    predictor_class = FinalStatePredictor
    max_example_length = 16
    task_coefficients: ClassVar = {}

    @classmethod
    def needs_case(cls, dataset, task_config, device):
        return False

    @classmethod
    def add_labels(cls, dataset, initial_metadata, base_metadata):
        return replace(initial_metadata, labels=build_labels(dataset.table.targets, base_metadata))

    def list_examples(self, sequence_length):
        return (
            self.normalized_dataset.training_spans,
            self.normalized_dataset.training_spans.lengths,
        )

    def add_targets(self, batch, placement, spans, unknown_mask):
        table_rows = self.normalized_dataset.table.find_rows(spans.starts)
        label_ids = get_row_label_ids(self.dataset, self.metadata)[table_rows]
        return batch._replace(targets=placement.scatter_by_slot(label_ids, PADDING))


class FinalStateSpec(SupervisedSpec):
    has_label_targets = True

    def get_task_class(self):
        return FinalStateTask

    def build_network(self, metadata: ModelMetadata):
        return FinalStateNetwork(build_encoder(metadata), len(metadata.labels.names))

    def get_predictor_class(self):
        return FinalStatePredictor


SPEC = FinalStateSpec()
PAIRS = [(f"{number}{ending}", ending) for number in range(100) for ending in "xy"]
OPTIONS = {"steps": 40, "hidden": 16, "layers": 1, "val_frac": 0.1, "device": "numpy"}


@pytest.fixture
def toy_model(monkeypatch):
    monkeypatch.setitem(registry.SPEC_MODULES, "toy", __name__)
    return charrnn.train(pairs=PAIRS, task="toy", **OPTIONS)


def test_registered_task_trains_saves_loads_and_predicts(toy_model, run_command, tmp_path):
    path = tmp_path / "toy.safetensors"
    toy_model.save(path)
    for model in (charrnn.load(path), pickle.loads(pickle.dumps(toy_model))):
        assert type(model.metadata.spec) is FinalStateSpec
        assert model.predict(["123x", "456y"], device="numpy") == ["x", "y"]
    assert toy_model.evaluate(PAIRS, device="numpy")["accuracy"] == 1
    (tmp_path / "texts").write_text("123x\n456y\n")
    assert run_command("predict", path, tmp_path / "texts", "--device", "numpy").out == "x\ny\n"
    with pytest.raises(charrnn.CharRNNError, match=r"(?i)onnx"):
        toy_model.to_onnx()
    with pytest.raises(charrnn.SettingError, match="attention= needs task='translate'"):
        charrnn.train(pairs=PAIRS, task="toy", attention="none")


def test_unregistered_task_is_an_error(toy_model, monkeypatch, tmp_path):
    toy_model.save(tmp_path / "toy.safetensors")
    monkeypatch.delitem(registry.SPEC_MODULES, "toy")
    with pytest.raises(charrnn.ModelFileError, match="not 'toy'"):
        charrnn.load(tmp_path / "toy.safetensors")
    with pytest.raises(charrnn.SettingError, match="not 'toy'"):
        charrnn.train(pairs=PAIRS, task="toy")
    with pytest.raises(charrnn.SettingError, match="not 'toy'"):
        registry.get_spec("toy")


def test_help_imports_no_task():
    script = (
        "import sys; from charrnn.cli import run_cli; run_cli(['train', '--help']); "
        "print([name for name in sys.modules if name.startswith('charrnn.tasks.')])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert result.stdout.endswith("['charrnn.tasks.registry']\n")
