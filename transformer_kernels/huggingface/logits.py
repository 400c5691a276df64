"""Logits that are not computed yet, so that a model's own loss code can be left as it is."""

from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from ..engine.plain import is_dense, why_not_plain
from ..engine.redirect import OwnMode
from ..functional import autocast

_LOSS_OPTIONS = ("ignore_index", "reduction", "label_smoothing")
NO_LOSS = "its code does not pass the logits straight to a cross-entropy"


class Logits:
    """`linear(hidden, weight, bias)`. Passed to `F.cross_entropy`, it becomes the fused loss.

    It has only what models use on the way there, and raises `TypeError` for the rest. A library's
    code gets it where an analysis has shown that to be enough, and other code gets `LazyLogits`.
    """

    def __init__(self, losses: list[Tensor], hidden: Tensor, weight: Tensor, bias: Any = None):
        self.losses = losses  # the fused ones, made from these logits or from any derived from them
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.dtype, self.device = hidden.dtype, hidden.device
        self.shape = torch.Size((*hidden.shape[:-1], weight.shape[0]))
        # They are `scale * product`, or with an inner scale `scale * tanh(inner_scale * product)`.
        self.scale = 1.0
        self.inner_scale: float | None = None

    def _of(self, hidden: Tensor) -> "Logits":
        new = Logits(self.losses, hidden, self.weight, self.bias)
        new.dtype, new.scale, new.inner_scale = self.dtype, self.scale, self.inner_scale
        return new

    def mul(self, factor: Any) -> "Logits":
        if not (isinstance(factor, (int, float)) and factor > 0):
            raise TypeError("the logits are multiplied")
        new = self._of(self.hidden)
        new.scale = self.scale * factor
        return new

    def div(self, divisor: Any) -> "Logits":
        return self.mul(divisor and 1 / divisor if isinstance(divisor, (int, float)) else None)

    def add(self, other: Any) -> "Logits":
        labels, is_product = self.shape[-1], self.scale == 1 and self.inner_scale is None
        is_bias = isinstance(other, Tensor) and other.shape in ((labels,), (1, labels))
        if not (is_product and is_bias):
            raise TypeError("the logits are added to")
        new = self._of(self.hidden)
        bias = other.flatten() if self.bias is None else other.flatten() + self.bias
        new.bias = bias.to(self.weight.dtype)
        new.dtype = torch.promote_types(self.dtype, other.dtype)
        return new

    def tanh(self) -> "Logits":
        if self.inner_scale is not None:
            raise TypeError("the logits are capped twice")
        new = self._of(self.hidden)
        new.scale, new.inner_scale = 1.0, self.scale
        return new

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> "Logits":
        if self.dtype == torch.float32:
            return self
        new = self._of(self.hidden)
        new.dtype = torch.float32
        return new

    def contiguous(self) -> "Logits":
        return self if self.hidden.is_contiguous() else self._of(self.hidden.contiguous())

    def view(self, *shape: Any) -> "Logits":
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            raise TypeError("the logits are reshaped")
        return self._of(self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    def __getitem__(self, index: Any) -> "Logits":
        if type(index) is Tensor and index.dtype == torch.bool and index.shape == self.shape[:-1]:
            return self._of(self.hidden[index])  # such as the tokens that are not padding
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is Ellipsis or type(part) in (slice, int) for part in parts):
            reaches_the_labels = len(parts) == len(self.shape) or Ellipsis in parts
            if not reaches_the_labels or parts[-1] == slice(None):
                return self._of(self.hidden[index])
        raise TypeError("the logits are indexed")

    __mul__, __rmul__, __truediv__, __add__, reshape = mul, mul, div, add, view

    def cross_entropy(self, target: Tensor, **given: Any) -> Tensor:
        others = [x for name, x in given.items() if name not in _LOSS_OPTIONS and x is not None]
        if others or len(self.shape) != 2 or target.dtype != torch.int64:
            raise TypeError("the loss has class weights, or not one label for each row")
        options = {name: given[name] for name in _LOSS_OPTIONS if name in given}
        options["logit_scale"] = self.scale
        if self.inner_scale is not None:
            options |= {"logit_scale": self.scale * self.inner_scale, "softcap": self.scale}
        loss = functional.linear_cross_entropy(
            self.hidden, self.weight, target, bias=self.bias, **options
        )
        self.losses.append(loss)
        return loss if autocast.is_on(loss) else loss.to(self.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.cross_entropy:
            return args[0].cross_entropy(*args[1:], **(kwargs or {}))
        if function is Tensor.add and isinstance(args[-1], Logits) and not kwargs:
            return args[1].add(args[0])  # which is how Dynamo spells `logits + bias`
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        raise TypeError(f"the logits go through {function.__name__}")


class WithheldLogits(OwnMode):
    """The product with `weight` gives `Logits`. The head keeps its class and its own code."""

    def __init__(self, weight: Tensor, owners: Container[int] = ()) -> None:
        super().__init__()
        self.weight, self.owners = weight, owners  # the ids of the modules around the head
        self.losses: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and not kwargs and args[1] is self.weight and is_dense(args[0]):
            return self.withhold(*args)
        return function(*args, **(kwargs or {}))

    def withhold(self, hidden: Tensor, *weights: Any) -> Any:
        return Logits(self.losses, *autocast.narrow(hidden, *weights))

    def is_withheld(self, x: Any) -> bool:
        return isinstance(x, Logits)

    def without_logits(self, outputs: Any) -> Any:
        """They stay among the outputs of a call that has made no loss from them."""
        if self.losses and type(outputs) in (tuple, list):
            return type(outputs)([x for x in outputs if not self.is_withheld(x)])
        if not (self.losses and isinstance(outputs, dict)):
            return outputs
        withheld = [key for key, x in outputs.items() if self.is_withheld(x)]
        if hasattr(outputs, "to_tuple"):  # transformers' outputs let no key be deleted
            return type(outputs)(**{k: None if k in withheld else x for k, x in outputs.items()})
        for key in withheld:
            del outputs[key]
        return outputs

    def finish(self) -> str | None:
        """Ends the model's call, and returns why its loss was not fused."""
        return None if self.losses else NO_LOSS


def _way_to(head: nn.Module, module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The modules from this one down to the head, by path. No list of layers is searched."""
    if module is head:
        return {path: head}
    for name, child in () if isinstance(module, nn.ModuleList) else module.named_children():
        if found := _way_to(head, child, f"{path}.{name}" if path else name):
            return {path: module} | found
    return {}


def way_to_head(model: Any) -> dict[str, nn.Module]:
    """It ends at a language model's output projection, and is empty if there is none."""
    head = model.get_output_embeddings()
    return _way_to(head, model) if isinstance(head, nn.Linear) else {}


def why_not_withheld(way: dict[str, nn.Module]) -> str | None:
    """A hook on the way from the head would see the logits. FSDP's would miss their gradient."""
    for path, module in list(way.items())[1:]:
        if reason := why_not_plain(module):
            return f"{path} {reason}"
    return None if way else "its head is not a plain nn.Linear"
