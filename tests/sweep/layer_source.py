"""The source of a layer as it is being written, and the random pieces that any block may use."""

import random
import textwrap

_HELPERS = """
import math

import torch
import torch.nn.functional as F
from torch import nn


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)

"""


class LayerSource:
    """Its methods take and return expressions, as strings. Inputs are [batch, length, width]."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._members, self._statements = [], []
        self._linears, self._norms = {}, {}  # by size, so that a child can be used again

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *options):
        return self.random.choice(options)

    def member(self, value):
        name = f"self.m{len(self._members)}"
        self._members.append(f"{name} = {value}")
        return name

    def buffer(self, value):
        return self.member(f"nn.Buffer({value})")

    def vector(self, width):
        return self.member(f"nn.Parameter(torch.rand({width}) + 0.5)")

    def do(self, statement):
        self._statements.append(statement)

    def let(self, expression):
        name = f"v{len(self._statements)}"
        self.do(f"{name} = {expression}")
        return name

    def _new_or_shared(self, made, constructor):
        if not made or not self.chance(0.15):
            made.append(self.member(constructor))
        return made[-1]

    def linear(self, x, inputs, outputs):
        constructor = f"nn.Linear({inputs}, {outputs}, bias={self.chance(0.7)})"
        linear = self._new_or_shared(self._linears.setdefault((inputs, outputs), []), constructor)
        if self.chance(0.08):  # a low-rank adapter
            down = self.member(f"nn.Linear({inputs}, 4, bias=False)")
            up = self.member(f"nn.Linear(4, {outputs}, bias={self.chance(0.3)})")
            return self.let(f"{linear}({x}) + {up}({down}({x})) * {self.one_of(1, 2.0, 0.5, -1.0)}")
        if self.chance(0.05):
            return self.let(f"{x} @ {linear}.weight.T")
        if self.chance(0.05):
            return self.let(f"F.linear({x}, {linear}.weight * 0.5, {linear}.bias)")
        return self.let(f"{linear}({x})")

    def norm(self, x, width):
        eps = self.one_of(1e-5, 1e-6, 1e-2)
        if self.chance(0.5):
            options = self.one_of("", "", ", bias=False", ", elementwise_affine=False")
            layer_norm = f"nn.LayerNorm({width}, {eps}{options})"
            constructor = f"nn.RMSNorm({width}, {eps})" if self.chance(0.25) else layer_norm
            norm = self._new_or_shared(self._norms.setdefault(width, []), constructor)
            return self.let(f"{norm}({x})")
        if self.chance(0.25):
            shift = f" + {self.vector(width)}" if self.chance(0.5) else ""
            return self.let(f"F.layer_norm({x}, ({width},)) * {self.vector(width)}{shift}")
        wide = self.let(f"{x}.float()")
        normed = self.let(f"{wide} * torch.rsqrt({wide}.pow(2).mean(-1, keepdim=True) + {eps})")
        weight = self.vector(width)
        as_in_llama = f"{weight} * {normed}.to({x}.dtype)"
        as_in_gemma = f"({normed} * (1.0 + {weight}.float())).type_as({x})"
        return self.let(self.one_of(as_in_llama, as_in_gemma, f"{normed}.type_as({x})"))

    def module(self, parameters):
        """The finished source, which defines `Layer`."""
        lines = [
            "def __init__(self):",
            *(f"    {line}" for line in ["super().__init__()", *self._members]),
            "",
            f"def forward(self, {parameters}):",
            *(f"    {line}" for line in self._statements),
        ]
        return f"{_HELPERS}\nclass Layer(nn.Module):\n" + textwrap.indent("\n".join(lines), "    ")
