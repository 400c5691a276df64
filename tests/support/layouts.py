"""The same values, laid out in the awkward ways that real tensors are."""

import pytest
import torch


def _inside(x, buffer, view):
    """Everything around the values is NaN, so a stray read shows."""
    buffer.fill_(float("nan") if x.is_floating_point() else 1)
    return view(buffer).copy_(x)


def transposed(x):
    return x if x.dim() < 2 else x.mT.contiguous().mT


def every_other(x):
    return _inside(x, x.new_empty(*x.shape[:-1], 2 * x.shape[-1]), lambda b: b[..., ::2])


def third_of_a_buffer(x):
    width = x.shape[-1]
    return _inside(x, x.new_empty(*x.shape[:-1], 3 * width), lambda b: b[..., width : 2 * width])


def from_element_one(x):
    return _inside(x, x.new_empty(x.numel() + 1), lambda b: b[1:].view(x.shape))


def reversed_dimensions(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def at_odd_address(x):
    """As `from_pretrained` leaves the weights of a mapped checkpoint."""
    buffer = bytearray(x.numel() * x.element_size() + 19)
    odd = torch.frombuffer(buffer, dtype=x.dtype, offset=19).view(x.shape)
    odd.view(-1).view(torch.uint8).copy_(x.contiguous().view(-1).view(torch.uint8))
    return odd


def far_apart():
    """A layout for one call's 16-bit tensors, whose last rows start past element 2^31.

    They share one buffer. On a CPU, only the pages that hold a row take any memory.
    """
    buffers, used = [], 0

    def layout(x):
        nonlocal used
        if x.dim() < 2 or x.element_size() != 2:
            return x
        if not buffers:
            buffers.append(x.new_empty(2**31 + 2**24).untyped_storage())
        rows = x.movedim(-2, 0).contiguous()
        # Every tensor's rows fall on one grid, so that no two overlap.
        step = -(-(2**15) // (len(rows) - 1)) * 2**16
        spread = x.new_empty(0).set_(buffers[0], used, rows.shape, (step, *rows.stride()[1:]))
        used += rows[0].numel()
        return spread.copy_(rows).movedim(0, -2)

    return layout


LAYOUTS = [transposed, every_other, third_of_a_buffer, from_element_one, reversed_dimensions]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
