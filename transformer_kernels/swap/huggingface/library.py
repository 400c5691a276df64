"""Tells the library's own models, whose code the tests have seen, from their users' subclasses."""

from torch import nn
from transformers import PreTrainedModel

from ..classes import author


def is_stock_model(module: nn.Module) -> bool:
    from_library = author(module).__module__.startswith("transformers.models.")
    return isinstance(module, PreTrainedModel) and from_library
