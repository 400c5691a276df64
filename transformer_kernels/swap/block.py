"""What the traced rules share: a last projection, then perhaps dropout, a residual and a norm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import child_names
from ..nn import children
from ..nn.drop_in import stock_type
from .rule import Leaf, Method, Parts, Rule, Unfit
from .trace import Add, Argument, Drop, Normalise, Project, Trace


class Ending(NamedTuple):
    """`norm(dropout(projection(x)) + arguments[residual])`. Only the projection is always there."""

    projection: str
    dropout: str | None = None
    norm: str | None = None
    residual: int | None = None


def match_ending(result: object) -> tuple[Ending, object]:
    """Returns the ending, and what its projection takes."""
    norm = residual = dropout = None
    match result:
        case Normalise(Add(inner, Argument(index)) | Add(Argument(index), inner), path):
            result, norm, residual = inner, path, index
    match result:
        case Drop(inner, path):
            result, dropout = inner, path
    match result:
        case Project(inner, path):
            return Ending(path, dropout, norm, residual), inner
    raise Unfit("it is not a feed-forward or residual-norm block")


@dataclass(frozen=True)
class Block(Rule):
    name: str
    parameters: tuple[str, ...]
    inlined: tuple[tuple[str, type], ...]
    sequence: tuple[tuple[str, tuple[str, ...]], ...]  # each nn.Sequential's children, in order
    input: int
    ending: Ending

    @property
    def method(self) -> str:
        return self.name

    def leaves(self) -> Iterator[Leaf]:
        yield self.ending.projection, children.read_linear
        yield self.ending.dropout, children.read_dropout
        yield self.ending.norm, children.read_norm

    def project(self, x: Tensor, parts: Parts) -> Tensor:
        """Everything up to and including the last projection."""
        raise NotImplementedError

    def mixes_dtypes(self, parts: Parts) -> bool:
        return False

    def covers(self) -> tuple[str, ...]:
        return (*Rule.covers(self), *(path for path, _ in self.inlined))

    def read(self, module: nn.Module) -> Parts | str:
        for path, cls in self.inlined:
            child = children.find(module, path)
            if stock_type(child) is not cls or not children.is_undisturbed(child):
                return path
        for path, names in self.sequence:
            if child_names(children.find(module, path)) != names:
                return path
        return Rule.read(self, module)

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        given = args
        if kwargs:
            given += tuple(kwargs[name] for name in self.parameters[len(args) :] if name in kwargs)
        parts = self.read(module)
        complete = len(given) == len(self.parameters) == len(args) + len(kwargs)
        if isinstance(parts, str) or not complete or not all(map(children.is_dense, given)):
            return stock(module, *args, **kwargs)
        if self.mixes_dtypes(parts):
            return stock(module, *args, **kwargs)
        return self.compute(given, parts)

    def compute(self, given: tuple[Tensor, ...], parts: Parts) -> Tensor:
        out = self.project(given[self.input], parts)
        rate, norm = parts[self.ending.dropout] or 0.0, parts[self.ending.norm]
        if self.ending.residual is None:
            return functional.dropout(out, rate) if rate else out
        residual = given[self.ending.residual]
        if residual.shape != out.shape:  # it broadcasts, and dropout must come first
            out, residual = torch.broadcast_tensors(functional.dropout(out, rate), residual)
            rate = 0.0
        eps = norm.eps_for(out.dtype)
        return functional.add_norm(
            out, residual, norm.weight, norm.bias, eps=eps, dropout_p=rate, rms=norm.rms
        )


def common_fields(module: nn.Module, method: str, trace: Trace) -> dict[str, Any]:
    """The fields of a Block that do not depend on what was matched."""
    found = {path: children.find(module, path) for path in ["", *dict(trace.inlined)]}
    sequence = tuple((p, child_names(m)) for p, m in found.items() if isinstance(m, nn.Sequential))
    return {
        "name": method,
        "parameters": trace.parameters,
        "inlined": trace.inlined,
        "sequence": sequence,
    }
