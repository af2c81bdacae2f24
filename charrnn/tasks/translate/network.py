"""The encoder-decoder network."""

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Resets
from charrnn.data.packing import PackedBatch
from charrnn.nn.attention import Attention
from charrnn.nn.dense import Dense
from charrnn.nn.dropout import Dropout
from charrnn.nn.embedding import Embedding
from charrnn.nn.encoder import Encoder
from charrnn.nn.stack import RecurrentStack
from charrnn.tasks.supervised.network import EncoderNetwork


class TranslatorNetwork(EncoderNetwork):
    """A one-layer decoder that starts from the encoder's final h, and may attend to its outputs.

    There is no input feeding: the attention output does not enter the next decoder step. So in
    training, attention runs once for all steps, after the decoder's loop over time.

    With D as `encoder.output_size`, E as `embedding_size`, C as `class_count` and G gates in the
    cell, the parameters besides the encoder's are:

    | Parameter | Shape |
    | `head.weight`, `head.bias` | (C, D), (C,) |
    | `target_embedding.weight` | (C, E) |
    | `decoder.weight_ih_l0`, `decoder.weight_hh_l0` | (G * D, E), (G * D, D) |
    | `decoder.bias_ih_l0`, `decoder.bias_hh_l0` | (G * D,) |
    | `combine.weight`, `combine.bias`, only if `has_attention` | (D, 2 * D), (D,) |

    A batch has T steps and B rows of K slots. The cell's state has S vectors.
    """

    def __init__(
        self, encoder: Encoder, class_count: int, embedding_size: int, has_attention: bool
    ) -> None:
        super().__init__(encoder, class_count)
        width = encoder.output_size
        # The order of these attributes fixes the parameter layout and the dropout keys.
        self.attention = Attention()
        self.dropout = Dropout()
        self.embedding = Embedding("target_embedding", class_count, embedding_size)
        self.decoder = RecurrentStack("decoder", encoder.cell, embedding_size, width, 1)
        self.combine = Dense("combine", 2 * width, width) if has_attention else None
        square_matrix_count = encoder.cell.gate_count + (2 if has_attention else 0)
        self.flops_per_token += 2 * width * width * square_matrix_count

    def encode(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Return the memory (T * B, D) and each slot's initial decoder state (K * B, 1, S * D)."""
        memory = self.encoder.encode_sequences(batch)
        initial_states = self.decoder.make_zero_state(batch.start_offsets.size)
        for columns, offsets in self._locate_final_states(batch):
            self.backend.gather_rows(initial_states[:, 0, columns], memory[:, columns], offsets)
        return memory, initial_states

    def forward(self, batch: PackedBatch) -> Floats:
        """Return the head's inputs (T * B, D) for `batch`, with teacher forcing."""
        memory, initial_states = self.encode(batch)
        batch_size = batch.inputs.shape[1]
        slot_count, _, state_size = initial_states.shape
        # The decoder's backward pass fills this buffer through `resets`.
        self._d_initial_states = self.get_zeroed_buffer("d_initial", slot_count, state_size)
        resets = Resets(
            batch.start_mask, initial_states, batch.slots, self._d_initial_states[:, None]
        )
        source_spans = batch_size, batch.step_start_offsets.ravel(), batch.step_lengths.ravel()
        state = self.decoder.make_zero_state(batch_size)
        outputs, _ = self.decode(batch.decoder_inputs.ravel(), resets, state, memory, source_spans)
        return outputs

    def decode(
        self,
        previous_ids: Ints,
        resets: Resets,
        state: Floats,
        memory: Floats,
        source_spans: tuple[int, Ints, Ints],
    ) -> tuple[Floats, Floats]:
        """Return the head's inputs (N, D) for `previous_ids` (N,), and the final decoder state.

        `previous_ids` is time-major, and `state` (rows, 1, S * D) has a row for each sequence.
        `source_spans` locates each token's source text in `memory`. It is the `batch_size`,
        `start_offsets` (N,) and `lengths` (N,) of `Attention.forward`.
        """
        outputs, state = self.decoder.forward(self.embedding.forward(previous_ids), state, resets)
        if self.combine:
            width = outputs.shape[1]
            concatenated = self.buffers.get_matrix("concatenated", len(outputs), 2 * width)
            self.attention.forward(outputs, memory, *source_spans, concatenated[:, :width])
            self.backend.gather_rows(concatenated[:, width:], outputs)
            outputs = self.dropout.apply_mask(self.combine.forward(concatenated), len(state))
        return outputs, state

    def backward(self, batch: PackedBatch, d_outputs: Floats) -> None:
        """Accumulate the gradients of all layers but the head for `d_outputs` (T * B, D)."""
        batch_size = batch.inputs.shape[1]
        width = self.encoder.output_size
        d_memory = self.get_zeroed_buffer("d_memory", batch.inputs.size, width)
        if self.combine:
            d_concatenated = self.combine.backward(self.dropout.apply_mask(d_outputs, batch_size))
            d_outputs = d_concatenated[:, width:]
            self.attention.backward(d_concatenated[:, :width], d_outputs, d_memory)
        d_embeddings, _ = self.decoder.backward(d_outputs, self.decoder.make_zero_state(batch_size))
        self.embedding.backward(d_embeddings)
        for columns, offsets in self._locate_final_states(batch):
            self.backend.scatter_add_rows(
                d_memory[:, columns], self._d_initial_states[:, columns], offsets, True
            )
        self.encoder.backward(d_memory)

    def _locate_final_states(self, batch: PackedBatch) -> list[tuple[slice, Ints]]:
        """Return, for each direction, the memory's columns and rows (K * B,) of its final h."""
        hidden_size = self.encoder.rnn.hidden_size
        # The reverse direction ends at a text's first step.
        final_offsets = (batch.last_offsets, batch.start_offsets)[
            : self.encoder.rnn.direction_count
        ]
        return [
            (slice(direction * hidden_size, (direction + 1) * hidden_size), offsets.ravel())
            for direction, offsets in enumerate(final_offsets)
        ]
