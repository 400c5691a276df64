from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import weight_and_bias, weight_of
from ..engine.plain import is_dense
from .drop_in import drop_in


@drop_in
class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on the fused kernel."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_dense(input):
            return nn.LayerNorm.forward(self, input)
        return functional.layer_norm(input, self.normalized_shape, *weight_and_bias(self), self.eps)


@drop_in
class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` on the fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if not is_dense(x):
            return nn.RMSNorm.forward(self, x)
        return functional.rms_norm(x, self.normalized_shape, weight_of(self), self.eps)
