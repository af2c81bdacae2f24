"""Every back end, and the layers on it, against the float64 oracle.

`cpu/test_instruction_sets.py` runs this file again at other vector widths.
"""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from charrnn import rng
from charrnn.arrays import to_host
from charrnn.backends import open_backend
from charrnn.backends.base import Backend, Resets, Weight
from charrnn.backends.cpu import backend as cpu_module
from charrnn.backends.cpu.kernels.formats import BFLOAT16, FLOAT32, FORMATS, INT8, INT16
from charrnn.backends.cpu.runtime import pool
from charrnn.nn import head
from tests.support import oracle
from tests.support.networks import (
    DROPOUT_OPTIONS,
    NetworkTestCase,
    compute_matmul_variants,
    make_test_case,
    open_cpu_backend,
    parametrize_cells,
)

GUARD_VALUE = 7


def draw_dropout_masks(case: NetworkTestCase):
    """Return the masks of `DROPOUT_OPTIONS` from the NumPy back end, which all must reproduce."""
    reference = open_backend("numpy")
    step_count, batch_size = case.window.inputs.shape
    masks = {}
    for layer in range(case.architecture.layers):
        output_key, weight_key = (
            np.array([rng.derive_key(DROPOUT_OPTIONS["seed"], purpose, 0, layer)], np.uint64)
            for purpose in ("dropout", "weight drop")
        )
        output_mask = np.ones((step_count * batch_size, case.architecture.hidden), np.float32)
        reference.apply_dropout(output_mask, DROPOUT_OPTIONS["dropout"], output_key, 0, batch_size)
        masks[f"outputs {layer}"] = output_mask.reshape(step_count, batch_size, -1)
        weight_mask = np.ones_like(case.weights.tensors[f"rnn.weight_hh_l{layer}"])
        reference.apply_dropout(weight_mask, DROPOUT_OPTIONS["weight_drop"], weight_key, 0, 1)
        masks[f"weights {layer}"] = weight_mask
    return masks


def draw_operand(generator, row_count, depth, number_format):
    """Return a matrix that `number_format` holds exactly, and a perturbed one that rounds to it.

    Each row has its own scale.
    """
    row_scales = np.exp2(generator.integers(-3, 3, (row_count, 1)))
    exact = generator.standard_normal((row_count, depth))
    if number_format is BFLOAT16:
        mantissa, exponent = np.frexp(exact)
        exact = np.ldexp(np.round(mantissa * 256) / 256, exponent)
        spacing = np.ldexp(1 / 512, exponent)
    elif number_format is INT8:
        spacing = np.abs(exact).max(axis=1, keepdims=True) / 127
        exact = np.round(exact / spacing) * spacing
        spacing = spacing * (np.abs(exact) < 126.5 * spacing)  # the largest element sets the scale
    else:
        spacing = 0
    perturbed = exact + spacing * generator.uniform(-0.45, 0.45, exact.shape)
    return exact * row_scales, perturbed * row_scales


def pad_matrix(matrix, fill_value):
    """Return a copy of `matrix` with `fill_value` on all sides, and a view of its interior."""
    padded = np.full((len(matrix) + 2, matrix.shape[1] + 70), fill_value, np.float32)
    interior = padded[1:-1, 1 : matrix.shape[1] + 1]
    interior[:] = matrix
    return padded, interior


def pad_with_nan(matrix):
    """Return a view of a copy of `matrix`, where an out-of-bounds read gives NaN."""
    return pad_matrix(matrix, np.nan)[1]


def get_format_id(number_format):
    return "numpy" if number_format is None else number_format.name


@pytest.mark.parametrize("number_format", [*FORMATS, None], ids=get_format_id)
@pytest.mark.parametrize("row_count", [1, 2, 3, 4, 5, 6, 7, 13, 97, 103])
def test_matmul_of_unaligned_sizes_is_accurate_and_stays_in_bounds(row_count, number_format):
    generator = np.random.default_rng(row_count)
    backend: Backend = open_cpu_backend(number_format) if number_format else open_backend("numpy")
    for depth, column_count in [(1, 1), (5, 17), (64, 64), (263, 71), (531, 131), (1030, 33)]:
        exact_left, left = draw_operand(generator, row_count, depth, number_format)
        exact_right, right = draw_operand(generator, column_count, depth, number_format)
        left = pad_with_nan(left)
        right = pad_with_nan(right.T)
        expected = exact_left @ exact_right.T
        bias = generator.standard_normal(column_count, np.float32)
        # int16 rounds each element by up to 1 / 64,000 of its row's or column's norm.
        norms = np.outer(np.linalg.norm(exact_left, axis=1), np.linalg.norm(exact_right, axis=1))
        tolerance = 1e-6 + norms * (7e-5 if number_format is INT16 else 1e-6)
        padded_out, out = pad_matrix(np.zeros((row_count, column_count)), GUARD_VALUE)
        backend.matmul(out, left, Weight(right))
        assert (abs(out - expected) < tolerance).all()
        backend.linear(out, left, Weight(pad_with_nan(right.T)), bias)
        assert (abs(out - expected - bias) < tolerance).all()
        for call_count in (1, 2):
            backend.matmul_transposed(out, pad_with_nan(left.T), right, call_count > 1)
            assert (abs(out - call_count * expected) < call_count * tolerance).all()
        out[:] = GUARD_VALUE
        assert (padded_out == GUARD_VALUE).all()


