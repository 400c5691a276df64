"""What a generated class adds to `generate`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..engine.libraries import why_untrusted
from ..engine.plain import own_class, why_not_plain
from ..engine.runtime.current import OutputsUsed, using_outputs
from ..engine.runtime.graphs import calls as graphs
from ..engine.state import options_of
from . import private
from .decoding import loop
from .decoding.readiness import (
    OWN_STEP,
    cache_name,
    kind_of,
    note_refusal,
    readiness_of,
    why_not_call,
)
from .wrappers import as_before_training

Method = Callable[..., Any]


def members_for(base: Any) -> dict[str, Method]:
    members = {"get_compiled_call": _get_compiled_call(base)}
    if hasattr(base, "generate"):
        members["generate"] = _generate(base)
    if hasattr(base, private.SAMPLE):
        members[private.SAMPLE] = _sample(base)
    return members


def _get_compiled_call(base: Any) -> Method:
    def get_compiled_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With a static cache, `generate` would compile the model, for graphs of its own."""
        replays = options_of(self).cuda_graphs is True and not graphs.why_not(self)
        return self.__call__ if replays else base.get_compiled_call(self, *args, **kwargs)

    return get_compiled_call


def _is_seen(module: Any) -> bool:
    """Whether a user's code sees what the module returns."""
    return bool(why_not_plain(module, False) and why_not_plain(as_before_training(module), False))


def _outputs_used(model: Any, args: Any, kwargs: dict[str, Any]) -> OutputsUsed | None:
    """`generate` returns tokens alone, unless it is asked for more or runs the caller's code."""
    config = kwargs.get("generation_config") or model.generation_config
    if len(args) > 1 or kwargs.get("return_dict_in_generate", config.return_dict_in_generate):
        return None
    if any(hasattr(x, "get_seq_length") for x in kwargs.values()) or kwargs.get("custom_generate"):
        return None
    if model.generation_config.return_dict_in_generate or _is_seen(model):
        return None
    if not model.config.is_encoder_decoder:
        return OutputsUsed(root=id(model))
    for part in model.modules():
        if _is_seen(part) or why_untrusted(own_class(part).forward):
            return None
    return OutputsUsed(root=id(model), body=id(model.get_encoder()))


def _generate(base: Any) -> Method:
    @functools.wraps(base.generate)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = inspect.unwrap(base.generate).__module__ == "transformers.generation.utils"
        note_refusal(self, "it was neither greedy search nor sampling")
        with using_outputs(_outputs_used(self, args, kwargs) if stock else None):
            return base.generate(self, *args, **kwargs)

    return generate


def _sample(base: Any) -> Method:
    """transformers calls this method for greedy search and for sampling, once all is prepared."""

    @functools.wraps(getattr(base, private.SAMPLE))
    def sample(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(kwargs)
        names = ("logits_processor", "stopping_criteria", "generation_config", "streamer")
        processors, criteria, config, streamer = (given.pop(name, None) for name in names)
        reason: str | None = OWN_STEP
        if len(args) == 1 and config is not None:
            callbacks = [*processors, *criteria, streamer]
            reason = why_not_call(self, config, given.pop("synced_gpus", False), callbacks, given)
        if not reason:
            kind, readiness = kind_of(self, args[0], given), readiness_of(self)
            reason = readiness.why_not(kind, given[cache_name(given)], len(args[0]))
        if reason:
            note_refusal(self, reason)
            return getattr(base, private.SAMPLE)(self, *args, **kwargs)
        return loop.generate(
            self, readiness, kind, args[0], processors, criteria, config, streamer, given
        )

    return sample
