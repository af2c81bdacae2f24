"""The models in float64 NumPy: the only second implementation of the equations.

It has no backward pass. Tests differentiate it by finite differences or by the complex step.
"""

import numpy as np

_PARAMETER_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _run_cell(cell, from_input, from_state, state):
    """Return the next state (B, S * H) of the cell that is named `cell`."""
    if cell == "vanilla":
        return np.tanh(from_input + from_state)
    if cell == "gru":
        a_r, a_z, a_n = np.split(from_input, 3, 1)
        s_r, s_z, s_n = np.split(from_state, 3, 1)
        z = _sigmoid(a_z + s_z)
        return (1 - z) * np.tanh(a_n + _sigmoid(a_r + s_r) * s_n) + z * state
    i, f, g, o = np.split(from_input + from_state, 4, 1)
    c = _sigmoid(f) * np.split(state, 2, 1)[1] + _sigmoid(i) * np.tanh(g)
    return np.hstack([_sigmoid(o) * np.tanh(c), c])


def compute_log_probabilities(architecture, weights, inputs, resets, state, masks=None):
    """Return the log probabilities (T, B, V) and the final state, for `inputs` (T, B).

    `masks` maps "weights {layer}" and "outputs {layer}" to scaled dropout masks.
    """
    masks = masks or {}
    hidden = architecture.hidden
    x = weights["embedding.weight"][inputs]
    final_states = []
    for layer in range(architecture.layers):
        w_ih, w_hh, b_ih, b_hh = (weights[f"rnn.{name}_l{layer}"] for name in _PARAMETER_NAMES)
        w_hh = w_hh * masks.get(f"weights {layer}", 1)
        layer_state = state[:, layer]
        outputs = []
        for t in range(len(x)):
            layer_state = layer_state * ~resets[t, :, None]
            from_input = x[t] @ w_ih.T + b_ih
            from_state = layer_state[:, :hidden] @ w_hh.T + b_hh
            layer_state = _run_cell(architecture.cell, from_input, from_state, layer_state)
            outputs.append(layer_state[:, :hidden])
        x = np.stack(outputs) * masks.get(f"outputs {layer}", 1)
        final_states.append(layer_state)
    logits = x @ weights["head.weight"].T + weights["head.bias"]
    return _log_softmax(logits), np.stack(final_states, 1)


def compute_loss(architecture, weights, window, state, masks=None):
    """Return the mean cross-entropy over the unmasked targets of `window`, and the final state."""
    log_probs, final_state = compute_log_probabilities(
        architecture, weights, window.inputs, window.resets, state, masks
    )
    target_log_probs = np.take_along_axis(log_probs, window.targets[..., None], -1)[..., 0]
    return -target_log_probs[window.targets >= 0].mean(), final_state


def compute_sequence_log_probabilities(model, ids):
    """Return the log probabilities before each of `ids` and after the last, (len(ids) + 1, V)."""
    architecture = model.metadata.architecture
    weights = {name: tensor.astype(float) for name, tensor in model.parameters.tensors.items()}
    inputs = np.array([model.metadata.vocabulary.start_id, *ids])[:, None]
    resets = np.zeros(inputs.shape, bool)
    state_width = architecture.hidden * (2 if architecture.cell == "lstm" else 1)
    state = np.zeros((1, architecture.layers, state_width))
    log_probs, _ = compute_log_probabilities(architecture, weights, inputs, resets, state)
    return log_probs[:, 0]


def compute_nats(model, text, end=False):
    """Return the loss of each character of `text` and, if `end` is True, of the end symbol."""
    vocabulary = model.metadata.vocabulary
    ids = [vocabulary.symbols.index(c) if c in vocabulary.symbols else 0 for c in text]
    if end:
        ids.append(vocabulary.end_id)
    return -compute_sequence_log_probabilities(model, ids)[np.arange(len(ids)), ids]


def _run_layer(cell, weights, name_template, x, h=None):
    """Return one direction's outputs (T, H) for one text's inputs `x`, starting from `h` or 0."""
    w_ih, w_hh, b_ih, b_hh = (weights[name_template.format(name)] for name in _PARAMETER_NAMES)
    hidden = w_hh.shape[1]
    state = np.zeros((1, hidden)) if h is None else h[None]
    if cell == "lstm":
        state = np.hstack([state, 0 * state])
    outputs = []
    for row in x:
        from_input = (row @ w_ih.T + b_ih)[None]
        state = _run_cell(cell, from_input, state[:, :hidden] @ w_hh.T + b_hh, state)
        outputs.append(state[0, :hidden])
    return np.array(outputs)


def _attend(queries, memory):
    scores = np.exp(queries @ memory.T)
    return scores / scores.sum(1, keepdims=True) @ memory


def compute_task_log_probabilities(architecture, weights, ids, bigram_ids, decoder_inputs):
    """Return a classifier's, tagger's or translator's log probabilities for one text.

    The names in `weights` determine which of the three it is.
    """
    cell = architecture.cell
    hidden = architecture.hidden
    x = weights["embedding.weight"][ids]
    if "bigrams.weight" in weights:
        x = x + weights["bigrams.weight"][bigram_ids]
    for n in range(architecture.layers):
        outputs = [_run_layer(cell, weights, f"rnn.{{}}_l{n}", x)]
        if f"rnn.weight_hh_l{n}_reverse" in weights:
            outputs.append(_run_layer(cell, weights, f"rnn.{{}}_l{n}_reverse", x[::-1])[::-1])
        x = memory = np.hstack(outputs)
    if "query.weight" in weights:
        x = _attend(weights["query.weight"], memory)
    if "target_embedding.weight" in weights:
        h = np.append(memory[-1, :hidden], memory[0, hidden:])
        embedded = weights["target_embedding.weight"][decoder_inputs]
        x = _run_layer(cell, weights, "decoder.{}_l0", embedded, h)
    if "combine.weight" in weights:
        combined = np.hstack([_attend(x, memory), x])
        x = np.tanh(combined @ weights["combine.weight"].T + weights["combine.bias"])
    return _log_softmax(x @ weights["head.weight"].T + weights["head.bias"])


def compute_word_log_probabilities(architecture, weights, spellings, feature_ids):
    """Return a word tagger's log probabilities for one sentence.

    `spellings` has the symbol ids of each word, and `feature_ids` a row for each word.
    """
    cell = architecture.cell
    vectors = weights["features.weight"][feature_ids].sum(1)
    for vector, ids in zip(vectors, spellings, strict=True):
        x = weights["embedding.weight"][ids]
        forward_state = _run_layer(cell, weights, "rnn.{}_l0", x)[-1]
        reverse_state = _run_layer(cell, weights, "rnn.{}_l0_reverse", x[::-1])[-1]
        vector += np.append(forward_state, reverse_state)
    x = vectors
    for n in range(architecture.layers):
        outputs = [_run_layer(cell, weights, f"sentence.{{}}_l{n}", x)]
        if f"sentence.weight_hh_l{n}_reverse" in weights:
            outputs.append(_run_layer(cell, weights, f"sentence.{{}}_l{n}_reverse", x[::-1])[::-1])
        x = np.hstack(outputs)
    return _log_softmax(np.hstack([x, vectors]) @ weights["head.weight"].T + weights["head.bias"])