@pytest.mark.parametrize("number_format", [INT16, INT8], ids=get_format_id)
@pytest.mark.parametrize("depth", [1, 2, 512, 1024, 20_001])
def test_integer_accumulators_do_not_overflow(number_format, depth):
    """A row's dot product with itself is the largest possible sum."""
    patterns = [np.ones(depth), *(np.arange(depth) < count for count in (1, 2, 512))]
    rows = np.array([scale * row for row in patterns for scale in (1, -1, 1e-12, -3e14, 0)])
    norms = np.linalg.norm(rows, axis=1) + 1e-15
    for out in compute_matmul_variants(open_cpu_backend(number_format), rows, rows.T):
        assert (abs(out - rows @ rows.T) < 5e-3 * np.outer(norms, norms)).all()


@pytest.mark.parametrize("number_format", [FLOAT32, BFLOAT16, INT16], ids=get_format_id)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_training_formats_propagate_non_finite_values(number_format, value):
    """The training loop relies on this to detect divergence."""
    left = np.ones((9, 70))
    right = np.ones((70, 9))
    left[2, 33] = right[69, 4] = value
    for out in compute_matmul_variants(open_cpu_backend(number_format), left, right):
        assert_array_equal(np.isfinite(out), np.isfinite(left @ right))


@pytest.mark.parametrize("number_format", FORMATS, ids=get_format_id)
def test_matmul_row_is_independent_of_other_rows(number_format):
    left, right = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    expected = compute_matmul_variants(open_cpu_backend(number_format), left, right)
    for row_count in range(1, 8):
        actual = compute_matmul_variants(open_cpu_backend(number_format), left[:row_count], right)
        # Only `matmul` and `linear`, which sampling and scoring use, need this.
        assert_array_equal(actual[::2], expected[::2, :row_count])


def compute_tanh_and_exp(x, y):
    return x.tanh(), y.exp()


def test_tanh_and_exp_are_accurate_and_propagate_nan(backend: Backend):
    x = np.append(np.linspace(-12, 12, 400_001), [1e30, -np.inf, 1e-20, np.nan]).astype(np.float32)
    y = np.append(np.linspace(-80, 88, len(x) - 1), np.nan).astype(np.float32)
    tanh_x = x.copy()
    exp_y = y.copy()
    backend.apply_elementwise(compute_tanh_and_exp, [tanh_x, exp_y])
    assert_allclose(tanh_x, np.tanh(x.astype(float)), rtol=4e-7)
    assert np.nanmax(np.abs(tanh_x)) == 1
    assert_allclose(exp_y, np.exp(y.astype(float)), rtol=3e-7)


def test_dropout_preserves_mean_and_is_uncorrelated(backend: Backend):
    values = np.ones((2000, 203), np.float32)
    backend.apply_dropout(values, 0.3, np.array([5], np.uint64), 0, 40)
    assert_allclose(np.unique(values), [0, 1 / 0.7], rtol=1e-6)
    assert values.mean() == pytest.approx(1, abs=0.004)
    for vectors, max_correlation in ((values.T, 0.12), (values[:200], 0.35)):
        assert np.abs(np.triu(np.corrcoef(vectors), 1)).max() < max_correlation


@cache
def compute_oracle_results(cell, sizes, has_dropout):
    """Return the loss, the final state, and (slice, direction, slope) for each tensor.

    A slope is the loss's central difference along a random direction in that tensor.
    """
    case = make_test_case(cell, *sizes)
    weights = case.weights.flat.astype(float)
    masks = draw_dropout_masks(case) if has_dropout else {}
    generator = np.random.default_rng(3)
    slopes = []
    for tensor_slice in case.weights.slices.values():
        direction = np.zeros_like(weights)
        direction[tensor_slice] = generator.standard_normal(direction[tensor_slice].shape)
        loss_plus, _ = case.compute_oracle_loss(weights + 1e-6 * direction, masks)
        loss_minus, _ = case.compute_oracle_loss(weights - 1e-6 * direction, masks)
        slope = (loss_plus - loss_minus) / 2e-6
        slopes.append((tensor_slice, direction[tensor_slice].copy(), slope))
    return *case.compute_oracle_loss(weights, masks), slopes


