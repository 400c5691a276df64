"""A kernel's call on random inputs, beside the same work in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.arguments import DecodeAttention


class Samples:
    """Random inputs that leave torch's generator alone."""

    def __init__(self, device: torch.device, draw: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(draw)
        self.seed = torch.tensor([0x1234_5678_9ABC + draw], device=device)

    def normal(self, dtype: torch.dtype | None, *shape: int, scale: float = 1.0) -> Any:
        """None for an operand that the variant does not have."""
        if dtype is None:
            return None
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self.device, dtype)

    def bytes(self, *shape: int) -> Tensor:
        values = torch.randint(256, shape, generator=self._generator, device="cpu")
        return values.to(self.device, torch.uint8)

    def mask(self, present: bool, *shape: int) -> Tensor | None:
        return self.normal(torch.float32, *shape) < 1 if present else None


def upstream_gradients(results: Sequence[Tensor]) -> list[Tensor]:
    """Of values that every dtype holds exactly, so that all who are compared get the same."""
    generator = torch.Generator().manual_seed(2)
    steps = [torch.randint(-128, 129, x.shape, generator=generator, device="cpu") for x in results]
    return [(step / 64).to(x) for step, x in zip(steps, results, strict=True)]


def copy_of(call: Any, in_float64: bool = False) -> Any:
    def copied(x: Tensor) -> Tensor:
        return x.double() if in_float64 and x.is_floating_point() else x.clone()

    copy = call._make(copied(x) if isinstance(x, Tensor) else x for x in call)
    if isinstance(call, DecodeAttention) and call.key is not None and call.value is None:
        return copy._replace(cached_values=copy.cached_keys[..., : call.cached_values.shape[3]])
    return copy


class Problem(NamedTuple):
    call: Any  # an op's named arguments
    with_kernel: Callable[[Any], Any]  # takes the call straight to our op, past every route
    with_torch: Callable[[Any, Any], Any]  # takes it to a module with `tk.reference`'s functions
    learned: Sequence[str] = ()  # the arguments whose gradients count too

    def solve(self, call: Any, source: Any = None) -> dict[str, Tensor]:
        """Every result and gradient by name, from `source`'s functions or else from our kernel.

        A kernel may write to a cache, so each run takes its own `copy_of` the call.
        """
        given = {name: getattr(call, name) for name in self.learned}
        leaves = {name: x.requires_grad_() for name, x in given.items() if x is not None}
        results = self.with_kernel(call) if source is None else self.with_torch(call, source)
        results = [results] if isinstance(results, Tensor) else results
        found = {f"result {index}": x.detach() for index, x in enumerate(results)}
        if leaves:
            grads = torch.autograd.grad(results, [*leaves.values()], upstream_gradients(results))
            found |= {f"gradient of {name}": x for name, x in zip(leaves, grads, strict=True)}
        return found


Trial = Callable[..., Sequence[Problem]]  # takes `Samples`, and the values that pick a variant
