"""charrnn's classifier, tagger and translator in PyTorch, as a test oracle and a baseline."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

MODULE_TYPES = {"lstm": nn.LSTM, "gru": nn.GRU, "vanilla": nn.RNN}


def from_tensors(tensors: Mapping[str, np.ndarray], cell: str, dropout: float = 0.0) -> nn.Module:
    """Build a network whose layers and weights are those in a model file's `tensors`."""
    network = Network()
    state_dict = {
        key: torch.tensor(array)
        for key, array in tensors.items()
        if not key.startswith(("ngrams.", "inputs.", "calibration."))
    }
    for name in dict.fromkeys(key.split(".")[0] for key in state_dict):
        if name in ("rnn", "decoder"):
            input_size = state_dict[f"{name}.weight_ih_l0"].shape[1]
            hidden_size = state_dict[f"{name}.weight_hh_l0"].shape[1]
            matrix_count = sum(key.startswith(f"{name}.weight_hh") for key in state_dict)
            is_bidirectional = f"{name}.weight_hh_l0_reverse" in state_dict
            layer_count = matrix_count // 2 if is_bidirectional else matrix_count
            layer = MODULE_TYPES[cell](
                input_size,
                hidden_size,
                layer_count,
                bidirectional=is_bidirectional,
                dropout=dropout if layer_count > 1 else 0.0,
            )
        elif name in ("head", "combine"):
            output_size, input_size = state_dict[f"{name}.weight"].shape
            layer = nn.Linear(input_size, output_size)
        else:
            layer = nn.Embedding(*state_dict[f"{name}.weight"].shape)
        network.add_module(name, layer)
    network.load_state_dict(state_dict)
    network.dropout = nn.Dropout(dropout)
    return network


def compute_attention(queries: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Return dot-product attention (Q, B, D) of `queries` (Q, B, D) over `memory` (T, B, D)."""
    memory = memory.transpose(0, 1)
    weights = (queries.transpose(0, 1) @ memory.transpose(1, 2)).softmax(-1)
    return (weights @ memory).transpose(0, 1)


class Network(nn.Module):
    """Any of the three tasks' networks, depending on the submodules that `from_tensors` adds."""

    def forward(
        self, ids: torch.Tensor, bigram_ids: torch.Tensor, decoder_input_ids: torch.Tensor
    ) -> torch.Tensor:
        """Return the logits for `ids` (T, B), a batch of texts of equal length."""
        x = self.embedding(ids)
        if hasattr(self, "bigrams"):
            x = self.dropout(x + self.bigrams(bigram_ids))
        outputs = memory = self.dropout(self.rnn(x)[0])
        if hasattr(self, "query"):
            outputs = compute_attention(self.query.weight.expand(1, ids.shape[1], -1), memory)
        if hasattr(self, "decoder"):
            hidden_size = self.rnn.hidden_size
            h = torch.cat([memory[-1:, :, :hidden_size], memory[:1, :, hidden_size:]], -1)
            state = (h, torch.zeros_like(h)) if isinstance(self.decoder, nn.LSTM) else h
            outputs = self.dropout(self.decoder(self.target_embedding(decoder_input_ids), state)[0])
        if hasattr(self, "combine"):
            context = compute_attention(outputs, memory)
            outputs = self.dropout(self.combine(torch.cat([context, outputs], -1)).tanh())
        return self.head(outputs)
