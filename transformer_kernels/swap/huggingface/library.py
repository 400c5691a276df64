"""What the tests have seen of the library: its versions, and its own models' code."""

import transformers
from packaging.version import Version
from torch import nn

from ..classes import author

if Version(transformers.__version__).release < (5, 17):
    raise ImportError(
        f"transformer_kernels needs transformers 5.17 or newer, and this is "
        f'{transformers.__version__}: pip install "transformers>=5.17"'
    )


def is_stock_model(module: nn.Module) -> bool:
    """False for a user's subclass."""
    from_library = author(module).__module__.startswith("transformers.models.")
    return isinstance(module, transformers.PreTrainedModel) and from_library


def has_cache(kwargs: dict[str, object]) -> bool:
    """By its type, since its keyword differs between versions."""
    return any(isinstance(x, transformers.Cache) for x in kwargs.values())
