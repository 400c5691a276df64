"""One step of inference or of training on any model, and the amount of its work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..swap.calls import Call
from ..swap.twins import fresh, tensors_in


def loss_of(outputs: Any) -> Tensor:
    """A model with no loss of its own is trained to shrink its outputs."""
    found = {name: x for name, x in tensors_in(outputs) if x.requires_grad}
    if not found:
        raise ValueError("no output of the model has a gradient: is every parameter frozen?")
    if "loss" in found:
        return found["loss"].sum()
    return torch.stack([x.float().square().mean() for x in found.values()]).sum()


class Step:
    """Gradients are returned, not accumulated, since the parameters are the user's own."""

    def __init__(
        self, call: Call, train: bool = False, autocast: torch.dtype | None = None
    ) -> None:
        self.call, self._train = call, train
        self._autocast = torch.autocast(call.device.type, autocast, enabled=autocast is not None)
        inputs = (x for _, x in tensors_in(call.arguments))
        self._leaves = [x for x in (*call.model.parameters(), *inputs) if x.requires_grad]
        call.model.train(train)

    def forward(self, **changes: Any) -> Any:
        method, (args, kwargs) = getattr(self.call.model, self.call.method), fresh(self.call[2:])
        with torch.inference_mode(not self._train), self._autocast:
            outputs = method(*args, **kwargs | changes)
        torch.clear_autocast_cache()  # inside the user's own block it would outlive the step
        return outputs

    def __call__(self) -> Any:
        if not self._train:
            return self.forward()
        return torch.autograd.grad(loss_of(self.forward()), self._leaves, allow_unused=True)


class Amount(NamedTuple):
    batch: str
    items: int
    unit: str
    flops: float = 0.0  # of a forward pass, if they are counted


def _batches(call: Call) -> Iterator[Amount]:
    """Readings of the first input that can be a batch."""
    real = call.masks().get("encoder")
    for value in call.arguments.values():
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], str):
            yield Amount(str(len(value)), len(value), "texts")
        for _, x in tensors_in(value):
            sizes = " x ".join(map(str, x.shape))
            if x.dim() == 2 and x.dtype in (torch.int32, torch.int64):
                is_masked = real is not None and real.shape == x.shape
                yield Amount(sizes, int(real.sum()) if is_masked else x.numel(), "tokens")  # type: ignore[union-attr]
            elif x.dim():
                yield Amount(
                    sizes, len(x) if _is_batch_first(call.model, x) else x.size(1), "samples"
                )


def _is_batch_first(model: nn.Module, x: Tensor) -> bool:
    """torch's own layers put the length first, unless they are told otherwise."""
    is_torchs = type(model).__module__.startswith(("torch.nn.", "transformer_kernels.nn."))
    flags = (getattr(module, "batch_first", True) for module in model.modules())
    return x.dim() != 3 or not is_torchs or all(flags)


def amount_of(call: Call) -> Amount:
    return next(_batches(call), Amount("", 1, "calls"))


def new_tokens(call: Call, outputs: Any) -> int:
    """Of a call of `generate`. A decoder returns its prompt too, and the others a start token."""
    tokens = next(x for _, x in tensors_in(outputs))
    given = [x for _, x in tensors_in(call.arguments) if x.dim() == 2 and len(x) and x.numel()]
    if getattr(getattr(call.model, "config", None), "is_encoder_decoder", False):
        return tokens.numel() - len(tokens) * (call.model.main_input_name == "input_ids")
    is_echoed = given and "inputs_embeds" not in call.arguments
    return tokens.numel() - len(tokens) * (given[0].size(1) if is_echoed else 0)
