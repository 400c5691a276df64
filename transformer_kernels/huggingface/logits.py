"""Logits that are not computed yet, so that a model's own loss code can be left as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from ..engine.plain import is_dense
from ..engine.redirect import OwnMode
from ..functional import autocast

_LOSS_OPTIONS = ("ignore_index", "reduction", "label_smoothing")


class Logits:
    """`linear(hidden, weight, bias)`. Passed to `F.cross_entropy`, it becomes the fused loss.

    It has only what models use on the way there. A rehearsal shows whether that is enough.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, losses: list[Tensor]
    ) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.dtype, self.device = hidden.dtype, hidden.device
        self.shape = torch.Size((*hidden.shape[:-1], weight.shape[0]))
        self.losses = losses  # the fused ones, made from these logits or from any derived from them
        # They are `scale * product`, or with an inner scale `scale * tanh(inner_scale * product)`.
        self.scale = 1.0
        self.inner_scale: float | None = None

    def _of(self, hidden: Tensor) -> "Logits":
        new = Logits(hidden, self.weight, self.bias, self.losses)
        new.dtype, new.scale, new.inner_scale = self.dtype, self.scale, self.inner_scale
        return new

    def __mul__(self, factor: Any) -> "Logits":
        if not (isinstance(factor, (int, float)) and factor > 0):
            raise TypeError("the logits are multiplied")
        new = self._of(self.hidden)
        new.scale = self.scale * factor
        return new

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self.__mul__(1 / divisor)

    def tanh(self) -> "Logits":
        if self.inner_scale is not None:
            raise TypeError("the logits are capped twice")
        new = self._of(self.hidden)
        new.scale, new.inner_scale = 1.0, self.scale
        return new

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> "Logits":
        new = self._of(self.hidden)
        new.dtype = torch.float32
        return new

    def contiguous(self) -> "Logits":
        return self

    def view(self, *shape: Any) -> Any:
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            raise TypeError("the logits are reshaped")
        return self._of(self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    reshape = view

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is Ellipsis or isinstance(part, (slice, int)) for part in parts):
            reaches_the_labels = len(parts) == len(self.shape) or Ellipsis in parts
            if not reaches_the_labels or parts[-1] == slice(None):
                return self._of(self.hidden[index])
        raise TypeError("the logits are indexed")

    def __add__(self, other: Any) -> Any:
        labels = self.shape[-1]
        is_product = self.scale == 1 and self.inner_scale is None
        if not (
            is_product and isinstance(other, Tensor) and other.shape in ((labels,), (1, labels))
        ):
            raise TypeError("the logits are added to")
        bias = other.flatten() if self.bias is None else other.flatten() + self.bias
        new = Logits(self.hidden, self.weight, bias.to(self.weight.dtype), self.losses)
        new.dtype = torch.promote_types(self.dtype, other.dtype)
        return new

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.add and isinstance(args[-1], Logits) and not kwargs:
            return args[1].__add__(args[0])  # which is how Dynamo spells `logits + bias`
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is not F.cross_entropy or not _is_plain_loss(*args, **kwargs):
            raise TypeError(f"the logits go through {function.__name__}")
        logits, target = args
        options = {name: kwargs[name] for name in _LOSS_OPTIONS if name in kwargs}
        options["logit_scale"] = logits.scale
        if logits.inner_scale is not None:
            options |= {"logit_scale": logits.scale * logits.inner_scale, "softcap": logits.scale}
        loss = functional.linear_cross_entropy(
            logits.hidden, logits.weight, target, bias=logits.bias, **options
        )
        logits.losses.append(loss)
        return loss if autocast.is_on(loss) else loss.to(logits.dtype)


def _is_plain_loss(*args: Any, **kwargs: Any) -> bool:
    """One label a row, and no class weights."""
    others = [x for key, x in kwargs.items() if key not in _LOSS_OPTIONS]
    if len(args) != 2 or any(x is not None for x in others):
        return False
    logits, target = args
    return isinstance(logits, Logits) and len(logits.shape) == 2 and target.dtype == torch.int64


class WithheldLogits(OwnMode):
    """The product with `weight` gives `Logits`. The head keeps its class and its own code."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.losses: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and args[1] is self.weight and is_dense(args[0]):
            hidden, weight, bias = autocast.narrow(*args)
            return Logits(hidden, weight, bias, self.losses)
        return function(*args, **(kwargs or {}))


def without_logits(outputs: Any) -> Any:
    if type(outputs) in (tuple, list):
        return type(outputs)([x for x in outputs if not isinstance(x, Logits)])
    if not isinstance(outputs, dict):
        return outputs
    return type(outputs)(**{key: x for key, x in outputs.items() if not isinstance(x, Logits)})
