"""Makes one step of spelled-out attention, where no value of its masks is known."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...backends.checks import KERNEL_DTYPES
from ...functional.attention_options import head_size_limit
from ..capture import scores
from ..capture.dummy import Unfit
from ..capture.names import CASTS
from ..capture.recorder import Node
from ..ir.graph_steps import AttendSpelled, Term
from .dataflow import NUMBER, OUTSIDE, Dataflow, Setting
from .graph import hints_of, name_of

_AFTER_A_SOFTMAX = CASTS | scores.RESHAPES | {"dropout"}
_ABSORBING = -1e9  # a sum with which keeps nothing of a score, in float32


def product_with_values(flow: Dataflow, softmax: Node, readers: dict[Node, list[Node]]) -> Node:
    """The product whose left side is the softmax."""
    waiting = [softmax]
    ends: list[Node] = []
    while waiting:
        for reader in readers[node := waiting.pop()]:
            if reader.name == "matmul" and reader.args[0] is node:
                return reader
            is_on_the_way = reader.name in _AFTER_A_SOFTMAX and reader.args[0] is node
            (waiting if is_on_the_way else ends).append(reader)
    if not ends:
        raise Unfit("its result is returned, or is used after a graph break or an edit in place")
    name = name_of(flow.origins[ends[0]])
    raise Unfit(f"its result goes into {name}, and is not the left side of a plain product")


class _Operand(NamedTuple):
    term: Term
    value: Any
    at: Node  # the result that it goes into

    @property
    def leading(self) -> tuple[Any, ...]:
        """The axes of the batch and the heads there."""
        return self.at.value.shape[:-2]


class _Fold:
    """Brings the edits into the form `softcap(scale * query * factors @ key) + terms`."""

    def __init__(self, product: Node) -> None:
        given = scores.operands_of(product)
        if not all(isinstance(given[x], (int, float)) for x in ("alpha", "beta")):
            raise Unfit("the factors of its baddbmm depend on a size")
        self.query, self.key, self.scale = given["batch1"], given["batch2"], float(given["alpha"])
        self.softcap: float | None = None
        self.operands: list[_Operand] = []
        if given["beta"]:
            self._append(Term("add", given["beta"]), given["input"], product)

    def _append(self, term: Term, value: Any, at: Node) -> None:
        self.operands.append(_Operand(term, value, at))

    def is_a_product(self) -> bool:
        return self.softcap is None and all(x.term.is_factor for x in self.operands)

    def take(self, edit: scores.Edit) -> None:
        kind, node, before, operand, fill = edit
        if node.value.shape != before.value.shape:
            raise Unfit(f"its scores are broadcast by {node.name}")
        is_tensor = isinstance(operand, Node) and operand.name != NUMBER
        if kind in ("fill", "keep"):
            if not isinstance(fill, (int, float)):
                raise Unfit("its masked scores are filled with a tensor whose value is not known")
            self._append(Term(kind, float(fill)), operand, node)
        elif kind == "tanh" and self.is_a_product():
            self.softcap = 1.0
        elif kind == "tanh":
            raise Unfit("its scores go through tanh after a mask or a bias")
        elif kind in ("add", "sub") and is_tensor:
            self._append(Term("add", 1.0 if kind == "add" else -1.0), operand, node)
        elif kind in ("mul", "div") and isinstance(operand, Node):
            if operand.value.shape[-1:] not in ((), (1,)) or not self.is_a_product():
                raise Unfit("its scores are scaled by a tensor after a mask, or key by key")
            self._append(Term("factor" if kind == "mul" else "divisor"), operand, node)
        elif kind in ("mul", "div"):
            self._scale_by(operand if kind == "mul" or not operand else 1 / operand)

    def _scale_by(self, factor: float) -> None:
        if not 0 < factor < math.inf and not (factor < 0 and self.softcap is None):
            raise Unfit(f"its scores are scaled by {factor}")
        self.scale *= factor
        self.softcap = self.softcap and self.softcap * factor
        self.operands = [
            x if x.term.is_factor else x._replace(term=Term(x.term.kind, x.term.number * factor))
            for x in self.operands
        ]


def _check_fills(flow: Dataflow, operands: Sequence[_Operand], learns: bool) -> None:
    """The kernels can add to a score, and cannot replace it. Here the two must come to the same."""
    fills = [x.term.number for x in operands if x.term.is_fill]
    if not all(fill <= scores.HIDDEN for fill in fills):
        raise Unfit(f"its masked scores are {max(fills):g}, which leaves those keys some weight")
    # A term that is not learned may be a mask too, and as low as the fill.
    terms = [x.value for x in operands if x.term.kind == "add"]
    may_tie = any(x.name == "add" or not flow.fake(x).requires_grad for x in terms)
    if may_tie and any(fill > (-math.inf if learns else _ABSORBING) for fill in fills):
        raise Unfit("it adds one mask and fills another with a finite number: fill with -inf")


def _check_dtypes(weights: Node, product: Node, out: Node, edits: Sequence[scores.Edit]) -> None:
    """No step on the way may round more coarsely than the two products do."""
    before = {edit.node: edit.scores for edit in edits}
    if not product.value.dtype.is_floating_point:
        raise Unfit("its scores are whole numbers")
    coarsest = max(torch.finfo(x.value.dtype).eps for x in (product, out))
    while weights is not product:
        dtype = weights.value.dtype
        if dtype not in (*KERNEL_DTYPES, torch.float64) or torch.finfo(dtype).eps > coarsest:
            raise Unfit(f"its scores or its weights are rounded to {dtype}")
        weights = before.get(weights) or weights.args[0]


def _spans(own: Sequence[int], leading: Sequence[int], finest: Sequence[int]) -> tuple[bool, ...]:
    """Along which of the `finest` axes a tensor runs, that broadcasts to `leading`."""
    own = [1] * (len(leading) - len(own)) + [*own]
    ends, fine_ends = ([*itertools.accumulate(x, operator.mul)] for x in (leading, finest))
    if not {*ends} <= {1, *fine_ends} or ends[-1:] != fine_ends[-1:]:
        raise Unfit("its batch and its heads are regrouped in more than one way")
    owners = (next(at for at, end in enumerate(ends) if end >= x) for x in fine_ends)
    return tuple(own[at] != 1 for at in owners)


def _regrouping(flow: Dataflow, operands: Sequence[_Operand]) -> tuple[tuple[Any, ...], list[Any]]:
    """The step's `spans` and the sizes that go with them. The query is the first operand."""
    varying = [
        x for x in operands if isinstance(x.value, Node) and {*x.value.value.shape[:-2]} - {1}
    ]
    if len({x.leading for x in (*varying, *operands[:3])}) == 1:
        return (), []
    finest = max(operands, key=lambda x: x.at.ndim)
    sizes = [flow.size(x, before=operands[2].at) for x in finest.leading]
    if sizes.count(-1) > 1 or any(x.value.value.shape[:-2] != x.leading for x in operands[:3]):
        raise Unfit("its batch and its heads are regrouped while they are broadcast")
    spans = tuple(
        _spans(*(hints_of(flow.fake(y).shape[:-2]) for y in (x.value, x.at, finest.at)))
        if x in varying or at < 3
        else None
        for at, x in enumerate(operands)
    )
    return spans, sizes


