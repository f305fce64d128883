"""Numba kernels for batch norms and depthwise convolutions, in float32 or bfloat16, on torch's threads.

A bfloat16 array holds bit patterns. Threads divide the images, and each image has its own partial sums, so
results do not depend on the thread count.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from numba.extending import overload
from numpy.typing import NDArray

from nasmith.training.cpu.kernels import ZERO, Floats, compile_helper, to_bits, to_float

Values = NDArray[Any]
ONE = np.float32(1)
FAST_MATH = {"contract", "nsz"}


def compile_parallel(function: Any) -> Callable[..., None]:
    """Compile `function` on demand for the dtype of its first argument, each with its own cache file."""

    @cache
    def get_kernel(dtype: np.dtype[Any]) -> Any:
        copy = FunctionType(function.__code__, function.__globals__)
        copy.__qualname__ = f"{function.__name__}_{dtype.name}"
        return numba.njit(copy, cache=True, parallel=True, error_model="numpy", fastmath=FAST_MATH)

    @wraps(function)
    def run_kernel(*arguments: Any) -> None:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != thread_count:  # Numba's start-up resets the shared OpenMP runtime
            torch.set_num_threads(thread_count)
        get_kernel(arguments[0].dtype)(*arguments)

    return run_kernel


def _decode(value: Any) -> Any:
    """Return an element of a feature map as float32. Only kernels can call it."""


def _encode(value: Any, array: Any) -> Any:
    """Return the float32 `value` as an element of `array`. Only kernels can call it."""


@overload(_decode)
def _implement_decode(value):  # type: ignore[no-untyped-def]  # Numba compares it with the lambdas' signature
    return (lambda value: value) if value == numba.float32 else (lambda value: to_float(value))


@overload(_encode)
def _implement_encode(value, array):  # type: ignore[no-untyped-def]
    is_float = array.dtype == numba.float32
    return (lambda value, array: value) if is_float else (lambda value, array: to_bits(value))


# The batch norm kernels take feature maps of shape (images, rows, length), where a row is a whole number of
# pixels, and per-channel coefficients that are tiled to that length. They include the activation
# z * clamp(slope * z + intercept, 0, 1), which covers the identity, ReLU and hard swish.


@compile_helper
def _activate(z: Any, slope: Any, intercept: Any) -> Any:
    gate = z * slope + intercept
    return z * (ZERO if gate < ZERO else ONE if gate > ONE else gate)


@compile_helper
def _differentiate(z: Any, slope: Any, intercept: Any) -> Any:
    gate = z * slope + intercept
    return ZERO if gate <= ZERO else ONE if gate >= ONE else gate + z * slope


@compile_parallel
def sum_moments(x: Values, center: Floats, sums: Floats) -> None:
    """Add the column sums of `x - center` and of its square to `sums`, of shape (images, 2, length)."""
    for image in prange(len(x)):
        first, second = sums[image, 0], sums[image, 1]
        for index in range(x.shape[1]):
            row = x[image, index]
            for i in range(len(row)):
                value = _decode(row[i]) - center[i]
                first[i] += value
                second[i] += value * value


@compile_parallel
def normalize(x: Values, coefficients: Floats, slope: Any, intercept: Any, out: Values) -> None:
    """Write the activation of `x * coefficients[0] + coefficients[1]` to `out`."""
    for image in prange(len(x)):
        scale, offset = coefficients[0], coefficients[1]
        for index in range(x.shape[1]):
            row, result = x[image, index], out[image, index]
            for i in range(len(row)):
                result[i] = _encode(_activate(_decode(row[i]) * scale[i] + offset[i], slope, intercept), out)


@compile_parallel
def sum_gradient_moments(
    x: Values, grad: Values, coefficients: Floats, slope: Any, intercept: Any, sums: Floats
) -> None:
    """Like `sum_moments`, for the pre-activation gradient and its product with `x - coefficients[2]`."""
    for image in prange(len(x)):
        scale, offset, mean = coefficients[0], coefficients[1], coefficients[2]
        first, second = sums[image, 0], sums[image, 1]
        for index in range(x.shape[1]):
            row, grad_row = x[image, index], grad[image, index]
            for i in range(len(row)):
                value = _decode(row[i])
                inner = _decode(grad_row[i]) * _differentiate(value * scale[i] + offset[i], slope, intercept)
                first[i] += inner
                second[i] += inner * (value - mean[i])


@compile_parallel
def compute_input_gradient(
    x: Values, grad: Values, coefficients: Floats, slope: Any, intercept: Any, out: Values
) -> None:
    """Write the gradient of `normalize` to `out`, plus `x * coefficients[2] + coefficients[3]`."""
    for image in prange(len(x)):
        scale, offset, x_scale, x_offset = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
        for index in range(x.shape[1]):
            row, grad_row, result = x[image, index], grad[image, index], out[image, index]
            for i in range(len(row)):
                value = _decode(row[i])
                inner = _decode(grad_row[i]) * _differentiate(value * scale[i] + offset[i], slope, intercept)
                result[i] = _encode(inner * scale[i] + value * x_scale[i] + x_offset[i], out)


@compile_parallel
def compute_depthwise_gradients(
    x: Values, grad: Values, weight: Floats, stride: int, grad_weights: Floats, out: Values
) -> None:
    """Write the input gradient of a depthwise convolution to `out`, and each image's weight gradient.

    `x`, `grad` and `out` are NHWC. `weight` and each of the zeroed `grad_weights` are (size, size, channels).
    """
    _, height, width, channel_count = x.shape
    size = len(weight)
    for image in prange(len(x)):
        total, grad_weight = np.empty(channel_count, np.float32), grad_weights[image]
        for row in range(height):
            for column in range(width):
                pixel, result = x[image, row, column], out[image, row, column]
                for i in range(channel_count):
                    total[i] = ZERO
                top, left = row + size // 2, column + size // 2
                for grad_row in range(
                    max(0, (top - size) // stride + 1), min(grad.shape[1], top // stride + 1)
                ):
                    end_column = min(grad.shape[2], left // stride + 1)
                    for grad_column in range(max(0, (left - size) // stride + 1), end_column):
                        tap = top - stride * grad_row, left - stride * grad_column
                        values, tap_weight, tap_sum = (
                            grad[image, grad_row, grad_column],
                            weight[tap],
                            grad_weight[tap],
                        )
                        for i in range(channel_count):
                            value = _decode(values[i])
                            total[i] += value * tap_weight[i]
                            tap_sum[i] += value * _decode(pixel[i])
                for i in range(channel_count):
                    result[i] = _encode(total[i], out)
