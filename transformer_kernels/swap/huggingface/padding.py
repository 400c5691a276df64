"""`skip_padding`: an encoder's layers run on the real tokens alone, end to end in one row."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.routing import backend
from ...nn.children import qualified_name
from ...nn.packing import Packing
from ..classes import author, swapped_class
from ..plan import Plan, SkipPadding
from ..rule import Method, Rule
from . import attention, configs, masks, private, stock_attention
from .first_tokens import FirstTokens
from .library import has_cache
from .token_wise import why_padding_matters

_PREFIXES = {"bert": "Bert", "roberta": "Roberta", "xlm_roberta": "XLMRoberta"}
# Each encoder's class, and the model that it is the body of.
_ENCODERS = {
    f"transformers.models.{folder}.modeling_{folder}.{prefix}Encoder": f"{prefix}Model"
    for folder, prefix in _PREFIXES.items()
}
# Heads that read each sequence's first token only, through a pooler or a classification head.
_FIRST_TOKEN_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_FIRST_TOKEN_READERS = ("Pooler", "ClassificationHead")


def _real_tokens(mask: Any, hidden: Tensor) -> Tensor | None:
    """`[batch, length]`, if the mask is one row for all queries."""
    if not isinstance(mask, Tensor) or mask.shape != (hidden.shape[0], 1, 1, hidden.shape[1]):
        return None
    row = mask[:, 0, 0]
    return row > torch.finfo(row.dtype).min if row.is_floating_point() else row.bool()


def _is_padding_alone(mask: Tensor, real: Tensor, stock: str) -> bool:
    """A user's own mask may also weigh the real keys."""
    if mask.is_floating_point():
        return not mask.requires_grad and not (mask[:, 0, 0] * real).nan_to_num().any()
    return mask.dtype == masks.PADDING or (mask.dtype == torch.bool and stock == "sdpa")


def _run_packed(
    encoder: nn.Module,
    stock: Method,
    hidden: Tensor,
    packing: Packing,
    kwargs: dict[str, Any],
    for_head: bool,
) -> Any:
    kwargs = {**kwargs, "attention_mask": None, "tk_packing": packing}
    first = FirstTokens(packing.offsets[:-1])
    outputs = stock(
        first.within(encoder) if for_head else encoder, packing.pack(hidden).unsqueeze(0), **kwargs
    )
    if not first.were_taken:
        outputs.last_hidden_state = packing.unpack(outputs.last_hidden_state.squeeze(0))
    return outputs


@dataclass(frozen=True)
class PackedEncoder(Rule):
    label = "skips padding"

    always: bool  # or else only when a first-token head is the caller

    @property
    def zeroes_padding(self) -> bool:
        return self.always

    def obstacle(self, module: Any) -> str | None:
        return attention.why_not_ours(module) or why_padding_matters(module)

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        head = kwargs.pop("tk_head", None)
        if len(args) != 1 or not (self.always or head is not None):
            return stock(module, *args, **kwargs)
        unwatched = not torch.compiler.is_compiling() and not private.captured_outputs()
        for_head = not self.always and unwatched and FirstTokenHead().obstacle(head) is None
        mask: Any = kwargs.get("attention_mask")
        real = _real_tokens(mask, args[0])
        if real is not None and unwatched and (for_head or self.always):
            packing = Packing.of(real, args[0], first_tokens=for_head)
            if packing is not None and self._may_pack(module, real, kwargs):
                return _run_packed(module, stock, args[0], packing, kwargs, for_head)

        outputs = stock(FirstTokens(None).within(module) if for_head else module, *args, **kwargs)
        if self.always and real is not None:
            padding = ~real.unsqueeze(-1)
            outputs.last_hidden_state = outputs.last_hidden_state.masked_fill(padding, 0)
            states = private.captured_outputs().get("hidden_states", [])
            states[:] = [x if x is None else x.masked_fill(padding, 0) for x in states]
        return outputs

    def _may_pack(self, encoder: Any, real: Tensor, kwargs: dict[str, Any]) -> bool:
        if attention.why_not_ours(encoder):
            return False
        stock = configs.STOCK[private.implementation(encoder.config)]
        if stock_attention.is_needed(stock, encoder, kwargs):
            return False
        # These are laid out as the padded batch is.
        if "position_bias" in kwargs or has_cache(kwargs):
            return False
        # A head has looked through the encoder's modules already.
        if self.always and why_padding_matters(encoder):
            return False
        return _is_padding_alone(kwargs["attention_mask"], real, stock)


