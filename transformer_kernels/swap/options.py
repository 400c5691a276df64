"""What `accelerate` was asked for."""

from typing import Literal, NamedTuple

from torch import nn

from ..nn.drop_in import STATE

SkipPadding = bool | Literal["auto"]
FusedLoss = bool | Literal["always"]


class Options(NamedTuple):
    skip_padding: SkipPadding = "auto"
    fused_loss: FusedLoss = False
    cuda_graphs: bool = False


def options_of(module: nn.Module) -> Options:
    state = module.__dict__.get(STATE)
    return Options() if state is None or state.options is None else state.options
