"""`skip_padding`: an encoder's layers run on the real tokens alone, end to end in one row."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.torch_private import named_children
from ...functional.routing import backend, can_read
from ...nn.children import qualified_name
from ...nn.drop_in import stock_type
from ...nn.packing import Packing, is_worth_packing
from ..classes import Method, Rule, author, swapped_class
from ..plan import Plan, SkipPadding
from . import attention, masks, private
from .first_tokens import FirstTokens

_PREFIXES = {"bert": "Bert", "roberta": "Roberta", "xlm_roberta": "XLMRoberta"}
# Each encoder's class, and the model that it is the body of.
_ENCODERS = {
    f"transformers.models.{folder}.modeling_{folder}.{prefix}Encoder": f"{prefix}Model"
    for folder, prefix in _PREFIXES.items()
}
# Heads that read each sequence's first token only, through a pooler or a classification head.
_FIRST_TOKEN_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_FIRST_TOKEN_READERS = ("Pooler", "ClassificationHead")
# Layers that treat each token alone. Any other, such as one that quantises by a whole batch's
# range, could let padding reach a real token. Containers have nn.Module's forward.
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


def _why_padding_matters(root: nn.Module, family: str = "") -> str | None:
    """Why some module under `root` might notice that the padding is gone. It runs on each call."""
    family = family or author(root).__module__
    for name, module in named_children(root):
        # Embeddings come before the packing. Gradient checkpointing puts a hook on them.
        if module is None or name == "embeddings":
            continue
        state = module.__dict__
        if private.has_foreign_hooks(module) or "forward" in state:
            return f"{name} has hooks"
        kind: Any = stock_type(module)
        if not _is_token_wise(kind, kind.forward, family):
            return f"{name} is a {qualified_name(author(module))}"
        if state.get("chunk_size_feed_forward"):
            return f"{name} cuts its feed-forward into chunks"
        if named_children(module) and (reason := _why_padding_matters(module, family)):
            return f"{name}.{reason}"
    return None


def _real_tokens(mask: Any, hidden: Tensor) -> Tensor | None:
    """`[batch, length]`, if the mask is one row for all queries."""
    if not isinstance(mask, Tensor) or mask.shape != (hidden.shape[0], 1, 1, hidden.shape[1]):
        return None
    row = mask[:, 0, 0]
    return row > torch.finfo(row.dtype).min if row.is_floating_point() else row.bool()


def _is_padding_alone(mask: Tensor, real: Tensor, config: Any) -> bool:
    """A user's own mask may also weigh the real keys."""
    if mask.is_floating_point():
        return not mask.requires_grad and not (mask[:, 0, 0] * real).nan_to_num().any()
    is_sdpa = attention.STOCK[private.implementation(config)] == "sdpa"
    return mask.dtype == masks.PADDING or (mask.dtype == torch.bool and is_sdpa)


def _run_packed(
    encoder: nn.Module,
    stock: Method,
    hidden: Tensor,
    real: Tensor,
    kwargs: dict[str, Any],
    for_head: bool,
) -> Any:
    packing = Packing.of(real, hidden)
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
        return attention.why_not_ours(module.config) or _why_padding_matters(module)

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        head = kwargs.pop("tk_head", None)
        if len(args) != 1 or not (self.always or head is not None):
            return stock(module, *args, **kwargs)
        unwatched = not torch.compiler.is_compiling() and not private.captured_outputs()
        for_head = not self.always and unwatched and FirstTokenHead().obstacle(head) is None
        mask: Any = kwargs.get("attention_mask")
        real = _real_tokens(mask, args[0])
        if real is not None and unwatched and (for_head or self.always) and can_read(mask):
            on_host = real.cpu()
            if self._may_pack(module, on_host) and _is_padding_alone(mask, real, module.config):
                return _run_packed(module, stock, args[0], on_host, kwargs, for_head)

        outputs = stock(FirstTokens(None).within(module) if for_head else module, *args, **kwargs)
        if self.always and real is not None:
            padding = ~real.unsqueeze(-1)
            outputs.last_hidden_state = outputs.last_hidden_state.masked_fill(padding, 0)
            states = private.captured_outputs().get("hidden_states", [])
            states[:] = [x if x is None else x.masked_fill(padding, 0) for x in states]
        return outputs

    def _may_pack(self, encoder: Any, real: Tensor) -> bool:
        if not is_worth_packing(real) or attention.why_not_ours(encoder.config):
            return False
        return _why_padding_matters(encoder) is None if self.always else bool(real[:, 0].all())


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
        return _why_padding_matters(module)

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
        private.set_implementation(model.config, attention.OURS["sdpa"])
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
