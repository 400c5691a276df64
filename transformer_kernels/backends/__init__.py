"""The ops under `torch.ops.transformer_kernels`. Importing this package registers them."""

from . import cuda, extension, outputs
from .extension import ops

__all__ = ["cuda", "extension", "ops", "outputs"]
