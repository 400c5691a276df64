"""TRL's trainers put a `forward` on a model that gives each token's log-probability, and no logits.

That code still runs. It tells us which positions are read, and on a CPU it runs as a copy in which
our loss's kernel stands for its tiles of torch's ops. On a GPU it has Triton kernels of its own.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ..backends.checks import KERNEL_DTYPES
from ..engine.libraries import is_unmodified
from ..engine.plain import is_dense, why_not_plain
from ..engine.redirect import is_watched
from ..engine.runtime.current import OutputsUsed, using_outputs
from ..engine.state import STATE, Note, options_of, state_of
from ..functional import autocast
from ..functional.cross_entropy import token_scores
from .method_copies import with_globals

_PACKAGE, _TILES = "trl", "_ChunkedLogProbFunction"
# Those of the release that our tests run. A head that takes others may mean something else.
_OPTIONS = (
    *("fused_lm_head", "labels", "shift_labels", "num_items_in_batch"),
    *("support_ids", "score_ids", "router_aux_loss_coef"),
)
_SCORES = ("log_probs", "entropy", "mean_logits", "is_top1")
_THEIRS = "_trl_head"  # the attribute of our wrapper that holds their function


def is_head(function: Any) -> bool:
    name = getattr(getattr(function, "__code__", None), "co_name", None)
    return name == "_fused_forward" and is_unmodified(function, _PACKAGE, decorated=False)


def head_beneath(function: Any) -> Any:
    """TRL's function if this is our wrapper of it. A decorator's copy of the attribute is not."""
    return getattr(function, _THEIRS) if _is_wrapper(function) else function


def _is_wrapper(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _is_known(head: Any) -> bool:
    return tuple(head.__kwdefaults__ or ()) == _OPTIONS


def forward_beneath(head: Any) -> Any:
    """What the head calls when it is not asked for, as in generation. None if that is not known."""
    cells = dict(zip(head.__code__.co_freevars, head.__closure__, strict=True))
    return cells["original_forward"].cell_contents if _is_known(head) else None


class _Tiles:
    """Stands for TRL's `autograd.Function` in one call. `why_theirs` tells what it has run."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self.why_theirs: str | None = None

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, temperature, _, softcap, scale, wanted, *rest = args
        *subsets, labels = rest
        dtype = autocast.autocast_dtype(hidden) or hidden.dtype
        if any(x is not None for x in subsets) or not {*wanted} <= {*_SCORES}:
            self.why_theirs = "it was asked for more than our kernel gives"
        elif not (hidden.is_cpu and is_dense(weight) and dtype in KERNEL_DTYPES and scale > 0):
            self.why_theirs = "its weight is not an ordinary tensor of 16 or 32 bits"
        if self.why_theirs:
            return self._theirs.apply(*args)
        weight, bias = weight[:labels].to(dtype), None if bias is None else bias[:labels].to(dtype)
        scores = token_scores(hidden.to(dtype), weight, bias, targets, temperature, scale, softcap)
        entropy, mean, is_top = (
            x if name in wanted else None for name, x in zip(_SCORES[1:], scores[1:], strict=True)
        )
        return scores.log_probs, entropy, None, mean, is_top, None


@functools.cache
def _takes_known_arguments(forward: Any) -> bool:
    return " ".join(inspect.signature(forward).parameters) == (
        "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping "
        "logit_scale outputs support_ids score_ids vocab_size"
    )


def _why_theirs(head: Any, model: Any) -> str | None:
    if model.device.type != "cpu":
        return "it has kernels of its own for this device"
    if is_watched():
        return "a tracer or a mode was watching"
    tiles: Any = head.__globals__.get(_TILES)
    methods = [getattr(tiles, name, None) for name in ("forward", "backward")]
    is_own = all(is_unmodified(x, _PACKAGE) for x in methods) and "apply" not in vars(tiles)
    if is_own and _is_known(head) and _takes_known_arguments(methods[0]):
        home = vars(sys.modules[tiles.__module__])
        helpers = ("_forward_tile", "_backward_tile", "_torch_transform", "_addmm_fp32")
        if all(is_unmodified(home.get(name), _PACKAGE) for name in helpers):
            return None
    return "its code is patched, or of a release that our tests have not run"


def _outputs_used(head: Any, model: Any, kwargs: dict[str, Any]) -> OutputsUsed | None:
    """The head calls the bare model itself, and scores the positions that have a label."""
    body = model.base_model
    if not _is_known(head) or why_not_plain(body, weights=False, sharding=False):
        return None
    labels = {name: kwargs.get(name) for name in ("labels", "shift_labels")}
    is_shifted = labels["shift_labels"] is not None
    reads = "tokens with shifted labels" if is_shifted else "tokens before labels"
    return OutputsUsed(root=id(body), body=id(body), reads=reads, labels=labels)


def _note(model: Any, why_theirs: str | None) -> None:
    notes, text = state_of(model).notes, "fused loss"
    if why_theirs:
        text = f"fused loss is off: TRL's head computes the loss, since {why_theirs}"
        if options_of(model).fused_loss and notes.get("loss") != (text, False):
            warnings.warn(f"fused_loss had no effect on this model. Its {text}", stacklevel=2)
    notes["loss"] = Note(text, not why_theirs)


def is_asked_for(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("fused_lm_head"))


def _wrapper_of(head: Any) -> Callable[..., Any]:
    @functools.wraps(head)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Another library's wrapper may keep this one after `restore`.
        if torch.compiler.is_compiling() or not (is_asked_for(kwargs) and STATE in vars(model)):
            return head(model, *args, **kwargs)
        run, tiles = head, _Tiles(head.__globals__.get(_TILES))
        tiles.why_theirs = _why_theirs(head, model)
        if not tiles.why_theirs:
            # Where it has kernels, it leaves out the tokens that have no label.
            run = with_globals(head, {_TILES: tiles, "_use_triton": lambda device: True})
        with using_outputs(_outputs_used(head, model, kwargs)):
            outputs = run(model, *args, **kwargs)
        _note(model, tiles.why_theirs)
        return outputs

    vars(forward).update({_THEIRS: head, "__wrapped__": head.__wrapped__})
    return forward


def adopted(forward: Any) -> Any:
    """What an accelerated model keeps when `forward` is set on it."""
    is_trls = type(forward) is MethodType and is_head(forward.__func__)
    return MethodType(_wrapper_of(forward.__func__), forward.__self__) if is_trls else forward


def released(forward: Any) -> Any:
    """Undoes `adopted`."""
    is_ours = type(forward) is MethodType and _is_wrapper(forward.__func__)
    return MethodType(head_beneath(forward.__func__), forward.__self__) if is_ours else forward
