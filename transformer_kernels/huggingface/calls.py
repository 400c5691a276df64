"""One running call of a whole model: its masks, and whether its stacks skip their padding."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from ..engine.ir.masks import Mask
from ..engine.ir.packing import Packing, Padding
from ..engine.runtime.current import current
from ..engine.runtime.entry import LayerRunner
from ..engine.state import Options
from . import private
from .analysis import ModelPlan, Stack
from .bound_model import BoundModel
from .light_masks import RowMask
from .reads import HEADS

_EXACT_CACHES = ("DynamicCache", "EncoderDecoderCache")  # a quantised one mixes tokens


class ModelCall(LayerRunner):
    """Without a cast, as under `torch.compile`, no padding is skipped."""

    def __init__(
        self,
        model: Any,
        plan: ModelPlan,
        cast: BoundModel | None,
        arguments: dict[str, Any],
        options: Options,
    ) -> None:
        self.plan, self.has_light_masks = plan, plan.why_dense is None
        self.head_owners: Container[int] = ()  # ids of the modules around logits that are withheld
        self.row_mask: RowMask | None = None  # stands for a row that the model made itself
        self.trace: Any = None  # of a step of generation, while that is being made
        self.bound = cast
        self.body: Any = None  # the innermost model that is running
        self._model, self._cast, self._arguments, self._options = model, cast, arguments, options
        self._paddings: list[tuple[Any, Padding]] = []
        self._packings: dict[int, Packing | None] = {}

    def run(
        self,
        module: nn.Module,
        read: Any,
        own_code: Any,
        args: Any,
        kwargs: Any,
        prepare: Any = None,
    ) -> Any:
        if id(module) in self.head_owners:  # it has to run under the mode that withholds them
            return own_code(module, *args, **kwargs)
        args = args if self.row_mask is None else self.row_mask.among(args)
        return super().run(module, read, own_code, args, kwargs)

    def covers(self, model: nn.Module) -> bool:
        """Where the rehearsal of the whole gave nothing, an inner model has its own."""
        return self.has_light_masks and (self._cast is None or id(model) in self._cast.bodies)

    def enter(self, body: Any) -> Any:
        """Returns the body that was running."""
        before, self.body = self.body, body
        found = self._cast and self._cast.stacks.get(id(body))
        if found and found[0].makes_row:
            given = self._arguments["attention_mask"]
            # A checkpoint's second run would get the row again, and not what stands for it.
            reruns = any(vars(x).get("gradient_checkpointing") for x in found[1])
            if not (reruns or given.is_floating_point()):
                padding, length = self.padding_of(given, given != 0), given.shape[1]
                self.row_mask = RowMask(padding, lambda x: self.on_own_mask(x, length, length))
        return before

    def padding_of(self, given: Any, real: Tensor) -> Padding:
        """One for all the masks that come from a tensor, so that it is fetched once."""
        for source, padding in self._paddings:
            if source is given and padding.real.shape == real.shape:
                return padding
        self._paddings.append((given, Padding(real)))
        return self._paddings[-1][1]

    def on_own_mask(self, mask: Mask, queries: int, keys: int) -> None:
        """Decides, before a stack's first layer runs, what of its work can be skipped."""
        found = self._cast and self._cast.stacks.get(id(self.body))
        if not found or found[0].obstacle or not self._options.skip_padding or queries != keys:
            return
        if private.is_collecting():
            return
        stack, layers = found
        mask.last_layer = id(layers[-1])
        mask.first_tokens = stack.first_tokens and self._options.skip_padding == "auto"
        if mask.padding is not None and mask.documents is None:
            if id(self.body) not in self._packings:
                self._packings[id(self.body)] = self._packing(stack, mask.padding)
            mask.packing = self._packings[id(self.body)]

    def _packing(self, stack: Stack, padding: Padding) -> Packing | None:
        caches = [x for x in self._arguments.values() if hasattr(x, "get_seq_length")]
        if any(type(x).__name__ not in _EXACT_CACHES or x.get_seq_length() for x in caches):
            return None
        reads = None
        if self._options.skip_padding == "auto":
            outputs_used, name = current.outputs_used, stack.reads
            if outputs_used is not None and outputs_used.body == id(self._model):
                name = None if stack.is_watched else outputs_used.reads
            cache_is_seen = bool(caches) or self.plan.returns_cache
            if name is None or (
                cache_is_seen and (outputs_used is None or outputs_used.root != id(self._model))
            ):
                return None
            reads = HEADS[name].reads(self._arguments, self._model.config, padding.real)
            if reads is None:
                return None
        packing = Packing.of(padding, reads, stack.windowed)
        assert self._cast is not None
        return None if packing is None or self._cast.why_layers_need_padding(self.body) else packing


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