@parametrize_cells
@pytest.mark.parametrize(
    "sizes",  # layers, hidden, embedding, symbol_count, step_count, batch_size
    [
        (1, 1, 1, 2, 1, 1),
        (2, 19, 7, 11, 5, 13),
        (3, 67, 5, 131, 3, 2),
        (1, 32, 16, 64, 4, 6),
        (2, 131, 9, 7, 2, 101),
    ],
)
@pytest.mark.parametrize("dropout_options", [{}, DROPOUT_OPTIONS], ids=["plain", "dropout"])
def test_loss_state_and_gradients_match_oracle(backend, cell, sizes, dropout_options):
    result = make_test_case(cell, *sizes).run_step(backend, **dropout_options)
    expected_loss, expected_state, slopes = compute_oracle_results(
        cell, sizes, bool(dropout_options)
    )
    assert result.loss == pytest.approx(expected_loss, rel=2e-6)
    assert_allclose(result.state, expected_state, atol=5e-6)
    assert np.isfinite(result.gradient.flat).all()
    for tensor_slice, direction, expected_slope in slopes:
        slope = result.gradient.flat[tensor_slice] @ direction
        assert slope == pytest.approx(expected_slope, rel=1e-4, abs=1e-6)


@parametrize_cells
def test_final_state_gradient_propagates_to_initial_state(backend, cell):
    case = make_test_case(cell, 2, 5, 2, 5, 4, 3)
    weights = {name: Weight(tensor) for name, tensor in case.weights.tensors.items()}
    network = case.make_network().bind(backend, weights, {})
    inputs, _, resets = case.window
    outputs, _ = network.forward(inputs, Resets(resets), case.state)
    d_final_state = np.random.default_rng(0).standard_normal(case.state.shape, np.float32)
    _, d_initial_state = network.encoder.rnn.backward(np.zeros_like(outputs), d_final_state)
    expected = []
    for complex_step in 1e-20j * np.eye(case.state.size).reshape(-1, *case.state.shape):
        _, final_state = oracle.compute_log_probabilities(
            case.architecture, case.weights.tensors, inputs, resets, case.state + complex_step
        )
        expected.append((final_state.imag * d_final_state).sum() * 1e20)
    assert np.any(expected)
    assert_allclose(to_host(d_initial_state).ravel(), expected, rtol=1e-4, atol=1e-6)


@parametrize_cells
@pytest.mark.parametrize(("number_format", "tolerance"), [(BFLOAT16, 0.01), (INT16, 0.002)])
def test_low_precision_gradient_is_within_rounding_error(cell, number_format, tolerance):
    case = make_test_case(cell, 2, 131, 9, 7, 4, 101)
    exact = case.run_step(open_cpu_backend(FLOAT32))
    rounded = case.run_step(open_cpu_backend(number_format))
    assert rounded.loss == pytest.approx(exact.loss, rel=3e-4)
    for name, tensor in exact.gradient.tensors.items():
        error = np.linalg.norm(rounded.gradient.tensors[name] - tensor)
        assert 0 < error < tolerance * np.linalg.norm(tensor)


@parametrize_cells
def test_every_partial_derivative_matches_complex_step(backend, cell):
    case = make_test_case(cell, 2, 3, 2, 5, 4, 3)
    perturbed_weights = case.weights.flat + 1e-20j * np.eye(len(case.weights.flat))
    expected = [case.compute_oracle_loss(weights)[0].imag * 1e20 for weights in perturbed_weights]
    assert_allclose(case.run_step(backend).gradient.flat, expected, rtol=1e-4, atol=1e-7)


@parametrize_cells
@pytest.mark.parametrize(("thread_count", "batch_size"), [(1, 13), (2, 13), (5, 13), (3, 1)])
def test_sharding_preserves_dropout_masks_and_gradient(cell, thread_count, batch_size, monkeypatch):
    case = make_test_case(cell, batch_size=batch_size)
    expected = case.run_step(open_cpu_backend(), 9, **DROPOUT_OPTIONS)
    monkeypatch.setattr(pool, "MIN_FLOPS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_module, "MICRO_BATCH_BYTES", 1)
    monkeypatch.setattr(cpu_module, "MIN_MICRO_BATCH_ROWS", 3)
    backend: Backend = open_cpu_backend(FLOAT32, thread_count)
    with backend:
        actual = case.run_step(backend, 9, **DROPOUT_OPTIONS)
        assert len(backend.plan_shards(batch_size, 9, 9, 9)) == min(thread_count, batch_size)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-6)
    assert actual.gradient_norm == pytest.approx(np.linalg.norm(expected.gradient.flat), rel=1e-5)
    assert_array_equal(actual.state, expected.state)
    assert_allclose(actual.gradient.flat, expected.gradient.flat, atol=1e-6)


@parametrize_cells
def test_splitting_window_preserves_final_state(backend: Backend, cell):
    case = make_test_case(cell, step_count=9)
    state = case.state
    for time_slice in (slice(4), slice(4, None)):
        state = (
            case._replace(window=case.window.select(time_slice), state=state)
            .run_step(backend)
            .state
        )
    # On the other back ends, the summation order depends on the shape of a matmul.
    tolerance = 0 if backend.name == "cpu" else 1e-6
    assert_allclose(state, case.run_step(backend).state, rtol=0, atol=tolerance)


def test_blocked_head_gives_same_loss_and_gradient(backend, monkeypatch):
    expected = make_test_case("gru").run_step(backend)
    monkeypatch.setattr(head, "MAX_LOGITS_PER_CHUNK", 100)
    actual = make_test_case("gru").run_step(backend)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-7)
    assert_allclose(actual.gradient.flat, expected.gradient.flat, atol=1e-6)
