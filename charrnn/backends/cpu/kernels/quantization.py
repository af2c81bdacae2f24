"""Emitters that convert a GEMM operand to a number format, and pack its elements into words.

A *channel* is a vector along K with one scale: a row of the left operand, or a column of the right.
Each emitter takes `channels` (n, K), which is contiguous along one of its two axes. For float32,
they only copy.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from charrnn.backends.cpu.codegen.flow import (
    Variable,
    emit_edge_branches,
    emit_loop,
    emit_vector_loop,
)
from charrnn.backends.cpu.codegen.host import LANES
from charrnn.backends.cpu.codegen.vectors import (
    FLOAT_VECTOR,
    INT_VECTOR,
    Array,
    Value,
    make_prefix_mask,
    transpose_vectors,
)
from charrnn.backends.cpu.kernels.formats import IntegerFormat, NumberFormat

_PREFETCH_DISTANCE = 8  # along K


def quantize_rows(number_format: NumberFormat, workspace: Array, channels: Array) -> None:
    """Quantize a left operand, contiguous along K, to the rows of `workspace` (1, n, words).

    It stores whole vectors, so `workspace` needs the row padding that `Buffers.get_matrix` adds.
    """
    elements_per_word = number_format.elements_per_word
    for channel in emit_loop(channels.shape[0]):
        scale = _compute_channel_scale(number_format, channels, channel)
        inverse_scale = None if scale is None else 1 / scale
        for k, mask in emit_vector_loop(channels.shape[1], elements_per_word * LANES):
            words = _encode_words(
                number_format, channels, channel, k, mask, inverse_scale, number_format.zero_point
            )
            workspace.store(words, 0, channel, k // elements_per_word)
        if scale is not None:
            scale_index = workspace.shape[2] - number_format.metadata_words
            workspace.store_scalar(scale, 0, channel, scale_index)


def quantize_and_transpose(number_format: NumberFormat, panels: Array, channels: Array) -> None:
    """Quantize a right operand, contiguous along K, to the columns of `panels` (p, words, width).

    It transposes (LANES, LANES) blocks of words in registers. The padding repeats the last channel.
    """
    elements_per_word = number_format.elements_per_word
    has_scales = number_format.metadata_words > 0
    depth = panels.shape[1] - number_format.metadata_words  # also the index of the scales' row
    for panel, lane in _emit_column_loop(panels):
        first_channel = panel * panels.shape[2] + lane
        last_channel = channels.shape[0] - 1
        if has_scales:
            for offset in emit_loop(lane.wrap(lane.coerce(LANES))):
                channel = (first_channel + offset).clamp_max(last_channel)
                scale = _compute_channel_scale(number_format, channels, channel)
                panels.store_scalar(scale, panel, depth, lane + offset)
        inverse_scales = 1 / panels.load(panel, depth, lane) if has_scales else None
        for block in emit_loop((depth + LANES - 1) // LANES):
            word = block * LANES
            k = word * elements_per_word
            mask = make_prefix_mask(channels.shape[1] - k, elements_per_word * LANES)
            rows = []
            for n in range(LANES):
                channel = (first_channel + n).clamp_max(last_channel)
                inverse_scale = None if inverse_scales is None else inverse_scales[n]
                rows.append(_encode_words(number_format, channels, channel, k, mask, inverse_scale))
            for n, column in enumerate(transpose_vectors(rows)):
                with word.builder.if_then((word + n).compare("<", depth), likely=True):
                    panels.store(column, panel, word + n, lane)
    _store_compensations(number_format, panels)


def quantize_columns(
    number_format: NumberFormat, zero_point: int, panels: Array, channels: Array
) -> None:
    """Quantize an operand, contiguous along n, to the columns of `panels` (p, words, width).

    `zero_point` is the format's for a left operand, and 0 for a right one. The padding is zero.
    """
    matrix = channels.transpose()
    depth = panels.shape[1] - number_format.metadata_words  # also the index of the scales' row
    elements_per_word = number_format.elements_per_word
    element_bits = 32 // elements_per_word

    def emit_word_loop() -> Iterator[tuple[Value, Value, Value, list[Value]]]:
        """Yield (panel, word, lane, a vector for each of the word's elements), in memory order."""
        for word in emit_loop(depth):
            rows = [word * elements_per_word + n for n in range(elements_per_word)]
            last_row = matrix.shape[0] - 1
            for panel in emit_loop(panels.shape[0]):
                first_column = panel * panels.shape[2]
                remaining_columns = matrix.shape[1] - first_column
                # An incomplete last word also takes the masked branch.
                available = remaining_columns.where(rows[-1].compare("<=", last_row), 0)
                for is_partial in emit_edge_branches(available, panels.shape[2]):
                    for vector_index in emit_loop(panels.shape[2] // LANES):
                        lane = vector_index * LANES
                        values = []
                        for row in rows:
                            count = (remaining_columns - lane).where(row.compare("<=", last_row), 0)
                            mask = make_prefix_mask(count) if is_partial else None
                            matrix.prefetch(row + _PREFETCH_DISTANCE, first_column + lane)
                            values.append(matrix.load(row, first_column + lane, mask=mask))
                        yield panel, word, lane, values

    # The scales' row holds the magnitudes first, then the inverse scales, and finally the scales.
    if isinstance(number_format, IntegerFormat):
        for panel, lane in _emit_column_loop(panels):
            panels.store(0.0, panel, depth, lane)
        for panel, _, lane, values in emit_word_loop():
            magnitude = panels.load(panel, depth, lane)
            for value in values:
                value_magnitude = number_format.compute_magnitude(value)
                magnitude = number_format.combine_magnitudes(magnitude, value_magnitude)
            panels.store(magnitude, panel, depth, lane)
        for panel, lane in _emit_column_loop(panels):
            scale = number_format.compute_scale(panels.load(panel, depth, lane))
            panels.store(1 / scale, panel, depth, lane)
    for panel, word, lane, values in emit_word_loop():
        inverse_scale = panels.load(panel, depth, lane) if number_format.metadata_words else None
        fields = (
            number_format.encode(value, inverse_scale, zero_point) << 32 - element_bits
            for value in values
        )
        words = reduce(lambda lower_fields, field: lower_fields >> element_bits ^ field, fields)
        panels.store(words.cast("bitcast", FLOAT_VECTOR), panel, word, lane)
    if number_format.metadata_words:
        for panel, lane in _emit_column_loop(panels):
            panels.store(1 / panels.load(panel, depth, lane), panel, depth, lane)
    if not zero_point:
        _store_compensations(number_format, panels)


def _compute_channel_scale(number_format: NumberFormat, channels: Array, channel: Value) -> Any:
    """Return the scale of `channels[channel]`, or None if `number_format` has no scales."""
    if not isinstance(number_format, IntegerFormat):
        return None
    lanes = 4 * LANES  # four independent accumulators hide the reduction's latency
    magnitude = Variable.from_float(channel.builder, 0.0, lanes)
    combine = number_format.combine_magnitudes
    for k, mask in emit_vector_loop(channels.shape[1], lanes):
        values = channels.with_lanes(lanes).load(channel, k, mask=mask)
        magnitude.store(combine(magnitude.load(), number_format.compute_magnitude(values)))
    return number_format.compute_scale(magnitude.load().reduce_lanes(combine))


def _encode_words(
    number_format: NumberFormat,
    channels: Array,
    channel: Value,
    k: Value,
    mask: Any,
    inverse_scale: Value | None,
    zero_point: int = 0,
) -> Value:
    """Return one vector of words that encode `channels[channel, k:]`."""
    elements_per_word = number_format.elements_per_word
    values = channels.with_lanes(elements_per_word * LANES).load(channel, k, mask=mask)
    fields = number_format.encode(values, inverse_scale, zero_point)
    return fields.pack_words(elements_per_word).cast("bitcast", FLOAT_VECTOR)


def _store_compensations(number_format: NumberFormat, panels: Array) -> None:
    """Store `-zero_point * sum(column)` after each column's scale, if there is a zero point."""
    if not number_format.zero_point:
        return
    depth = panels.shape[1] - number_format.metadata_words
    for panel, lane in _emit_column_loop(panels):
        total = Variable(lane.wrap(INT_VECTOR(None)))
        zero_points = total.load() + number_format.zero_point * 0x01010101  # in every byte
        for word in emit_loop(depth):
            words = panels.load(panel, word, lane)
            total.store(number_format.multiply_add(zero_points, words, total.load()))
        panels.store((-total.load()).cast("bitcast", FLOAT_VECTOR), panel, depth + 1, lane)


def _emit_column_loop(panels: Array) -> Iterator[tuple[Value, Value]]:
    """Yield (panel, first lane) for each vector of columns in `panels`."""
    for panel in emit_loop(panels.shape[0]):
        for vector_index in emit_loop(panels.shape[2] // LANES):
            yield panel, vector_index * LANES
