"""The activations on float32 blocks, with the fits of csrc/cpu/simd/functions.h."""

import triton
import triton.language as tl

from .scores import LOG2E

# (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the constants of the usual formula.
_TANH_LINEAR = tl.constexpr(1.59576912)
_TANH_CUBIC = tl.constexpr(0.0713548163)
_QUICK_SLOPE = tl.constexpr(1.702)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp2(x * -LOG2E))


@triton.jit
def _normal_cdf(x):
    """(1 + erf(x / sqrt 2)) / 2 to 4e-8, in under half of erf's instructions."""
    t = tl.abs(x)
    fit = ((-1.3636155e-06 * t + 2.26337671e-05) * t - 0.000111457399) * t - 0.000303772894
    fit = (((fit * t + 0.00726029293) * t - 0.0526150702) * t - 0.459175817) * t - 1.15110803
    tail = tl.exp2(fit * t - 1)
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit
def swish_with_slope(x, alpha):
    s = _sigmoid(x * alpha)
    return x * s, s + x * s * (1 - s) * alpha


@triton.jit
def activate_with_slope(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        cdf = _normal_cdf(x)
        y, slope = x * cdf, cdf + x * 0.39894228 * tl.exp2(x * x * (-0.5 * LOG2E))
    elif ACTIVATION == "gelu_tanh":
        s = _sigmoid(x * (_TANH_LINEAR + _TANH_CUBIC * x * x))
        y, slope = x * s, s + x * s * (1 - s) * (_TANH_LINEAR + 3 * _TANH_CUBIC * x * x)
    elif ACTIVATION == "relu":
        y, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)  # y keeps NaN
    elif ACTIVATION == "relu_squared":
        y, slope = tl.where(x < 0, 0.0, x * x), tl.where(x <= 0, 0.0, 2 * x)
    elif ACTIVATION == "quick_gelu":
        y, slope = swish_with_slope(x, _QUICK_SLOPE)
    else:
        s = _sigmoid(x)
        y, slope = x * s, s + x * s * (1 - s)
    return y, slope


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The compiler drops the unused slope."""
    return activate_with_slope(x, ACTIVATION)[0]


@triton.jit
def times_slope(grad, slope, ACTIVATION: tl.constexpr):
    """Where ReLU is off it passes nothing back, not even a NaN, as in torch."""
    if ACTIVATION == "relu":
        result = tl.where(slope == 0, 0.0, grad)
    elif ACTIVATION == "relu_squared":
        result = tl.where(slope == 0, 0.0, grad * slope)
    else:
        result = grad * slope
    return result
