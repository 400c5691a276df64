"""torch.nn's own layers run the `forward` of their drop-in."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..nn import children
from ..nn.drop_in import DROP_INS
from .classes import author
from .rule import Leaf, Method, Rule

_LABELS = {
    nn.LayerNorm: "norm",
    nn.RMSNorm: "norm",
    nn.MultiheadAttention: "attention and projections",
    nn.TransformerEncoderLayer: "feed-forward, residuals and norms",
    nn.TransformerDecoderLayer: "feed-forward, residuals and norms",
    nn.TransformerEncoder: "skips padding where torch's does",
}


@dataclass(frozen=True)
class TorchLayer(Rule):
    stock: type

    @property
    def label(self) -> str:  # type: ignore[override]
        return _LABELS[self.stock]

    def leaves(self) -> list[Leaf]:
        whole_layer = self.stock in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        return [(name, children.read_linear) for name in ("linear1", "linear2") if whole_layer]

    def covers(self) -> tuple[str, ...]:
        return ("out_proj", *Rule.covers(self))

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        return DROP_INS[self.stock].forward(module, *args, **kwargs)


def match(module: nn.Module) -> TorchLayer | None:
    """Also for a subclass that keeps torch's `forward`."""
    cls = author(module)
    return TorchLayer(cls) if cls in _LABELS and not children.is_patched(cls) else None
