"""Parity with PyTorch: saved models load into its modules, and training steps match."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from charrnn.backends.cpu.kernels.formats import BFLOAT16, INT16
from charrnn.cells import CELLS
from charrnn.model.model import Model
from charrnn.optim import muon
from charrnn.optim.schedule import compute_rate_fraction
from charrnn.tasks.generate import batches
from charrnn.training.job import open_job
from tests.support.devices import DEVICES
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.networks import open_cpu_backend

torch = pytest.importorskip("torch")
nn = torch.nn
load_file = pytest.importorskip("safetensors.torch").load_file
torch.set_num_threads(1)

TORCH_RNN_CLASSES = {"lstm": nn.LSTM, "gru": nn.GRU, "vanilla": nn.RNN}
WEIGHT_DECAY = 0.05
MAX_GRAD_NORM = 0.25


class TorchLanguageModel(nn.Module):
    """The language model, built from standard PyTorch modules."""

    def __init__(self, cell, layers, hidden, embedding, vocabulary_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding)
        self.rnn = TORCH_RNN_CLASSES[cell](embedding, hidden, layers)
        self.head = nn.Linear(hidden, vocabulary_size)

    def forward(self, inputs, targets, state=None):
        """Return the mean loss for `inputs` and `targets`, (T,) or (T, B), and the final state."""
        outputs, state = self.rnn(self.embedding(torch.tensor(inputs)), state)
        logits = self.head(outputs).flatten(0, -2)
        return nn.functional.cross_entropy(logits, torch.tensor(targets).flatten()), state


class ReferenceMuon(torch.optim.Optimizer):
    """Muon that iterates on the full matrix in float64. `torch.optim.Muon` uses bfloat16."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.05)
            direction = run_newton_schulz(weight.grad.lerp(momentum, 0.95).double())
            row_mean_squares = direction.square().mean(1, keepdim=True)
            direction *= (row_mean_squares.mean() / row_mean_squares).sqrt()
            update = 0.2 * max(weight.shape) ** 0.5 * direction
            weight -= group["lr"] * (update + WEIGHT_DECAY * weight)


def run_newton_schulz(x):
    """Return the matrix `x`, approximately orthogonalized by three Newton-Schulz iterations."""
    x = x / (x @ x.T).norm().sqrt()
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def make_torch_optimizers(name, module):
    """Return the PyTorch optimizers for `module` that together equal the optimizer `name`."""
    if name == "rmsprop":
        return [torch.optim.RMSprop(module.parameters(), alpha=0.95)]
    if name == "sgd":
        return [torch.optim.SGD(module.parameters(), momentum=0.9)]
    uses_muon = name == "muon"
    biases = [parameter for parameter in module.parameters() if parameter.dim() == 1]
    rnn_matrices = [parameter for parameter in module.rnn.parameters() if parameter.dim() == 2]
    groups = [
        {"params": [module.embedding.weight] + ([] if uses_muon else rnn_matrices)},
        {"params": [module.head.weight], "lr_scale": 2 if uses_muon else 1},
        {"params": biases, "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY)
    return [adamw, ReferenceMuon(rnn_matrices, {})] if uses_muon else [adamw]


@pytest.mark.parametrize("cell", CELLS)
def test_model_file_loads_into_pytorch_with_equal_loss(cell, run_command, prose_path):
    flags = f"--cell {cell} --layers 3 --hidden 37 --embedding 11 --steps 60"
    run_command("train", prose_path, *flags.split())
    text = SHAKESPEARE_TEXT[3000:9000]
    text_path = write_file("test.txt", text)
    evaluation = run_command("eval", "model.safetensors", text_path, "--format", "json").rows[0]
    info = run_command("info", "model.safetensors", "--format", "json").rows[0]

    module = TorchLanguageModel(
        info["cell"], info["layers"], info["hidden"], info["embedding"], len(info["vocabulary"])
    )
    module.load_state_dict(load_file("model.safetensors"), strict=True)
    ids = [info["vocabulary"].index(character) for character in text]
    expected_loss, _ = module([info["start_id"], *ids[:-1]], ids)
    assert evaluation["nats_per_char"] == pytest.approx(expected_loss.item(), abs=1e-5)
    assert info["parameters"] == sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "rmsprop", "sgd"])
