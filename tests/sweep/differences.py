"""Finds the first tensor in which an accelerated model's results differ from stock's."""

import torch

# Each is a share of the tensor's largest value.
_TOLERANCE = 5e-4
_SHARP_TOLERANCE = 2e-4
_TOLERANCE_IN_16_BITS = 1e-2
# Rounding decides on which side of a ReLU or a maximum a value falls, and one term of a
# gradient comes or goes with it.
_ROOM_FOR_GRADIENTS = 20


def _is_gradient(name):
    return name.startswith("gradient")


def _form(tensor):
    return "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _finite(tensor):
    """NaN, infinities and a mask's fill stay comparable, and do not drown the other values."""
    return tensor.double().nan_to_num(7, posinf=8, neginf=-9).clamp(-1e4, 1e4)


def _different_form(ours, stock):
    for name in stock | ours:
        if _form(ours.get(name)) != _form(stock.get(name)):
            return f"{name} is {_form(ours.get(name))}, and in stock {_form(stock.get(name))}"
    return None


def _sizes(stock):
    sizes = {name: float(_finite(x).abs().max()) for name, x in stock.items() if x.numel()}
    # Some gradients are nothing but rounding noise, as that of a key's bias is.
    noise = 1e-2 * max((x for name, x in sizes.items() if _is_gradient(name)), default=0)
    return {name: max(x, noise if _is_gradient(name) else 0, 1e-6) for name, x in sizes.items()}


def _too_large(name, error, allowed):
    return f"{name} errs by {error:.2g} of its size, where {allowed:.2g} is allowed"


def in_float32(ours, stock, sharp=False):
    """A sentence, or None if they agree. If `sharp`, gradients get no more room than outputs."""
    if fault := _different_form(ours, stock):
        return fault
    for name, size in _sizes(stock).items():
        if not stock[name].is_floating_point() and not stock[name].is_complex():
            if not torch.equal(ours[name], stock[name]):
                return f"{name} differs in {int((ours[name] != stock[name]).sum())} places"
            continue
        error = float((_finite(ours[name]) - _finite(stock[name])).abs().max()) / size
        room = _ROOM_FOR_GRADIENTS if _is_gradient(name) else 1
        allowed = _SHARP_TOLERANCE if sharp else room * _TOLERANCE
        if error > allowed:
            return _too_large(name, error, allowed)
    return None


def in_16_bits(ours, stock, exact):
    """Our mean error may be a few times stock's. `exact` is the same call's result in float32."""
    if fault := _different_form(ours, stock):
        return fault
    for name, size in _sizes(stock).items():
        has_yardstick = name in exact and exact[name].shape == stock[name].shape
        # The error of a single number is luck.
        if not has_yardstick or (_is_gradient(name) and stock[name].numel() == 1):
            continue
        error, stock_error = (
            float((_finite(side[name]) - _finite(exact[name])).abs().mean()) / size
            for side in (ours, stock)
        )
        room = _ROOM_FOR_GRADIENTS if _is_gradient(name) else 1
        allowed = 4 * stock_error + room * _TOLERANCE_IN_16_BITS
        if error > allowed:
            return _too_large(name, error, allowed)
    return None
