"""Every way that we know to spoil a `torch.ops` call. Some leave it well-formed."""

import itertools
import math

import torch

from .direct_calls import SPECS, WRITTEN, arguments, letters_of

HUGE = (1 << 31, 1 << 40)
_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64),
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
)
_SCALARS = {
    bool: (False, True),
    int: (0, 1, 2, 4, 8, -1, -2, 2**31, 2**63 - 1, -(2**63)),
    float: (0.0, 1.0, -1.0, 1e-300, 1e300, math.inf, -math.inf, math.nan),
    str: ("", "GELU", "gelu\0", "half", "float64", "\u00e9" * 999),
    type(None): (torch.ones(16),),
}


def with_storage_of(x, size, transposed=False):
    """At an offset, as a view into a sharded model's flat parameter is."""
    flat = x.new_zeros(x.numel() + 16)
    view = flat[16:].view(x.shape[::-1] if transposed else x.shape)
    view = view.permute(list(range(x.dim()))[::-1]) if transposed else view
    flat.untyped_storage().resize_(size)
    return view


def _resized(x, dim, size):
    shape = [*x.shape[:dim], size, *x.shape[dim + 1 :]]
    return x.new_ones(()).expand(shape) if size in HUGE else x.new_ones(shape)


def _of_tensor(x):
    yield "None", None
    yield "a scalar", x.flatten()[0].clone()
    if x.dim():
        yield "one dimension fewer", x[0].clone()
    yield "one dimension more", x[None].clone()
    yield "many dimensions more", x[(None,) * 6].clone()
    for dim, size in enumerate(x.shape):
        for other in sorted({0, 1, size - 1, size + 1, *HUGE} - {size}):
            yield f"size {other} at {dim}", _resized(x, dim, other)
    for dtype in _DTYPES:
        yield str(dtype), x.to(dtype, copy=True)
    yield "meta", x.to("meta")
    yield "sparse", x.to_sparse()
    yield "conjugate", x.to(torch.complex64).conj()
    yield "expanded", x.flatten()[0].clone().expand(x.shape)
    yield "overlapping itself", x.clone().as_strided(x.shape, [1] * x.dim())
    yield "every other element", torch.stack([x, x], -1)[..., 1]
    yield "freed", with_storage_of(x, 0)
    yield "freed and transposed", with_storage_of(x, 0, transposed=True)
    yield "shrunk", with_storage_of(x, (x.numel() + 16) * x.itemsize - 1)
    if x.dtype in (torch.int32, torch.int64):
        bounds = torch.iinfo(x.dtype)
        yield "reversed", x.flip(0)
        count = len(x) if x.dim() else 1
        for index, value in itertools.product({0, count // 2, count - 1}, ("min", "max")):
            yield (
                f"{value} at {index}",
                x.index_fill(0, torch.tensor(index), getattr(bounds, value)),
            )


def of_one_argument(op, **base):
    """Yields the argument's name, what was done to it, and the call."""
    good = arguments(op, **base)
    for name, x in good.items():
        changes = _of_tensor(x) if torch.is_tensor(x) else [(repr(y), y) for y in _SCALARS[type(x)]]
        for label, changed in changes:
            written = {k: good[k].clone() for k in WRITTEN.get(op, ())}
            yield name, label, good | written | {name: changed}


def of_sizes(op, **base):
    """The arguments agree with each other, at sizes that are empty, one or huge."""
    letters = letters_of(op)
    changes = [{letter: size} for letter in letters for size in (0, 1, *HUGE)]
    for first, second in itertools.permutations(letters, 2):
        changes += [{first: 0, second: HUGE[1]}]
        changes += [{first: size, second: size} for size in (0, 1 << 28) if first < second]
    for sizes in changes:
        # With no dropout and few queries, other kernels run.
        options = {"dropout_p": 0.0} if sizes == {"q": 1} and "seed" in SPECS[op] else {}
        try:
            given = arguments(op, **base | sizes)
        except RuntimeError:  # torch cannot count the elements either
            continue
        yield sizes, given | options
