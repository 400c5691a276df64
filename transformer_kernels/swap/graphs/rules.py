"""The rules that put a model's graphs in front of its `forward`."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...backends import capture
from ...backends.torch_private import CONVERTS_TENSORS, under_transform
from ..rule import Method, Rule
from .cache import Graphs, why_not

# Not on the module, whose copies and pickles must not take them along.
GRAPHS: weakref.WeakKeyDictionary[nn.Module, Graphs] = weakref.WeakKeyDictionary()


def drop_graphs(model: nn.Module) -> None:
    for module in model.modules():
        GRAPHS.pop(module, None)


@dataclass(frozen=True)
class CudaGraphs(Rule):
    label = "CUDA graphs"

    def obstacle(self, module: nn.Module) -> str | None:
        refusal = GRAPHS[module].last_refusal if module in GRAPHS else None
        return why_not(module) or (refusal and f"the last call ran normally, because {refusal}")

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or under_transform()
        if traced or module.training or capture.is_under_way():
            return stock(module, *args, **kwargs)
        graphs = GRAPHS.get(module)
        if graphs is None or not graphs.snapshot.holds():
            graphs = GRAPHS[module] = Graphs(module)
        if graphs.obstacle:
            return stock(module, *args, **kwargs)
        return graphs.run(functools.partial(stock, module), args, kwargs)


@dataclass(frozen=True)
class DropWhenMoved(Rule):
    """The next call would drop them too, but `model.cpu()` is meant to free the GPU at once."""

    label = ""

    @property
    def method(self) -> str:
        return CONVERTS_TENSORS

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        GRAPHS.pop(module, None)
        return stock(module, *args, **kwargs)


@dataclass(frozen=True)
class DecodeWithoutCompiling(Rule):
    """With a static cache, `generate` would compile the model, for graphs of its own."""

    label = ""

    @property
    def method(self) -> str:
        return "get_compiled_call"

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs) if why_not(module) else module.__call__


def _outermost_generators(module: nn.Module) -> list[nn.Module]:
    if hasattr(type(module), DecodeWithoutCompiling().method):
        return [module]
    return [found for child in module.children() for found in _outermost_generators(child)]


def extend(rules: dict[nn.Module, list[Rule]], model: nn.Module) -> None:
    """A Hugging Face model inside a wrapper gets the graphs, since `generate` calls it directly."""
    inner = _outermost_generators(model)
    for module in inner or [model]:
        if module not in rules:
            raise ValueError(f"cuda_graphs=True cannot be applied to this {type(module).__name__}")
        extras = [DecodeWithoutCompiling()] if inner else []
        rules[module] = [CudaGraphs(), DropWhenMoved(), *extras, *rules[module]]
