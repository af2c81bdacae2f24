"""The CPU benchmark's baselines: PyTorch for training, and ONNX Runtime for inference."""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

EMBEDDING_SIZE = 64
IGNORE_INDEX = -100  # the target that PyTorch's cross_entropy skips


class Workload(NamedTuple):
    """A model and batch shape. The field names are charrnn's option names."""

    cell: str
    layers: int
    hidden: int
    batch_size: int
    seq_length: int

    def __str__(self) -> str:
        return f"{self.cell} {self.layers}×{self.hidden} ({self.batch_size}, {self.seq_length})"


def measure_throughput(run_once: Callable[[], int], seconds: float) -> float:
    """Return items per second over `seconds`, after a warm-up. `run_once` returns an item count."""
    run_once()
    start_time = time.perf_counter()
    item_count = 0
    while time.perf_counter() - start_time < seconds:
        item_count += run_once()
    return item_count / (time.perf_counter() - start_time)


def measure_torch_training(
    corpus: Path,
    workload: Workload,
    has_records: bool,
    uses_bfloat16: bool,
    thread_count: int,
    seconds: float,
) -> float:
    """Return characters per second for full training steps, with clipping and fused AdamW."""
    import torch

    torch.set_num_threads(thread_count)
    run_step = _build_adamw_step(corpus, workload, has_records, uses_bfloat16)
    return measure_throughput(run_step, seconds)


@lru_cache(2)
def _build_adamw_step(
    corpus: Path, workload: Workload, has_records: bool, uses_bfloat16: bool
) -> Callable[[], int]:
    import torch

    make_adamw = partial(torch.optim.AdamW, lr=0.002, fused=True)
    run_step, _ = _build_torch_trainer(make_adamw, corpus, workload, has_records, uses_bfloat16)
    run_step()
    return run_step


def is_torch_bfloat16_supported() -> bool:
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def measure_torch_loss_curve(
    corpus: Path, test_path: Path, time_budgets: list[float]
) -> list[float]:
    """Return the test loss after each of `time_budgets`, in ascending seconds of training.

    The model size, batch shape and RMSprop settings are char-rnn's defaults.
    """
    import torch

    torch.manual_seed(0)
    make_rmsprop = partial(torch.optim.RMSprop, lr=0.002, alpha=0.95)
    workload = Workload("lstm", 2, 128, 50, 50)
    run_step, compute_loss = _build_torch_trainer(make_rmsprop, corpus, workload)
    losses = []
    elapsed_seconds = 0.0
    for budget in time_budgets:
        start_time = time.perf_counter()
        while elapsed_seconds + time.perf_counter() - start_time < budget:
            run_step()
        elapsed_seconds += time.perf_counter() - start_time
        losses.append(compute_loss(test_path.read_text("utf-8-sig")))
    return losses


def _build_torch_trainer(
    make_optimizer: Callable[..., Any],
    corpus: Path,
    workload: Workload,
    has_records: bool = False,
    uses_bfloat16: bool = False,
) -> tuple[Callable[[], int], Callable[[str], float]]:
    """Return a function that runs one training step, and one that computes a text's mean loss.

    The first returns the number of characters in its batch. If `has_records`, each line of
    `corpus` is a separate sequence.
    """
    import torch
    from torch import nn

    text = corpus.read_text(encoding="utf-8-sig")
    symbols, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "u4"), return_inverse=True)
    cell, layer_count, hidden_size, batch_size, seq_length = workload
    module_type = {"lstm": nn.LSTM, "gru": nn.GRU, "vanilla": nn.RNN}[cell]
    embedding = nn.Embedding(len(symbols), EMBEDDING_SIZE)
    head = nn.Linear(hidden_size, len(symbols))
    rnn = module_type(EMBEDDING_SIZE, hidden_size, layer_count)
    parameters = [*embedding.parameters(), *rnn.parameters(), *head.parameters()]
    optimizer = make_optimizer(parameters)
    torch.set_flush_denormal(True)

    def generate_stream_batches() -> Iterator[tuple[Any, Any]]:
        row_starts = np.arange(batch_size) * (len(ids) // batch_size)
        indices = np.arange(seq_length + 1)[:, None] + row_starts
        while True:
            block = torch.from_numpy(ids[indices % len(ids)])
            yield block[:-1], block[1:]
            indices += seq_length

    def generate_padded_batches() -> Iterator[tuple[Any, Any]]:
        """Yield random records, with `batch_size * seq_length` characters per batch on average."""
        newline_indices = np.flatnonzero(symbols[ids] == ord("\n"))
        starts = newline_indices[:-1]
        lengths = np.diff(newline_indices)
        record_count = round(batch_size * seq_length / lengths.mean())
        generator = np.random.default_rng(0)
        while True:
            selected = generator.integers(len(starts), size=record_count)
            offsets = np.arange(lengths[selected].max())[:, None]
            indices = np.minimum(starts[selected] + offsets, len(ids) - 2)
            targets = np.where(offsets < lengths[selected], ids[indices + 1], IGNORE_INDEX)
            yield torch.from_numpy(ids[indices]), torch.from_numpy(targets)

    batches = generate_padded_batches() if has_records else generate_stream_batches()
    state = None

    def run_step() -> int:
        nonlocal state
        inputs, targets = next(batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16):
            outputs, final_state = rnn(embedding(inputs), state)
            loss = nn.functional.cross_entropy(head(outputs).flatten(0, 1), targets.flatten())
        if not has_records:
            if module_type is nn.LSTM:
                state = tuple(tensor.detach() for tensor in final_state)
            else:
                state = final_state.detach()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return int((targets >= 0).sum())

    @torch.no_grad()
    def compute_loss(text: str) -> float:
        stream = torch.from_numpy(np.searchsorted(symbols, [*map(ord, "\n" + text)]))
        logits = head(rnn(embedding(stream[:-1]))[0])
        return nn.functional.cross_entropy(logits, stream[1:]).item()

    return run_step, compute_loss


def quantize_onnx_model(input_path: Path, output_path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    operator_types = ["LSTM", "MatMul"]
    quantize_dynamic(input_path, output_path, operator_types, weight_type=QuantType.QInt8)


def measure_onnx_inference(
    model_path: Path, seq_length: int, batch_size: int, thread_count: int, seconds: float
) -> float:
    """Return characters per second from IDs to logits, with the state carried between calls."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model_path, options)
    vocabulary_size = session.get_outputs()[0].shape[-1]
    inputs = {
        state.name: np.zeros((state.shape[0], batch_size, state.shape[2]), "f4")
        for state in session.get_inputs()[1:]
    }
    state_names = list(inputs)
    generator = np.random.default_rng(0)
    inputs["ids"] = generator.integers(vocabulary_size, size=(seq_length, batch_size))

    def run_batch() -> int:
        inputs.update(zip(state_names, session.run(None, inputs)[1:], strict=True))
        return seq_length * batch_size

    return measure_throughput(run_batch, seconds)
