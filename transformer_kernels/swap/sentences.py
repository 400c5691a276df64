"""sentence-transformers' `encode` and its losses take only pooled tokens, and so no padding."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from ..backends.torch_private import has_hooks_besides
from ..engine.libraries import is_library_code, is_unmodified, module_of
from ..engine.plain import FSDP_HOOKS, why_not_plain
from ..engine.runtime.current import OutputsUsed, current, using_outputs

Method = Callable[..., Any]
_PACKAGE = "sentence_transformers"
_TRAINER = f"{_PACKAGE}.base.trainer"
_LOSSES = (f"{_PACKAGE}.base.losses.merged_forward", f"{_PACKAGE}.sentence_transformer.losses.")


def _is_unmodified(method: Any) -> bool:
    return is_unmodified(method, _PACKAGE)


def _outputs_used(model: Any) -> OutputsUsed | None:
    """For a caller that reads only the sentences' embeddings."""
    parts = list(model.children())
    names = [type(part).__name__ for part in parts]
    if names[:2] != ["Transformer", "Pooling"] or not {*names[2:]} <= {"Dense", "Normalize"}:
        return None
    (body,) = parts[0].children()
    if not all(_is_unmodified(type(part).forward) for part in (model, *parts)):
        return None
    if any(why_not_plain(module, weights=False) for module in (body, *parts)):
        return None
    outputs = getattr(parts[0], "modality_config", {}).get("text", {}).get("method_output_name")
    if outputs not in (None, "last_hidden_state"):
        return None
    body = getattr(body, "get_base_model", lambda: body)()  # beneath an adapter's wrapper
    first = "cls" in str(getattr(parts[1], "pooling_mode", "cls"))
    return OutputsUsed(
        body=id(body), reads="first token" if first else "real tokens", root=id(body)
    )


def _is_called_by_trainer(frame: FrameType | None) -> bool:
    """Whether only the library's own losses can see the features, which `forward` writes to.

    Its trainer makes them anew for each loss, so that holds if no other code is on the way there.
    A cached loss does not use `embed_columns`. Its two passes must draw the same dropout masks.
    """
    embeds_columns = False
    while frame is not None:
        code, home = frame.f_code, module_of(frame.f_code, frame.f_globals)
        if (home, code.co_name) == (_TRAINER, "compute_loss"):
            collect = frame.f_locals["self"].collect_features
            return embeds_columns and _is_unmodified(getattr(collect, "__func__", None))
        is_known = home.startswith((*_LOSSES, "accelerate."))
        if not (is_known or is_library_code(code, frame.f_globals)):
            return False
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and has_hooks_besides(owner, (FSDP_HOOKS,)):
            return False
        embeds_columns |= code.co_name == "embed_columns"
        frame = frame.f_back
    return False


def _is_sentence_transformer(base: type) -> bool:
    return any(
        cls.__name__ == "SentenceTransformer" and cls.__module__.startswith(f"{_PACKAGE}.")
        for cls in base.__mro__
    )


def around_forward(base: type, run: Method) -> Method:
    """`run` is what runs a call of `forward`."""

    def run_for_trainer(model: Any, stock: Method, args: Any, kwargs: Any) -> Any:
        if current.outputs_used or not _is_called_by_trainer(sys._getframe()):
            return run(model, stock, args, kwargs)
        with using_outputs(_outputs_used(model)):
            return run(model, stock, args, kwargs)

    return run_for_trainer if _is_sentence_transformer(base) else run


def members_for(base: Any) -> dict[str, Method]:
    if not _is_sentence_transformer(base):
        return {}
    from ..huggingface.wrappers import as_before_training

    @functools.wraps(base.encode)
    def encode(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(base.encode).parameters)[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        is_pooled = arguments.get("output_value", "sentence_embedding") == "sentence_embedding"
        is_seen = not _is_unmodified(base.encode) or why_not_plain(as_before_training(self), False)
        with using_outputs(_outputs_used(self) if is_pooled and not is_seen else None):
            return base.encode(self, *args, **kwargs)

    return {"encode": encode}
