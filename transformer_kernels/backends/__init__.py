"""The ops under `torch.ops.transformer_kernels`. Importing this package registers them."""

from . import cross_entropy, cuda, extension, outputs
from .extension import ops

__all__ = ["cross_entropy", "cuda", "extension", "ops", "outputs"]
