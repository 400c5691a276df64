"""sentence-transformers' `encode` returns only what pooling reads, which is no padding."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..engine.libraries import is_trusted_module, written_in
from ..engine.plain import why_not_plain
from ..engine.runtime.current import OutputsUsed, using_outputs

_LIBRARY = "sentence_transformers."


def _is_unmodified(method: Any) -> bool:
    """Whether it is sentence-transformers' own, under no decorators but theirs and torch's."""
    if (inner := getattr(method, "__wrapped__", None)) is None:
        return written_in(method).startswith(_LIBRARY)
    home = written_in(method)
    return (home.startswith(_LIBRARY) or is_trusted_module(home)) and _is_unmodified(inner)


def _outputs_used(model: Any, arguments: dict[str, Any]) -> OutputsUsed | None:
    parts = list(model.children())
    names = [type(part).__name__ for part in parts]
    if names[:2] != ["Transformer", "Pooling"] or not {*names[2:]} <= {"Dense", "Normalize"}:
        return None
    if arguments.get("output_value", "sentence_embedding") != "sentence_embedding":
        return None
    (body,) = parts[0].children()
    if not all(_is_unmodified(type(part).forward) for part in (model, *parts)):
        return None
    if any(why_not_plain(module, weights=False) for module in (model, body, *parts)):
        return None
    outputs = getattr(parts[0], "modality_config", {}).get("text", {}).get("method_output_name")
    if outputs not in (None, "last_hidden_state"):
        return None
    body = getattr(body, "get_base_model", lambda: body)()  # beneath an adapter's wrapper
    first = "cls" in str(getattr(parts[1], "pooling_mode", "cls"))
    return OutputsUsed(
        body=id(body), reads="first token" if first else "real tokens", root=id(body)
    )


def members_for(base: Any) -> dict[str, Callable[..., Any]]:
    if not any(
        cls.__name__ == "SentenceTransformer" and cls.__module__.startswith(_LIBRARY)
        for cls in base.__mro__
    ):
        return {}

    @functools.wraps(base.encode)
    def encode(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(base.encode).parameters)[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        with using_outputs(_outputs_used(self, arguments) if _is_unmodified(base.encode) else None):
            return base.encode(self, *args, **kwargs)

    return {"encode": encode}
