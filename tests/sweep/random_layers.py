"""Runs a seed's random layer beside an accelerated copy: alone, or as a decoder in `generate`."""

import copy
import random
import traceback
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

import transformer_kernels as tk

from ..support.compiling import WITHOUT_INDUCTOR
from .explained import Explained
from .layer_writer import Design, write_layer

# Each is a share of a tensor's norm.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 5e-2
_RARER_MODES = [
    "some weights frozen",
    "inputs frozen",
    "a hook on a child",
    "autocast",
    "autocast with no gradients",
]


@dataclass
class Trial:
    source: str
    faults: list = field(default_factory=list)
    features: set = field(default_factory=set)  # what `explain` said had run

    def note(self, call, model, difference):
        explained = Explained(model)
        self.features |= explained.features()
        self.faults += [f"{call}: {x}" for x in (difference, *explained.failed_self_checks()) if x]


def _class_from(source):
    # The recorder reads only the code of libraries, so all of this poses as a part of transformers.
    scope = {"__name__": "transformers.random_layer"}
    exec(source, scope)
    return scope["Layer"]


def _instantiate(cls):
    layer = cls()
    with torch.no_grad():
        for norm in (x for x in layer.modules() if isinstance(x, (nn.LayerNorm, nn.RMSNorm))):
            for weight in norm.parameters():
                weight.add_(0.3 * torch.randn_like(weight))
    return layer


def _random_mask(design, batch, length, choose):
    rows = choose([1, batch])
    if design.adds_mask:
        return torch.randn(rows, choose([1, design.heads]), choose([1, length]), length)
    if design.mask is None:
        return None
    mask = torch.rand(rows, 1, length if design.mask == "bool" else 1, length) < 0.7
    mask[..., 0] = True
    return mask


def _random_arguments(design, choose):
    # A length that equals the head size shows a plan that has confused the two.
    batch, length = choose([1, 2, 3, 5]), choose([1, 2, 5, 17, 33, 70, design.head_size])
    contiguous = torch.randn(batch, length, design.width)
    width_first = torch.randn(batch, design.width, length).mT
    length_first = torch.randn(length, batch, design.width).transpose(0, 1)
    angles = torch.randn(choose([1, batch]), length, design.head_size)
    return {
        "x": choose([contiguous] * 4 + [width_first, length_first]),
        "memory": torch.randn(batch, choose([1, 9, length]), design.width),
        "attention_mask": _random_mask(design, batch, length, choose),
        "position_embeddings": (angles.cos(), angles.sin()),
    }


def _prepared(layer, mode, choose):
    layer = copy.deepcopy(layer)
    if mode == "some weights frozen":
        for weight in layer.parameters():
            weight.requires_grad_(choose([True, False]))
    if mode == "a hook on a child" and (children := list(layer.children())):
        choose(children).register_forward_hook(lambda module, args, output: output * 0.5)
    return layer


