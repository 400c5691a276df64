"""Whether a model's modules treat each token alone, and so cannot tell that padding is gone."""

import functools
from typing import Any

from torch import nn

from ...backends.torch_private import named_children
from ...nn.children import is_intercepted, qualified_name
from ...nn.drop_in import stock_type
from ..classes import author
from ..rule import Method
from . import private

# Any other layer, such as one that quantises by a whole batch's range,
# could let padding reach a real token. Containers have nn.Module's forward.
_TOKEN_WISE = frozenset({nn.Linear, nn.LayerNorm, nn.Embedding, nn.Dropout, nn.Identity, nn.Module})
_TOKEN_WISE_MODULES = (
    "transformers.activations",
    "torch.nn.modules.activation",
    "peft.tuners.lora.layer",
    "peft.utils.other",
)


@functools.cache
def _is_token_wise(kind: type, forward: Method, family: str) -> bool:
    """`forward` is here to be part of the cache's key."""
    cls = author(kind)
    written_in = getattr(cls.forward, "__globals__", {}).get("__name__", "")
    if not written_in.startswith(("transformers.", cls.__module__)):
        return False  # it has been patched
    known = cls in _TOKEN_WISE or cls.__module__ == family or cls.__module__ in _TOKEN_WISE_MODULES
    return known and not issubclass(kind, nn.MultiheadAttention)


def why_padding_matters(root: nn.Module, family: str = "") -> str | None:
    """Why some module under `root` might notice that the padding is gone. It runs on each call."""
    family = family or author(root).__module__
    for name, module in named_children(root):
        # Embeddings come before the packing. Gradient checkpointing puts a hook on them.
        if module is None or name == "embeddings":
            continue
        state = module.__dict__
        if private.has_foreign_hooks(module) or "forward" in state:
            return f"{name} has hooks"
        if is_intercepted(type(module)):
            return f"{name} has a patched class"
        kind: Any = stock_type(module)
        if not _is_token_wise(kind, kind.forward, family):
            return f"{name} is a {qualified_name(author(module))}"
        if state.get("chunk_size_feed_forward"):
            return f"{name} cuts its feed-forward into chunks"
        if named_children(module) and (reason := why_padding_matters(module, family)):
            return f"{name}.{reason}"
    return None
