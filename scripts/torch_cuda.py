"""The GPU benchmark's baseline: full PyTorch training steps with cuDNN, under a CUDA graph.

cuDNN's persistent kernels support large layers only in float16, with one layer per module, sizes
in multiples of 128 and a batch size that is a multiple of 8. `list_variants` includes that case.
"""

import copy
from collections import deque
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from baselines import Workload
from torch import nn

MODULE_TYPES = {"lstm": nn.LSTM, "gru": nn.GRU, "vanilla": nn.RNN}
EMBEDDING_SIZE = 128
BATCH_MULTIPLE = 8
WARM_UP_STEPS = 3
MAX_QUEUED_STEPS = 4


class Variant(NamedTuple):
    precision: str  # "TF32", "autocast" to float16, or "float16" with float32 master weights
    is_multi_layer: bool  # one module for all layers, or else one for each
    batch_size: int  # padding rows are computed, but not counted as characters

    def __str__(self) -> str:
        modules = "one module" if self.is_multi_layer else "a module a layer"
        return f"{self.precision}, {modules}, batch {self.batch_size}"


def list_variants(workload: Workload) -> list[Variant]:
    batch_sizes = {workload.batch_size, -(-workload.batch_size // BATCH_MULTIPLE) * BATCH_MULTIPLE}
    options = product(("TF32", "autocast", "float16"), (True, False), sorted(batch_sizes))
    return [Variant(*option) for option in options]


def build_step(
    ids: np.ndarray, workload: Workload, variant: Variant, device: str
) -> Callable[[], None]:
    """Return a function that queues one step: gradient, clipping and fused AdamW.

    The corpus `ids` is already on `device`. float16 has no loss scaling, which favours PyTorch.
    """
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    symbol_count = int(ids.max()) + 1
    depths = [workload.layers] if variant.is_multi_layer else [1] * workload.layers
    modules = [
        MODULE_TYPES[workload.cell](
            workload.hidden if index else EMBEDDING_SIZE, workload.hidden, depth
        )
        for index, depth in enumerate(depths)
    ]
    embedding: nn.Module = nn.Embedding(symbol_count, EMBEDDING_SIZE)
    head: nn.Module = nn.Linear(workload.hidden, symbol_count)
    master = nn.ModuleList([embedding, head, *modules]).to(device)
    network = copy.deepcopy(master).half() if variant.precision == "float16" else master
    embedding, head, *modules = network  # the float16 copies, if there are any
    master_weights = list(master.parameters())
    weights = list(network.parameters())
    optimizer = torch.optim.AdamW(master_weights, 0.002, fused=True, capturable=device == "cuda")
    for weight in master_weights:
        weight.grad = torch.zeros_like(weight)

    corpus = torch.from_numpy(ids).to(device)
    row_starts = torch.arange(variant.batch_size) * (len(ids) // variant.batch_size)
    positions = (torch.arange(workload.seq_length + 1)[:, None] + row_starts).to(device)
    state_count = 2 if workload.cell == "lstm" else 1
    dtype = torch.float32 if variant.precision == "TF32" else torch.float16
    states = [
        torch.zeros(depth, variant.batch_size, workload.hidden, dtype=dtype, device=device)
        for depth in depths
        for _ in range(state_count)
    ]

    def run_step() -> None:
        block = corpus[positions % len(ids)]
        next_states: list[torch.Tensor] = []
        uses_autocast = variant.precision == "autocast"
        with torch.autocast(device, torch.float16, enabled=uses_autocast, cache_enabled=False):
            x = embedding(block[:-1])
            for index, module in enumerate(modules):
                state = tuple(states[index * state_count :][:state_count])
                x, state = module(x, state if state_count > 1 else state[0])
                next_states += state if state_count > 1 else [state]
            logits = head(x)
        loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), block[1:].flatten())
        network.zero_grad()
        loss.backward()
        with torch.no_grad():
            if network is not master:
                master_gradients = [weight.grad for weight in master_weights]
                torch._foreach_copy_(master_gradients, [weight.grad for weight in weights])
            nn.utils.clip_grad_norm_(master_weights, 1.0)
            optimizer.step()
            if network is not master:
                torch._foreach_copy_(weights, master_weights)
            torch._foreach_copy_(states, next_states)
            positions.add_(workload.seq_length)

    return _capture_graph(run_step) if device == "cuda" else run_step


def _capture_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Capture `run_step` as a CUDA graph, and return a function that replays it."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch requires a warm-up on a side stream
        for _ in range(WARM_UP_STEPS):
            run_step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    events = deque(torch.cuda.Event() for _ in range(MAX_QUEUED_STEPS))

    # The default argument keeps a reference to the tensors that the graph uses.
    def replay_step(_keep_alive: object = run_step) -> None:
        events.rotate()
        events[0].synchronize()  # bounds the queue, and never lets the GPU idle
        graph.replay()
        events[0].record()

    return replay_step