def parse(flow: Dataflow, out: Node) -> tuple[AttendSpelled, list[Any]]:
    """The op and its inputs, of the product of weights and values."""
    weights, value = out.args
    try:
        product, edits, _, _, dropout_p = scores.read(weights)
    except Unfit as unfit:
        earlier = "its scores are returned, or come from before a graph break or an edit in place"
        raise Unfit(earlier if str(unfit).endswith(OUTSIDE) else str(unfit)) from None
    _check_dtypes(weights, product, out, edits)
    fold = _Fold(product)
    is_capped = any(edit.kind == "tanh" for edit in edits)
    for edit in reversed(edits):
        # A temperature may follow a schedule, and the query can take it as it comes.
        follows = isinstance(edit.operand, Setting) and fold.is_a_product() and not is_capped
        fold.take(edit._replace(operand=edit.operand.node) if follows else edit)
    if min(x.ndim for x in (fold.query, fold.key, value)) < 2:
        raise Unfit("one of its products has a vector for an operand")
    if limit := head_size_limit(*hints_of(flow.fake(x).shape[-1] for x in (fold.query, value))):
        raise Unfit(f"the kernel cannot run: {limit}")
    _check_fills(flow, fold.operands, learns=flow.fake(product).requires_grad)
    places = ((fold.query, product), (fold.key, product), (value, out))
    operands = [_Operand(Term("add"), x, at) for x, at in places] + fold.operands
    spans, sizes = _regrouping(flow, operands)
    terms = tuple(x.term for x in fold.operands)
    op = AttendSpelled(fold.scale, fold.softcap, float(dropout_p), terms, spans)
    return op, [*(x.value for x in operands), *sizes]
