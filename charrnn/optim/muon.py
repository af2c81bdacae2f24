"""Muon (Jordan et al., 2024): orthogonalizes an update, so its singular values are near 1."""

from functools import cache

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import Backend, Weight
from charrnn.cells.cell import Number, Numbers

# Three steps train as well as more, because the input is scaled by a tight bound on its norm.
NEWTON_SCHULZ_STEPS = 3
_A, _B, _C = 3.4445, -4.775, 2.0315  # the coefficients of p(G) = a + bG + cG²


class Muon:
    """Muon's matrix update. Its buffers are reused, so a result is valid until the next call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffers = backend.create_buffers()
        self._get_identity = cache(lambda size: backend.to_device(np.eye(size, dtype=np.float32)))

    def update_weight(self, weight: Floats, direction: Floats, rate_and_decay: Floats) -> None:
        """Decay `weight` (R, C) and subtract the orthogonalized `direction` (R, C), in place.

        `rate_and_decay` (2,) holds the rate and the decay factor. Rows are normalized, so that each
        unit's update has the same norm: the rate times the whole matrix's Frobenius norm. That
        lowered the validation loss by about 0.01 nats, in six trials of six.
        """
        update = self.orthogonalize(direction)
        row_count = len(weight)
        constants = np.empty((row_count, 4), np.float32, like=weight)  # of `_subtract_update`
        self._backend.sum_row_squares(constants[:, 0], update)
        squared_norm = self._sum_squares(update)
        for out, row in ((constants[:, 1:2], squared_norm), (constants[:, 2:], rate_and_decay)):
            self._backend.gather_rows(out, row[None], np.zeros(row_count, np.int64))  # a broadcast
        self._backend.apply_elementwise(_subtract_update, [weight, update], constants)

    def orthogonalize(self, matrix: Floats) -> Floats:
        """Return `matrix` with its singular values moved toward 1 by Newton-Schulz iteration.

        A step is X ← X p(XᵀX). Only the small Gram matrix G = XᵀX and the product of the p(G) are
        tracked, so `matrix` takes part in two matmuls in total, rather than two per step.
        """
        is_tall = matrix.shape[0] >= matrix.shape[1]
        if is_tall:
            gram = self._matmul_transposed(matrix, matrix, "gram")
        else:
            gram = self._matmul(matrix, matrix.T, "gram")
        squared_norm = self._sum_squares(gram)
        self._backend.apply_elementwise(_normalize_gram, [gram], squared_norm)
        product = factor = self._compute_polynomial(gram, "product 0")
        for step in range(1, NEWTON_SCHULZ_STEPS):
            gram = self._matmul(self._matmul(factor, gram, "intermediate"), factor, "gram")
            factor = self._compute_polynomial(gram, "factor")
            product = self._matmul(product, factor, f"product {step % 2}")
        self._backend.apply_elementwise(_normalize_matrix, [product], squared_norm)
        if is_tall:
            return self._matmul(matrix, product, "update")
        return self._matmul_transposed(product, matrix, "update")

    def _compute_polynomial(self, gram: Floats, buffer_name: str) -> Floats:
        result = self._matmul(gram, gram, buffer_name)
        self._backend.apply_elementwise(
            _sum_polynomial_terms, [result, gram, self._get_identity(len(gram))]
        )
        return result

    def _matmul(self, left: Floats, right: Floats, buffer_name: str) -> Floats:
        out = self._buffers.get_array(buffer_name, len(left), right.shape[1])
        return self._backend.matmul(out, left, Weight(right))

    def _matmul_transposed(self, left: Floats, right: Floats, buffer_name: str) -> Floats:
        out = self._buffers.get_array(buffer_name, left.shape[1], right.shape[1])
        return self._backend.matmul_transposed(out, left, right, False)

    def _sum_squares(self, matrix: Floats) -> Floats:
        """Return the squared Frobenius norm of `matrix`, as an array of shape (1,)."""
        out = np.empty(1, np.float32, like=matrix)
        return self._backend.sum_row_squares(out, matrix.reshape(1, -1))


def _sum_polynomial_terms(gram_squared: Number, gram: Number, identity: Number) -> Numbers:
    return (_A * identity + _B * gram + _C * gram_squared,)


def _bound_eigenvalues(squared_norm: Number) -> Number:
    """Return an upper bound on the Gram matrix's eigenvalues, from its squared Frobenius norm."""
    return squared_norm.sqrt() + 1e-14


def _normalize_gram(gram: Number, squared_norm: Number) -> Numbers:
    return (gram / _bound_eigenvalues(squared_norm),)


def _normalize_matrix(matrix: Number, squared_norm: Number) -> Numbers:
    return (matrix / _bound_eigenvalues(squared_norm).sqrt(),)


def _subtract_update(weight: Number, update: Number, *constants: Number) -> Numbers:
    squared_row_norm, squared_norm, rate, decay_factor = constants
    return (
        weight * decay_factor - rate * (squared_norm / (squared_row_norm + 1e-16)).sqrt() * update,
    )


def count_flops(row_count: int, column_count: int) -> int:
    """Return the floating-point operations of orthogonalizing a matrix of this shape."""
    min_size, max_size = sorted((row_count, column_count))
    return min_size * min_size * (4 * max_size + 2 * min_size * (4 * NEWTON_SCHULZ_STEPS - 3))
