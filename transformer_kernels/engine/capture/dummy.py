"""A module's own code, run on a copy that has no hooks and next to no weights.

The user's module is never called, so nothing that it or its hooks would do is done twice.
"""

import copy
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...backends import torch_private
from ...functional.threads import in_own_thread
from ..functions import name_of, words
from ..libraries import module_of
from ..plain import own_class
from ..state import STATE
from .names import CASTS

_RANK = 16  # of the products that stand in for a layer's own
_RANDOM = words("rand bernoulli normal_ uniform multinomial dropout rrelu gumbel")  # parts of names
_DRAWS = words("normal poisson binomial exponential_ cauchy_ geometric_")  # whole names
_MACHINERY = tuple(
    words("torch. transformers.utils. transformer_kernels. contextlib threading functools")
)
# A dummy runs under the CPU's autocast, which leaves these in 16 bits. CUDA's runs them in float32.
# The last line has those that are written in terms of the others.
_CUDA_AUTOCAST_WIDENS = words("""acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p pow
reciprocal rsqrt softplus softmax log_softmax logsumexp sum cumsum cumprod norm linalg_vector_norm
layer_norm group_norm cosine_similarity
arccos arcsin square softmin normalize linalg_norm __pow__ __rpow__ __rdiv__ __rtruediv__""")
_CUDA_AUTOCAST_WIDENS |= {"rms_norm"} if torch_private.CUDA_AUTOCAST_WIDENS_RMS_NORM else set()
_IS_DUMMY = "_is_a_dummy"


