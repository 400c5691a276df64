"""Every use of a private transformers API. tests/test_private_apis.py fails when one moves."""

from typing import Any

from torch import nn
from transformers.utils import output_capturing

from ...backends.torch_private import has_hooks, has_hooks_besides

GPT_ATTENTION = "_attn"  # GPT-1's method between its projections


def implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


def set_implementation(config: Any, name: str) -> None:
    """This config only: the public setter also changes its sub-configs."""
    config._attn_implementation_internal = name


def captured_outputs() -> dict[str, Any]:
    """The hidden states and attention weights that the running call is collecting, by name."""
    return output_capturing._active_collector.get() or {}


def has_foreign_hooks(
    module: nn.Module, besides: tuple[str, ...] = ("torch.distributed.fsdp",)
) -> bool:
    """Hooks other than FSDP's and the output collectors, which stay installed once used."""
    return has_hooks(module) and has_hooks_besides(module, (output_capturing.__name__, *besides))