def _results(layer, arguments, design, mode, autocast):
    """The output and the gradients, and the caller's own tensors as the call has left them."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    learned = ["x", "memory", *["attention_mask"] * (design.mask == "learned")]
    for name in learned:
        arguments[name].requires_grad_(mode != "inputs frozen")
    with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled("no grad" not in mode):
        output = layer(*arguments.values())
    found = {"output": output} | {name: arguments[name] for name in learned}
    if output.requires_grad:
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        found["upstream gradient"] = upstream = upstream.to(output.dtype)
        # The second pass shows a saved tensor, or a gradient, that the first has written over.
        output.backward(upstream, retain_graph=True)
        output.backward(upstream)
    leaves = dict(layer.named_parameters()) | {name: arguments[name] for name in learned}
    return found | {f"gradient of {k}": x.grad for k, x in leaves.items() if x.grad is not None}


def _difference(ours, stock, exact, tolerance):
    """Ours may be a few times as far from `exact`, the result in float32, as stock is."""
    forms = [{name: (x.shape, x.dtype) for name, x in side.items()} for side in (ours, stock)]
    for name in stock | ours:
        if forms[0].get(name) != forms[1].get(name):
            return f"{name} is {forms[0].get(name)}, and in stock {forms[1].get(name)}"
    # Some gradients are nothing but rounding noise, as that of a key's bias is.
    noise = 0.02 * max(x.detach().norm() for x in exact.values())
    for name in stock:
        found, expected, right = (side[name].detach().double() for side in (ours, stock, exact))
        error = (found - right).norm()
        allowed = 4 * (expected - right).norm() + tolerance * (right.norm() + noise)
        if expected.isfinite().all() and not error <= allowed:
            return f"{name} errs by {error:.3g}, and its norm is {right.norm():.3g}"
    return None


def _compiled(layer):
    torch.compiler.reset()
    layer.compile(**WITHOUT_INDUCTOR)
    return layer


def try_compiled_layer(seed):
    return try_layer(seed, _compiled)


def try_layer(seed, swap=lambda layer: tk.accelerate(layer)):  # late, so that a test can spoil it
    torch.manual_seed(seed)
    choose = random.Random(f"calls of {seed}").choice
    mask = choose([None, None, "bool", "keys", "float", "learned"])
    design = Design(heads=choose([1, 2, 3, 4]), head_size=choose([8, 16, 24, 32]), mask=mask)
    trial = Trial(write_layer(seed, design))
    layer = _instantiate(_class_from(trial.source))
    for mode in ("training", "no gradients", choose(_RARER_MODES)):
        stock, arguments = _prepared(layer, mode, choose), _random_arguments(design, choose)
        ours, in_float32 = swap(copy.deepcopy(stock)), copy.deepcopy(stock)
        autocast, backend = mode.startswith("autocast"), choose(["auto", "native"])
        try:
            expected = _results(stock, arguments, design, mode, autocast)
            exact = _results(in_float32, arguments, design, mode, False) if autocast else expected
        except RuntimeError:  # autograd forbids some of the edits in place
            continue
        call = f"{mode}, {backend}, input {list(arguments['x'].shape)}"
        tolerance = _TOLERANCE_IN_16_BITS if autocast else _TOLERANCE
        try:
            with tk.backend(backend):
                found = _results(ours, arguments, design, mode, autocast)
                trial.note(call, ours, _difference(found, expected, exact, tolerance))
        except Exception:
            trial.faults.append(f"{call}: {traceback.format_exc(limit=-4)}")
    return trial


def _llama_with(layer_class, design):
    config = transformers.LlamaConfig(
        vocab_size=120,
        hidden_size=design.width,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=design.heads,
        initializer_range=0.15,
        eos_token_id=None,
        attn_implementation="sdpa" if design.mask == "sdpa" else "eager",
    )
    model = transformers.LlamaForCausalLM(config)
    for index in range(config.num_hidden_layers):
        model.model.layers[index] = _instantiate(layer_class)
        model.model.layers[index].layer_idx = index
    return model.eval()


def _logits(model, prompts, mask):
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(prompts, attention_mask=mask, **options).logits
    return {f"the logits of step {step}": x for step, x in enumerate(logits)}


def try_decoder(seed):
    torch.manual_seed(seed)
    choose = random.Random(f"calls of {seed}").choice
    design = Design(heads=4, head_size=16, mask=choose(["float", "float", "sdpa"]), is_decoder=True)
    trial = Trial(write_layer(seed, design))
    stock = _llama_with(_class_from(trial.source), design)
    if choose([True, False, False, False]):  # the layers share a child, as Zamba's do
        first, second = stock.model.layers
        for name, child in list(first.named_children())[-1:]:
            setattr(second, name, child)
    ours, backend = tk.accelerate(copy.deepcopy(stock)), choose(["auto", "native"])
    # A batch's slices are strided where a single row's are not.
    for lengths in ([9, 5, 2], [3]):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().flip(1)
        prompts = torch.randint(stock.config.vocab_size, mask.shape)
        expected, call = _logits(stock, prompts, mask), f"{backend}, prompts of {lengths} tokens"
        try:
            with tk.backend(backend):
                found = _logits(ours, prompts, mask)
                difference = _difference(found, expected, expected, _TOLERANCE)
                trial.note(call, ours, difference)
        except Exception:
            trial.faults.append(f"{call}: {traceback.format_exc(limit=-4)}")
    return trial
