"""Folds the sums and casts of a node's backward pass into the kernels beside them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from ..ir import cache_steps, steps
from ..ir.plan import Named, Plan, Value
from ..kernels.choice import kernel_for
from ..kernels.site import Row

_PRODUCTS = (steps.Linear, steps.Qkv, steps.FeedForward)


class _Folder:
    def __init__(self, rows: Sequence[Row], outputs: Container[Value], plan: Plan) -> None:
        self.rows, self._outputs, self._plan = list(rows), outputs, plan

    def change(self, index: int, **facts: Any) -> None:
        """Makes the row's kernel again, for a site with these further facts."""
        row = self.rows[index]
        assert row.site is not None
        site = row.site._replace(**facts)
        self.rows[index] = row._replace(site=site, kernel=kernel_for(row.step.op, site))

    def _producer(self, x: Value) -> int | None:
        return next((i for i, row in enumerate(self.rows) if x in row.step.outputs), None)

    def _givers(self, x: Value) -> list[int]:
        """Each row that gives `x` a gradient, as often as it does."""
        return [index for index, row in enumerate(self.rows) for y in row.targets if y == x]

    def _branch_of(self, norm: Row) -> int | None:
        """The product whose result goes to this residual norm, and nowhere else."""
        x = norm.step.inputs.x
        index = self._producer(x)
        if index is None or x in self._outputs or len(self._givers(x)) != 1:
            return None
        op, inputs, _ = self.rows[index].step
        is_block = type(op) is steps.FeedForward and inputs.residual is None
        return index if is_block or type(op) is steps.Linear else None

    def fold_bias(self, index: int) -> None:
        """The norm's kernel sums its input's gradient over the tokens, in place of a scale's."""
        norm = self.rows[index]
        branch = self._branch_of(norm)
        if branch is None or norm.step.inputs.scale is not None:
            return
        product = self.rows[branch]
        name = "bias" if type(product.step.op) is steps.Linear else "b_out"
        if (bias := getattr(product.targets, name)) is None:
            return
        assert norm.site is not None and product.site is not None
        self.rows[index] = norm._replace(targets=norm.targets.replace(scale=bias))
        self.change(index, needs=norm.site.needs.replace(scale=True))
        self.change(branch, needs=product.site.needs.replace(**{name: False}))

    def _is_own(self, x: Value, index: int) -> bool:
        """Whether the gradient that later rows have given `x` is a tensor that nothing else needs.

        A norm may have given its branch the same tensor, which must have been read by then.
        """
        later = [self.rows[other] for other in self._givers(x) if other > index]
        if x in self._outputs or len(later) != 1:
            return x not in self._outputs and len(later) > 1  # a sum is new
        (op, *_), targets = later[0].step, later[0].targets
        if isinstance(op, _PRODUCTS):
            return targets.x == x
        is_residual = isinstance(op, steps.Norm) and targets.residual == x
        branch = self._branch_of(later[0]) if is_residual else None
        is_block = isinstance(self.rows[index].step.op, steps.FeedForward)
        return branch is not None and branch + is_block > index

    def fold_residual(self, index: int) -> None:
        """A product adds its input's gradient in place, to the one that it has so far."""
        row = self.rows[index]
        x = row.targets.x
        if x is not None and self._givers(x).count(index) == 1 and self._is_own(x, index):
            self.rows[index] = row._replace(reads=(*row.reads, x))

    def _whole(self, parts: Sequence[Value]) -> int | None:
        """The row whose three results these are."""
        index = self._producer(parts[0])
        if index is None or self.rows[index].step.outputs != tuple(parts):
            return None
        op = self.rows[index].step.op
        is_split = type(op) is steps.Sections and op.axis == -1
        return index if is_split or type(op) is steps.Qkv else None

    def join_attention(self, index: int) -> None:
        row = self.rows[index]
        whole = self._whole(row.targets.pick("query", "key", "value"))
        if whole is not None and row.step.op.batch_first and not row.step.op.value_dim:
            self.change(index, joins_gradients=True)
            self.change(whole, joins_gradients=True)

    def join_rotary(self, index: int) -> None:
        """Its kernel also copies the value's gradient, to lie beside the two that it makes."""
        row = self.rows[index]
        splits = [self._producer(x) for x in row.targets.pick("query", "key")]
        heads = [self.rows[i].step for i in splits if i is not None]
        if [type(step.op) for step in heads] != [steps.SplitHeads] * 2:
            return
        readers = self._plan.steps_of(steps.Attend) + self._plan.steps_of(cache_steps.UpdateCache)
        for value in (step.inputs.value for step in readers):
            whole = self._whole([*(step.inputs.x for step in heads), value])
            if whole is not None and all(later > index for later in self._givers(value)):
                targets = Named((*row.targets, value), row.targets.names)
                self.rows[index] = row._replace(reads=(*row.reads, value), targets=targets)
                self.change(whole, joins_gradients=True)
                return


def folded(
    rows: Sequence[Row],
    outputs: Container[Value],
    plan: Plan,
    sources: Mapping[Value, Value],
    dtypes: Mapping[Value, torch.dtype | None],
    learned: Container[Value],
) -> list[Row]:
    """The rows with their `reads` and `targets`. `sources` says what autocast has cast from what.

    A gradient goes straight to the source, so that a product can give it in float32.
    """
    wired = []
    for row in rows:
        is_bypassed = row.step.outputs[0] in sources and row.step.outputs[0] not in outputs
        targets = row.step.inputs.map(lambda x: sources.get(x, x) if x in learned else None)
        targets = Named(()) if is_bypassed else targets
        wired.append(row._replace(reads=row.step.outputs, targets=targets))
    folder = _Folder(wired, outputs, plan)
    for index, row in enumerate(wired):
        op, inputs, results = row.step
        if isinstance(op, _PRODUCTS):
            folder.fold_residual(index)
        elif isinstance(op, steps.Norm) and inputs.residual is None:
            # With no sum to take a gradient from, the kernel can add what its input has so far.
            folder.rows[index] = row._replace(reads=(results.out, row.targets.x))
        elif isinstance(op, steps.Norm):
            folder.fold_bias(index)
        elif isinstance(op, steps.Attend):
            folder.join_attention(index)
        elif isinstance(op, steps.Rotary):
            folder.join_rotary(index)
        if isinstance(op, (*_PRODUCTS, steps.Norm)):
            folder.change(index, gradient_dtypes=folder.rows[index].targets.map(dtypes.get))
    return folder.rows
