"""Makes turning checkpointing off and on again leave a model as its guards last saw it.

GRPO does that around each call of `generate`. Every time, transformers makes a new function for
the layers and adds one more hook to the embedding, so no plan would outlast a step of training.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ..backends.torch_private import own_hook_tables
from ..engine.libraries import written_in
from ..engine.runtime.signature import BY_VALUE

# transformers can remove only the latest of its hooks, so from two on one stays for good.
_HOOKS_THAT_MATTER = 2


def asks_for_gradients(hook: Any) -> bool:
    """Whether it is the hook by which transformers gives a frozen embedding's result a gradient."""
    is_theirs = written_in(hook) == "transformers.modeling_utils"
    return is_theirs and hook.__code__.co_name == "make_inputs_require_grads"


@functools.lru_cache(maxsize=64)
def _checkpoint_with(**options: Any) -> Callable[..., Any]:
    return functools.partial(checkpoint, **options)


def _is_torchs_checkpoint(x: Any) -> bool:
    is_partial = type(x) is functools.partial and x.func is checkpoint and not x.args
    return is_partial and all(type(option) in BY_VALUE for option in x.keywords.values())


def _settle(module: nn.Module) -> None:
    own, hooks = vars(module), own_hook_tables(module)[0]
    own |= {
        name: _checkpoint_with(**x.keywords) for name, x in own.items() if _is_torchs_checkpoint(x)
    }
    # A hook of another kind may have replaced the result, which then needs its gradient again.
    if all(map(asks_for_gradients, hooks.values())):
        for key in [*hooks][_HOOKS_THAT_MATTER:]:
            del hooks[key]


def _enable(base: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def enable(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(base, name)(self, *args, **kwargs)
        for module in self.modules():
            _settle(module)
        return result

    return enable


def members_for(base: Any) -> dict[str, Callable[..., Any]]:
    """transformers has renamed the method, and keeps the old name as an alias of the new one."""
    name = "activation_checkpointing_enable"
    name = name if hasattr(base, name) else "gradient_checkpointing_enable"
    return {name: _enable(base, name)}