@pytest.mark.parametrize("device", DEVICES)
def test_training_steps_match_pytorch(cell, optimizer, device, prose_path, tmp_path, monkeypatch):
    # PyTorch cannot reset the state within a window.
    monkeypatch.setattr(batches, "STATE_RESET_INTERVAL", 1e30)
    step_count = 10
    model_path = tmp_path / "model.safetensors"
    learning_rate = 0.3 if optimizer == "sgd" else 0.004
    architecture_options = {"cell": cell, "layers": 2, "hidden": 21, "embedding": 25}
    overrides = architecture_options | {
        "batch_size": 5,
        "seq_length": 17,
        "steps": step_count,
        "grad_clip": MAX_GRAD_NORM,
        "val_frac": 0,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "weight_decay": WEIGHT_DECAY if optimizer in ("muon", "adamw") else 0.0,
        "dropout": 0,
        "weight_drop": 0,
        "precision": "float32",
        "device": device,
        "output": str(model_path),
    }
    with open_job([str(prose_path)], overrides) as job:
        initial_tensors = job.run.weights.with_buffer(job.run.weights.flat.copy()).tensors
        reports = list(filter(None, job.run_steps()))

    vocabulary_size = len(job.run.metadata.vocabulary)
    module = TorchLanguageModel(**architecture_options, vocabulary_size=vocabulary_size)
    module.load_state_dict({name: torch.tensor(array) for name, array in initial_tensors.items()})
    torch_optimizers = make_torch_optimizers(optimizer, module)
    state = None
    for step, report in zip(range(step_count), reports, strict=True):
        window = job.batches.get_batch(step)
        loss, state = module(window.inputs, window.targets, state)
        state = tuple(part.detach() for part in state) if cell == "lstm" else state.detach()
        module.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(module.parameters(), MAX_GRAD_NORM)
        assert report.train_loss == pytest.approx(loss.item(), rel=1e-4)
        assert report.grad_norm == pytest.approx(grad_norm.item(), rel=1e-4)
        scheduled_rate = learning_rate * compute_rate_fraction(step + 1, step_count)
        for torch_optimizer in torch_optimizers:
            for group in torch_optimizer.param_groups:
                group["lr"] = scheduled_rate * group.get("lr_scale", 1)
            torch_optimizer.step()

    assert max(report.grad_norm for report in reports) > MAX_GRAD_NORM  # clipping was exercised
    actual_tensors = Model.load(model_path).parameters.tensors
    for name, expected in module.state_dict().items():
        update_norm = np.linalg.norm(expected.numpy() - initial_tensors[name])
        assert np.linalg.norm(actual_tensors[name] - expected.numpy()) < 2e-3 * update_norm, name


@pytest.mark.parametrize("shape", [(200, 50), (50, 200), (64, 64), (9, 1)])
@pytest.mark.parametrize("rank", [1, 50])
def test_gram_orthogonalization_matches_reference_newton_schulz(shape, rank):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    expected = run_newton_schulz(torch.tensor(matrix)).numpy()
    actual = muon.Muon(open_cpu_backend()).orthogonalize(matrix.astype(np.float32))
    assert_allclose(actual, expected, atol=3e-3)
    for number_format in (BFLOAT16, INT16):
        actual = muon.Muon(open_cpu_backend(number_format)).orthogonalize(matrix.astype(np.float32))
        assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


def test_learning_rate_schedule_has_warmup_plateau_and_decay():
    fractions = [compute_rate_fraction(step, 1000) for step in (1, 10, 20, 401, 701, 1000)]
    assert fractions == pytest.approx([0.05, 0.5, 1, 1, 0.5, 0.01])