@dataclass(frozen=True)
class FirstTokenHead(Rule):
    """Tells the encoder who is calling. Called on its own, it must still return every position."""

    label = "lets its encoder skip padding"

    def obstacle(self, module: Any) -> str | None:
        name = author(module).__name__
        own_reader = name.endswith("SequenceClassification") and module.base_model.pooler is None
        reader = module.classifier if own_reader else module.base_model.pooler
        kinds = [type(part).__name__ for part in reader.modules()] if reader is not None else []
        if not any(kind.endswith(_FIRST_TOKEN_READERS) for kind in kinds):
            return "its pooler or classification head has been replaced"
        return why_padding_matters(module)

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            kwargs["tk_head"] = module
        return stock(module, *args, **kwargs)


@functools.cache
def _survives_packing(cls: Any) -> bool:
    """Compares a tiny model of this class with and without padding, in case its code changed."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = cls.config_class(**sizes, num_hidden_layers=2, initializer_range=0.5)
    with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad(), backend("auto"):
        torch.default_generator.manual_seed(0)
        model = cls(config).double().eval()
        private.set_implementation(model.config, configs.OURS["sdpa"])
        mask = torch.tensor([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]])
        shape = (1, 2, 5) if cls.__name__.endswith("MultipleChoice") else (2, 5)
        inputs = {"input_ids": torch.randint(2, 8, shape), "attention_mask": mask.view(shape)}
        padded = model(**inputs)[0]
        encoder = model.base_model.encoder
        is_body = model.base_model is model
        encoder.__class__ = swapped_class(type(encoder), (PackedEncoder(always=is_body),))
        model.__class__ = swapped_class(cls, () if is_body else (FirstTokenHead(),))
        packed = model(**inputs)[0]
    if is_body:
        padded = padded * mask.unsqueeze(-1)
    return torch.allclose(packed, padded)


def _why_unfit(encoder: Any, plan: Plan, body: nn.Module) -> str | None:
    cls = author(encoder)
    if encoder.config.is_decoder:
        return "the model is a decoder"
    if attention.Attention() not in plan.rules.get(body, []):
        return "its attention is not ours"
    if "forward" in vars(encoder):
        return "its forward is replaced, as offloading does"
    if not _survives_packing(getattr(sys.modules[cls.__module__], _ENCODERS[qualified_name(cls)])):
        return "a tiny model of its kind gave another result without its padding"
    return None


def _first_token_head(body: nn.Module, plan: Plan) -> nn.Module | None:
    for module in plan.rules:
        cls = author(module)
        is_head = cls.__module__ == author(body).__module__ and cls.__name__.endswith(
            _FIRST_TOKEN_HEADS
        )
        if is_head and module.base_model is body and _survives_packing(cls):
            return module
    return None


def extend(plan: Plan, model: nn.Module, skip_padding: SkipPadding) -> None:
    reasons = ["this model has no BERT or RoBERTa encoder"]
    packed = False
    for body in plan.rules if skip_padding else ():
        encoder: Any = dict(body.named_children()).get("encoder")
        if encoder not in plan.rules or qualified_name(author(encoder)) not in _ENCODERS:
            continue
        reason = _why_unfit(encoder, plan, body)
        head = None if reason or skip_padding is True else _first_token_head(body, plan)
        if not reason and skip_padding == "auto" and head is None:
            reason = "outputs at padded positions would change; skip_padding=True allows that"
        if reason:
            reasons.append(reason)
            plan.reasons[encoder].append(f"padding is computed: {reason}")
            continue
        packed = True
        plan.rules[encoder].append(PackedEncoder(always=head is None))
        if head is not None:
            plan.rules[head].insert(0, FirstTokenHead())
    if skip_padding is True and not packed:
        raise ValueError(f"skip_padding=True cannot be applied: {reasons[-1]}")
