"""Triton's interpreter, repaired. It leans on Triton's private API, from 3.6 on.

As shipped it computes bfloat16 on the raw bits, truncates when it rounds to bfloat16, lets any
address be read, skips assertions, cannot split a float32 product, and gives zeros for masked
lanes that a GPU would leave undefined.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

Builder, Handle = stock.InterpreterBuilder, stock.TensorHandle


def _is_bfloat16(x):
    return isinstance(x, Handle) and x.dtype.scalar == tl.bfloat16 and x.data.dtype == np.uint16


def _widen(x):
    if not _is_bfloat16(x):
        return x
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(values):
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return Handle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _through_float32(operation):
    def repaired(self, *operands):
        result = operation(self, *map(_widen, operands))
        narrow = any(map(_is_bfloat16, operands)) and result.data.dtype == np.float32
        return _round(result.data) if narrow else result

    return repaired


def _bfloat16_parts(x):
    rest = torch.from_numpy(np.array(x, dtype=np.float32))
    for _ in range(3):
        part = rest.bfloat16().float()
        yield part.double().numpy()
        rest = rest - part


def _on_tensor_cores(total, left, right):
    """They add sixteen exact products at a time, and round towards zero."""
    for k in range(0, len(right), 16):
        exact = total + left[:, k : k + 16] @ right[k : k + 16]
        total = exact.astype(np.float32)
        total = np.where(abs(total) > abs(exact), np.nextafter(total, np.float32(0)), total)
    return total


def _split_dot(a, b, start):
    """As Triton's compiler spells out bf16x6: the small products first, and `start` at the end."""
    left, right = list(_bfloat16_parts(a)), list(_bfloat16_parts(b))
    total = np.zeros_like(start)
    for i, j in ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)):
        total = _on_tensor_cores(total, left[i], right[j])
    return _on_tensor_cores(np.where(np.isnan(total), 0, total), left[0], right[0]) + start


def _dot(builder, a, b, start, precision, *options):
    """Sums in a GPU's order. NumPy's depends on the shapes, so q @ k.T and k @ q.T would differ."""
    if precision.name == "BF16x6":
        return Handle(_split_dot(a.data, b.data, start.data), tl.float32)
    left, right = (_widen(x).data.astype(np.float64) for x in (a, b))
    total, step = start.data, 1 if a.dtype.scalar == tl.float32 else 16
    for k in range(0, left.shape[-1], step):
        total = (total + left[..., k : k + step] @ right[..., k : k + step, :]).astype(np.float32)
    return Handle(total, tl.float32)


def _assert(builder, condition, message):
    assert condition.data.all(), message


def _arithmetic_repairs():
    cast = Builder.cast_impl

    def cast_impl(self, x, to):
        return _round(_widen(x).data) if to.scalar == tl.bfloat16 else cast(self, _widen(x), to)

    return {
        "cast_impl": cast_impl,
        "create_dot": _dot,
        "create_assert": _assert,
        "get_bf16": lambda self, value: _round([value]),
        **{name: _through_float32(getattr(Builder, name)) for name in ("binary_op", "create_fma")},
    }


def _tensors_in(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors_in(item)


class _Bounds:
    """Every access must fall within one of the launch's tensors."""

    def __init__(self):
        self.spans = []

    def set_arguments(self, arguments):
        self.spans = []
        for x in _tensors_in(arguments):
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            if x.numel():
                self.spans.append((x.data_ptr(), x.data_ptr() + last * x.element_size()))

    def check(self, pointers, mask, what):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not used.size:
            return
        low, high = int(used.min()), int(used.max())
        if not any(first <= low and high <= last for first, last in self.spans):
            program = stock.interpreter_builder.grid_idx
            raise IndexError(f"out-of-bounds {what} in program {program}")

    def repairs(self):
        load, store = Builder.create_masked_load, Builder.create_masked_store

        def checked_load(builder, pointers, mask, other, *rest, **options):
            self.check(pointers, mask, "load")
            if other is None and pointers.get_element_ty().is_floating():
                undefined = Handle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
                other = builder.cast_impl(undefined, pointers.get_element_ty())
            return load(builder, pointers, mask, other, *rest, **options)

        def checked_store(builder, pointers, values, mask, *rest):
            self.check(pointers, mask, "store")
            return store(builder, pointers, values, mask, *rest)

        return {"create_masked_load": checked_load, "create_masked_store": checked_store}


_interpreted = functools.cache(stock.InterpretedFunction)
_patch_tensor = stock._patch_lang_tensor


def _patch_tensor_for_numpy(tensor, scope):
    # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def interpreting():
    """Triton kernels launched in here run in the interpreter, and compile as usual afterwards."""
    bounds = _Bounds()

    def launch(kernel, *args, **kwargs):
        bounds.set_arguments((*args, *kwargs.values()))
        options = dataclasses.replace(
            stock.interpreter_builder.options,
            debug=kwargs.get("debug", False),
            sanitize_overflow=False,
            allowed_dot_input_precisions=("tf32", "ieee", "bf16x6"),
        )
        with (
            np.errstate(all="ignore"),
            mock.patch.object(stock.interpreter_builder, "options", options),
        ):
            return _interpreted(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        # Triton's own helpers see the language through another module, which needs patching too.
        ours = not function.fn.__module__.startswith("triton.")
        scope = None if ours else stock._patch_lang(function.fn)
        try:
            return _interpreted(function.fn).rewrite()(*args, **kwargs)
        finally:
            if scope:
                scope.restore()

    with (
        mock.patch.multiple(Builder, create=True, **_arithmetic_repairs(), **bounds.repairs()),
        mock.patch.multiple(JITFunction, run=launch, __call__=call),
        mock.patch.object(stock, "_patch_lang_tensor", _patch_tensor_for_numpy),
    ):
        yield
