"""Numba kernels for bfloat16 feature maps, compiled once for this processor.

A feature map is an array of bit patterns with the shape (images, rows, columns * channels). Inner loops run
over flat slices, so they are vectorized for any number of channels. Each kernel has only one signature,
because processes that concurrently compile different signatures can corrupt Numba's cache.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Bits = NDArray[np.uint16]
Indices = NDArray[np.uint8]
Floats = NDArray[np.float32]

compile_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
compile_helper = njit(error_model="numpy", fastmath={"contract"})

ZERO = np.float32(0)
CENTER, BEFORE, AFTER, NO_INDEX = np.arange(4, dtype=np.uint8)


@compile_helper
def to_float(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@compile_helper
def to_bits(value: Any) -> Any:
    """Round `value` to the nearest bfloat16, with ties to even."""
    bits = np.float32(value).view(np.uint32)
    return np.uint16(np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@compile_kernel
def mask_nonpositive(values: Bits, signs: Bits, out: Bits) -> None:
    """Copy `values` to `out`, with 0 where `signs` <= 0. This computes both ReLU and its gradient."""
    values, signs, out = values.ravel(), signs.ravel(), out.ravel()
    for i in range(len(out)):
        value = values[i]
        out[i] = 0 if to_float(signs[i]) <= 0 else value


# A 3x3 window is separable into a pass along each row and a pass along each column. In both, an element's
# neighbors are one stride away in a flat array, and the first and last stride have only one neighbor.


@compile_helper
def _select_max(before: Bits, center: Bits, after: Bits, out: Bits, argmax: Indices) -> None:
    for i in range(len(out)):
        a, best, c = before[i], center[i], after[i]
        is_before = to_float(a) > to_float(best)
        best = a if is_before else best
        is_after = to_float(c) > to_float(best)
        out[i], argmax[i] = c if is_after else best, AFTER if is_after else BEFORE if is_before else CENTER


@compile_helper
def _max_pool_1d(x: Bits, s: int, out: Bits, argmax: Indices) -> None:
    """Pool `x` along the axis whose stride is `s`."""
    _select_max(x[:s], x[:s], x[s : 2 * s], out[:s], argmax[:s])
    _select_max(x[: -2 * s], x[s:-s], x[2 * s :], out[s:-s], argmax[s:-s])
    _select_max(x[-2 * s : -s], x[-s:], x[-s:], out[-s:], argmax[-s:])


@compile_kernel
def max_pool_3x3(x: Bits, channel_count: int, argmax: Indices, out: Bits) -> None:
    """Pool `x` at stride 1. `argmax[0]` and `argmax[1]` get the indices of the row and the column pass."""
    buffer = np.empty(x.shape[1:], np.uint16)
    for image in range(x.shape[0]):
        for row in range(x.shape[1]):
            _max_pool_1d(x[image, row], channel_count, buffer[row], argmax[0, image, row])
        _max_pool_1d(buffer.ravel(), x.shape[2], out[image].ravel(), argmax[1, image].ravel())


@compile_helper
def _gather_gradient(grad: Bits, argmax: Indices, before: int, center: int, after: int, out: Bits) -> None:
    """Sum `grad` over the windows that selected each element. At an edge, an offset equals `center`."""
    a, b, c = grad[before:], grad[center:], grad[after:]
    argmax_a, argmax_b, argmax_c = argmax[before:], argmax[center:], argmax[after:]
    index_a, index_c = NO_INDEX if before == center else AFTER, NO_INDEX if after == center else BEFORE
    for i in range(len(out)):
        u, v, w = to_float(a[i]), to_float(b[i]), to_float(c[i])
        total = (u if argmax_a[i] == index_a else ZERO) + (v if argmax_b[i] == CENTER else ZERO)
        out[i] = to_bits(total + (w if argmax_c[i] == index_c else ZERO))


@compile_helper
def _max_unpool_1d(grad: Bits, argmax: Indices, s: int, out: Bits) -> None:
    last = len(grad) - s
    for before, center, after, end in ((0, 0, s, s), (0, s, 2 * s, last), (last - s, last, last, last + s)):
        _gather_gradient(grad, argmax, before, center, after, out[center:end])


@compile_kernel
def max_unpool_3x3(grad: Bits, channel_count: int, argmax: Indices, out: Bits) -> None:
    """Write the gradient of `max_pool_3x3` to `out`."""
    buffer = np.empty(grad.shape[1:], np.uint16)
    for image in range(grad.shape[0]):
        _max_unpool_1d(grad[image].ravel(), argmax[1, image].ravel(), grad.shape[2], buffer.ravel())
        for row in range(grad.shape[1]):
            _max_unpool_1d(buffer[row], argmax[0, image, row], channel_count, out[image, row])


@compile_kernel
def sum_windows_3x3(x: Bits, channel_count: int, x_weights: Floats, y_weights: Floats, out: Bits) -> None:
    """Sum each 3x3 window. Row 0 of the horizontal and vertical weights scales inputs, and row 1 outputs."""
    height, length = x.shape[1:]
    left = np.zeros(length + 2 * channel_count, np.float32)
    center, right = left[channel_count:], left[2 * channel_count :]
    input_scale, output_scale, y_scale = x_weights[0], x_weights[1], y_weights[0]
    for image in range(x.shape[0]):
        for row in range(height):
            above, below = max(row - 1, 0), min(row + 1, height - 1)
            a, b, c, result = x[image, above], x[image, row], x[image, below], out[image, row]
            u, v, w = y_scale[above] if row else ZERO, y_scale[row], y_scale[below] if below > row else ZERO
            for i in range(length):
                center[i] = (to_float(a[i]) * u + to_float(b[i]) * v + to_float(c[i]) * w) * input_scale[i]
            weight = y_weights[1, row]
            for i in range(length):
                result[i] = to_bits((left[i] + center[i] + right[i]) * output_scale[i] * weight)


@compile_kernel
def max_pool_2x2(x: Bits, channel_count: int, argmax: Indices, out: Bits) -> None:
    """Pool `x` at stride 2. `argmax` gets the row-major index of each window's maximum."""
    for image in range(out.shape[0]):
        for row in range(out.shape[1]):
            top, bottom = x[image, 2 * row], x[image, 2 * row + 1]
            result, indices = out[image, row], argmax[image, row]
            for start in range(0, len(result), channel_count):
                j, left, right = np.uint64(start), np.uint64(2 * start), np.uint64(2 * start + channel_count)
                for i in range(np.uint64(channel_count)):
                    a, b, c, d = top[left + i], top[right + i], bottom[left + i], bottom[right + i]
                    is_b, is_d = to_float(b) > to_float(a), to_float(d) > to_float(c)
                    a, c = b if is_b else a, d if is_d else c
                    is_bottom = to_float(c) > to_float(a)
                    result[j + i], indices[j + i] = c if is_bottom else a, 2 + is_d if is_bottom else is_b


@compile_kernel
def max_unpool_2x2(grad: Bits, channel_count: int, argmax: Indices, out: Bits) -> None:
    """Write the gradient of `max_pool_2x2` to `out`."""
    for image in range(grad.shape[0]):
        for row in range(out.shape[1]):
            values, indices, result = grad[image, row // 2], argmax[image, row // 2], out[image, row]
            left_index, right_index = np.uint8(row % 2 * 2), np.uint8(row % 2 * 2 + 1)
            for start in range(0, len(values), channel_count):
                j, left, right = np.uint64(start), np.uint64(2 * start), np.uint64(2 * start + channel_count)
                for i in range(np.uint64(channel_count)):
                    value, index = values[j + i], indices[j + i]
                    result[left + i] = value if index == left_index else 0
                    result[right + i] = value if index == right_index else 0