def _place_among(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The file and line of the first frame that is a model's own code, and not torch's or ours."""
    for frame, line in frames:
        if not f"{module_of(frame.f_code, frame.f_globals)}.".startswith(_MACHINERY):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def current_place() -> str:
    return _place_among(traceback.walk_stack(sys._getframe()))


def place_of(error: Exception) -> str:
    return _place_among(reversed([*traceback.walk_tb(error.__traceback__)]))


class Unfit(Exception):
    """The code cannot be planned. That showed in the child at `path`, on the line `place`."""

    def __init__(self, reason: str, path: str | None = None, place: str | None = None) -> None:
        super().__init__(reason)
        self.path = path
        # Raised outside the layer's code, it gets a place from whoever knows one.
        self.place = current_place() or None if place is None else place

    def with_place(self, default: Any = None) -> str:
        """`default` is the function to point to, if no line of it is to blame."""
        place = self.place
        if place is None and (code := getattr(inspect.unwrap(default), "__code__", None)):
            place = f"{code.co_filename}:{code.co_firstlineno}"
        return f"{self} ({place})" if place else str(self)


def undisturbed(work: Callable[[], Any]) -> Any:
    """Runs it in a thread of its own, and with no garbage collection."""
    collecting = gc.isenabled()
    gc.disable()  # or a finaliser's code might be taken for the layer's
    try:
        return in_own_thread(work)
    finally:
        gc.collect(0)  # the dummies hold copies of buffers, and lie in cycles
        if collecting:
            gc.enable()


def is_real_module(module: nn.Module) -> bool:
    """Whether it is no dummy, and a call could change it or reach a hook.

    Code may also call a module that it has just made, such as a loss.
    """
    tables: Any = (*torch_private.member_tables(module), *torch_private.own_hook_tables(module))
    return _IS_DUMMY not in vars(module) and any(
        x is not None for table in tables for x in table.values()
    )


def noise(shape: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def overlapping_noise(shape: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Rows overlap, so a matrix takes the memory of one row and one column."""
    strides = range(1, len(shape) + 1)
    count = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return noise(count, dtype, generator).as_strided(shape, tuple(strides))


class Dummies:
    """Makes the copies. `substitute` may give another module for the one at a path."""

    def __init__(
        self, substitute: Callable[[str, nn.Module], nn.Module | None], wide: bool = False
    ) -> None:
        self._substitute, self._wide = substitute, wide
        self.generator = torch.Generator().manual_seed(0)
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[str, Tensor] = {}

    def of(self, module: nn.Module, path: str = "") -> nn.Module:
        dummy = self._substitute(path, module)
        self.modules[path] = self._copy(module, path) if dummy is None else dummy
        return self.modules[path]

    def _copy(self, module: nn.Module, path: str) -> Any:
        dummy: nn.Module = object.__new__(own_class(module))
        nn.Module.__init__(dummy)
        vars(dummy)[_IS_DUMMY] = True
        prefix = f"{path}." if path else ""
        for name, x in vars(module).items():
            if isinstance(x, Tensor):
                x = self._tensor(x, prefix + name)
            elif isinstance(x, MethodType) and x.__self__ is module:
                x = MethodType(x.__func__, dummy)
            elif type(x) in (list, dict, set):
                x = copy.copy(x)
            if not (torch_private.is_bookkeeping(name) or name in (STATE, "forward")):
                vars(dummy)[name] = x
        children, *tables = torch_private.member_tables(module)
        new_children, *new_tables = torch_private.member_tables(dummy)
        for table, new in zip(tables, new_tables, strict=True):
            new |= {k: x if x is None else self._tensor(x, prefix + k) for k, x in table.items()}
        new_children |= {k: x if x is None else self.of(x, prefix + k) for k, x in children.items()}
        return dummy

    def _tensor(self, x: Tensor, path: str) -> Tensor:
        dtype = torch.float64 if self._wide and x.is_floating_point() else x.dtype
        if isinstance(x, nn.Parameter) or x.requires_grad or x.is_meta:
            made = overlapping_noise(x.shape, dtype, self.generator)
        else:
            made = x.detach().to("cpu", dtype, copy=True)
        self.tensors[path] = made
        return made


def draws_random_numbers(name: str) -> bool:
    return name in _DRAWS or any(word in name for word in _RANDOM)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Depends on every input and gives every output, as the real product does, but is cheap."""
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(f"a weight takes {weight.shape[1]} features, and gets {x.shape[-1]}")
    narrow = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    if x.dtype != weight.dtype and not narrow:
        raise RuntimeError(f"a weight is {weight.dtype}, and its input {x.dtype}")
    rank = min(_RANK, x.shape[-1])
    phases = torch.arange(1.0, x.shape[-1] * rank + 1, dtype=torch.float64).square()
    mixed = x.double() @ phases.sin().view(-1, rank) * (x.shape[-1] * rank) ** -0.5
    out = mixed @ weight[:, :rank].double().T
    out = out if bias is None else out + bias
    return out.to(torch.get_autocast_dtype("cpu") if narrow else x.dtype)


def as_product(name: str, args: Any, kwargs: Any) -> tuple[Any, Any, Any, bool] | None:
    """A projection's input, weight and bias, and whether the weight is `[in, out]`."""
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return given["input"], given["weight"], given.get("bias"), False
    if name == "addmm" and not kwargs:
        return args[1], args[2], args[0], True
    if name == "matmul" and args[1].ndim == 2:
        return args[0], args[1], None, True
    return None


class CheapOps(TorchFunctionMode):
    """Computes enough for dataflow, dtypes and a comparison. It draws no random number.

    `wide` keeps everything in float64. `on_gpu` follows CUDA's autocast where the CPU's differs.
    """

    def __init__(self, wide: bool = False, on_gpu: bool = False) -> None:
        super().__init__()
        self.is_wide, self._on_gpu = wide, on_gpu

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.compute(function, name_of(function), args, kwargs or {})

    def compute(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "addmm" and kwargs.keys() == {"alpha"}:
            args, kwargs = (args[0], args[1] * kwargs["alpha"], args[2]), {}
        if (found := as_product(name, args, kwargs)) and found[1].dim() == 2:
            x, weight, bias, transposed = found
            return _product(x, weight.T if transposed else weight, bias)
        # A factor stands for each dropout, so that its place and its rate show in the result.
        if function is F.dropout:
            rate = kwargs["p"] if kwargs["training"] else 0
            return args[0] * (1 - rate / 2) if rate else args[0]
        if name == "scaled_dot_product_attention":
            rate = args[4] if args[4:] else kwargs.get("dropout_p", 0.0)
            args = (*args[:4], *[0.0] * len(args[4:5]), *args[5:])
            kwargs = {key: x for key, x in kwargs.items() if key != "dropout_p"}
            return function(*args, **kwargs) * (1 - rate / 2)
        if draws_random_numbers(name):
            raise Unfit(f"it draws random numbers in {name}")
        if self.is_wide and getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs = kwargs | {"dtype": torch.float64}
        if name in CASTS and self.is_wide:
            result = function(*args, **kwargs)
            is_float = isinstance(result, Tensor) and result.is_floating_point()
            return args[0].double() if is_float else result
        if self._on_gpu and name in _CUDA_AUTOCAST_WIDENS and torch.is_autocast_enabled("cpu"):
            args, kwargs = tuple(map(_widened, args)), {k: _widened(x) for k, x in kwargs.items()}
        return function(*args, **kwargs)


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.half, torch.bfloat16) else x
