"""One step of inference or of training on any model, and the amount of its work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..verify.copies import fresh, tensors_in
from ..verify.invocation import Invocation, gradients_of, own_loss


def loss_of(outputs: Any) -> Tensor:
    """A model with no loss of its own is trained to shrink its outputs."""
    found = {name: x for name, x in tensors_in(outputs) if x.requires_grad}
    if not found:
        raise ValueError("no output of the model has a gradient: is every parameter frozen?")
    if (loss := own_loss(found)) is not None:
        return loss
    return torch.stack(
        [(x.abs() if x.is_complex() else x.float()).square().mean() for x in found.values()]
    ).sum()


class Step:
    """Gradients are returned and not accumulated, as after `zero_grad`."""

    def __init__(
        self, call: Invocation, train: bool = False, autocast: torch.dtype | None = None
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
        return gradients_of(loss_of(self.forward()), self._leaves)


class Amount(NamedTuple):
    batch: str
    items: int
    unit: str
    flops: float = 0.0  # of a forward pass, if they are counted


def _batches(call: Invocation) -> Iterator[Amount]:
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


def amount_of(call: Invocation) -> Amount:
    return next(_batches(call), Amount("", 1, "calls"))


def _prompt_length(call: Invocation) -> int:
    """How many of the tokens that `generate` returns were given to it."""
    arguments = call.arguments
    if getattr(getattr(call.model, "config", None), "is_encoder_decoder", False):
        given = arguments.get("decoder_input_ids")
        # Whisper leaves its start tokens out.
        return int(call.model.main_input_name == "input_ids") if given is None else given.size(1)
    ids = (x for k, x in tensors_in(arguments) if x.dim() == 2 and "mask" not in k)
    return next((x.size(1) for x in ids), 0)


def new_tokens(call: Invocation, outputs: Any) -> int:
    """Of a call of `generate`, less the padding after each text's end."""
    tokens = next(x for _, x in tensors_in(outputs))[:, _prompt_length(call) :]
    config: Any = call.kwargs.get("generation_config") or call.model.generation_config
    ends = call.kwargs.get("eos_token_id", config.eos_token_id)
    is_end = torch.isin(tokens.cpu(), torch.as_tensor(-1 if ends is None else ends).cpu()).long()
    return int((is_end.cumsum(1) == is_end).sum())
