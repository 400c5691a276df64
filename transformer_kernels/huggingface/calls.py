"""One running call of a whole model: its masks, and whether its stacks skip their padding."""

from typing import Any

import torch
from torch import Tensor, nn

from ..engine.ir.masks import Mask
from ..engine.ir.packing import Packing, Padding
from ..engine.runtime.current import OutputsUsed, current
from ..engine.runtime.entry import LayerRunner
from ..engine.state import Note, options_of, state_of
from . import private
from .analysis import ModelPlan, Stack
from .bound_model import BoundModel
from .light_masks import RowMask, handed_masks
from .logits import WithheldLogits
from .reads import READS

_EXACT_CACHES = ("DynamicCache", "EncoderDecoderCache")  # a quantised one mixes tokens
_NO_STACK: tuple[Stack, list[nn.Module]] = Stack(()), []


class ModelCall(LayerRunner):
    """Without a bound model, as under `torch.compile`, no padding is skipped."""

    def __init__(
        self,
        model: Any,
        plan: ModelPlan,
        bound: BoundModel | None,
        arguments: dict[str, Any],
        outer: "ModelCall | None" = None,
        withheld: WithheldLogits | None = None,
    ) -> None:
        self.plan, self.has_light_masks = plan, plan.why_dense is None
        self.is_unwatched = plan.is_unwatched
        self.withheld: Any = withheld or (outer and outer.withheld)
        self.head_owners = self.withheld.owners if self.withheld else ()
        self.trace: Any = None  # of a step of generation, while that is being made
        self._model, self._bound, self._arguments, self._outer = model, bound, arguments, outer
        self._stacks, self._option = bound.stacks if bound else {}, options_of(model).skip_padding
        self._body: Any = None  # the innermost model that is running
        self._paddings: list[tuple[Any, Padding]] = []
        self._packings: dict[int, Packing | None] = {}  # by the body's id

    def covers(self, model: nn.Module) -> bool:
        """Where the analysis of the whole gave nothing, an inner model has its own."""
        return self.has_light_masks and (self._bound is None or id(model) in self._stacks)

    def run_body(self, body: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        """Runs the model, or one inside it that this call covers."""
        outer, before = current.call, (self._body, self.row_mask)
        if outer is not None:
            outer.unchanged = None
        current.call, self._body, self.row_mask = self, body, None
        self.unchanged = set() if self.plan.is_unwatched else None
        try:
            if not torch.compiler.is_compiling():
                self._enter(body)
                for mask in handed_masks(kwargs):
                    self.on_own_mask(mask)
            return forward(body, *args, **kwargs)
        finally:
            current.call, self.unchanged = outer, None
            self._body, self.row_mask = before

    def _enter(self, body: Any) -> None:
        notes, given = state_of(body).notes, self._arguments.get("attention_mask")
        if self.has_light_masks:
            notes.pop("masks", None)
        else:
            text = f"nothing is skipped in its own code, since {self.plan.why_dense}"
            notes["masks"] = Note(text, False)
            notes.pop("padding", None)
        stack, layers = self._stacks.get(id(body), _NO_STACK)
        if not layers or given is None:
            return
        if stack.makes_row:
            # A checkpoint's second run would get the row again, and not what stands for it.
            reruns = any(vars(x).get("gradient_checkpointing") for x in layers)
            if reruns or given.is_floating_point():
                self._note("it makes its own mask, which is of floats or goes into a checkpoint")
            else:
                self.row_mask = RowMask(self.padding_of(given, given != 0), self.on_own_mask)
        elif stack.obstacle:
            self._note(stack.obstacle)

    def _note(self, why_padded: str) -> None:
        state_of(self._body).notes["padding"] = Note(f"padding is computed: {why_padded}", False)

    def padding_of(self, given: Any, real: Tensor) -> Padding:
        """One for all the masks that come from a tensor, so that it is fetched once."""
        for source, padding in self._paddings:
            if source is given and padding.real.shape == real.shape:
                return padding
        self._paddings.append((given, Padding(real)))
        return self._paddings[-1][1]

    def on_own_mask(self, mask: Mask) -> None:
        """Decides, before a stack's first layer runs, what of its work can be skipped."""
        stack, layers = self._stacks.get(id(self._body), _NO_STACK)
        is_square = not mask.band.bottom_right
        # After `generate`, the note is still the prompt's.
        if not layers or (mask.queries == 1 and not is_square):
            return
        if is_square and not private.is_collecting():
            mask.last_layer = id(layers[-1])
            mask.first_tokens = stack.first_tokens and self._option == "auto"
        if mask.padding is None:
            state_of(self._body).notes.pop("padding", None)
            return
        if id(self._body) not in self._packings:
            packing, reason = self._packing(stack, mask, is_square)
            self._packings[id(self._body)] = packing
            if packing is None:
                self._note(reason)
            else:
                state_of(self._body).notes["padding"] = Note(f"skips padding{reason}", True)
        if is_square and mask.documents is None:
            mask.packing = self._packings[id(self._body)]

    def _packing(self, stack: Stack, mask: Any, is_square: bool) -> tuple[Packing | None, str]:
        """The one decision whether the running body's tokens are packed, and its reason."""
        if reason := "skip_padding is False" if self._option is False else stack.obstacle:
            return None, reason
        if private.is_collecting():
            return None, "its hidden states or attentions were asked for"
        if mask.documents is not None:
            return None, "its rows hold several documents"
        # From there on, only some of its masks are light.
        if 0 < (getattr(self._body.config, "attention_chunk_size", 0) or 0) <= mask.queries:
            return None, "its text fills a chunk of its attention"
        caches = [x for x in self._arguments.values() if hasattr(x, "get_seq_length")]
        is_new = all(type(x).__name__ in _EXACT_CACHES and not x.get_seq_length() for x in caches)
        if not (is_square and is_new):
            return None, "it was given a cache that is static, quantised or not empty"
        marks, since = None, ""
        if self._option == "auto":
            used, reads, arguments = current.outputs_used, stack.reads, self._arguments
            if used is not None and self._is_described_by(used) and not stack.watcher:
                reads, arguments = used.reads, used.labels or arguments
            if reads is not None:
                marks = READS[reads](arguments, self._model.config, mask.padding.real)
            if marks is None:
                return None, stack.watcher or self._why_all_is_read()
            if (caches or self.plan.returns_cache) and not (used and used.root == id(self._model)):
                return None, "the cache that it returns would change; use_cache=False allows that"
            since = f", since the model reads only its {reads}"
        assert self._bound is not None
        packing = Packing.of(mask.padding, marks, stack.windowed)
        if isinstance(packing, str):
            return None, packing
        reason = self._bound.why_layers_need_padding(self._body, self.unchanged)
        return (None, reason) if reason else (packing, since)

    def _is_described_by(self, used: OutputsUsed) -> bool:
        """Labels say nothing of what is read from a second stack, such as an image's encoder."""
        is_unclear = used.labels and sum(bool(x.layers) for x in self.plan.stacks.values()) > 1
        return used.body == id(self._model) and not is_unclear

    def _why_all_is_read(self) -> str:
        reason = "outputs at padded positions would change"
        if self._outer is not None and self._outer.plan.why_dense:
            reason = f"nothing is known of its head, since {self._outer.plan.why_dense}"
        return f"{reason}; skip_padding=True allows that"


def with_zeros_at_padding(outputs: Any, arguments: dict[str, Any]) -> Any:
    """What `skip_padding=True` promises, whether or not this call could skip anything."""
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if ids is None else ids
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and isinstance(tokens, Tensor)):
        return outputs

    def zeroed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(zeroed, x))
        if not (isinstance(x, Tensor) and x.dim() == 3 and x.shape[:2] == tokens.shape[:2]):
            return x
        # With a cache, the mask covers earlier tokens too.
        return x.masked_fill(mask[:, -x.shape[1] :, None] == 0, 0)

    # Other results may be of another sequence that happens to be as long.
    if type(outputs) in (tuple, list):
        parts = [zeroed(x) if not i or type(x) is tuple else x for i, x in enumerate(outputs)]
        return type(outputs)(parts)
    if not isinstance(outputs, dict):
        return zeroed(outputs)
    states = ("last_hidden_state", "hidden_states")
    return type(outputs)(**{key: zeroed(x) if key in states else x for key, x in outputs.items()})
