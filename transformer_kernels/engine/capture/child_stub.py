"""Stands in a recording for a child that the plan will call, so that the child never runs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ...backends.torch_private import WithoutFunctionModes, tree_leaves
from ..ir.children import ChildResult
from ..ir.plan import Member
from ..plain import is_dense
from ..structure import is_projection
from .dummy import Unfit, noise


class NeedsChild(Unfit):
    """The code around a child does more with it than a call. `items` is how many it unpacks."""

    child: str
    items = 0


@dataclass
class CalledChildren:
    reasons: dict[str, str]  # by path
    results: dict[tuple[str, int], ChildResult | None]  # of each one's first call, second and so on
    items: dict[str, int] = field(default_factory=dict)  # of those that seem to return a tuple

    def add(self, path: str, reason: str) -> None:
        """It takes the place of any inside it, which are then the better reason."""
        inner = {x: why for x, why in self.reasons.items() if x.startswith(f"{path}.")}
        self.reasons = {x: why for x, why in self.reasons.items() if x not in inner}
        self.reasons[path] = [*(f"holds {x}, which {why}" for x, why in inner.items()), reason][0]

    def needs(self, child: str, how: str, place: str | None = None) -> NeedsChild:
        reason = f"it {how} {child}, which {self.reasons[child]}"
        unfit = NeedsChild(reason, child.rpartition(".")[0], place)
        unfit.child = child
        return unfit


def _likeliest_width(child: Any) -> int | None:
    """That of the child's last projection, if it has one."""
    last = child if is_projection(child) else [None, *filter(is_projection, child.modules())][-1]
    weight: Any = torch_private.member_tables(child if last is None else last)[1].get("weight")
    if hasattr(weight, "to_local") and weight.dim() == 2:  # a rank's share of the outputs
        return len(weight.to_local())
    if last is None and is_dense(weight) and weight.dim() == 2:  # a user's own kind of projection
        return len(weight)
    return getattr(last, "out_features", None) or getattr(last, "nf", None)


class ChildStub(nn.Module):
    """Its result is what a real call has shown, or else the likeliest. The plan checks each one."""

    def __init__(self, child: nn.Module, path: str, called: CalledChildren, recorder: Any) -> None:
        super().__init__()
        vars(self).update(cls=type(child), path=path, called=called, recorder=recorder)
        inner = [] if is_projection(child) else filter(is_projection, child.modules())
        vars(self).update(width=_likeliest_width(child), widths={*map(_likeliest_width, inner)})

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` in the layer's code answers as it will in a real call."""
        return self.cls

    def __getattr__(self, name: str) -> Any:
        raise self.called.needs(self.path, f"reads the {name} of")

    def _expected(self, x: Tensor) -> ChildResult | None:
        calls = self.recorder.child_calls
        calls[self.path] += 1
        is_narrow = self.width is not None and self.recorder.autocast is not None
        items = self.called.items.get(self.path)
        likeliest = ChildResult(
            # A block that can return to the width of its input usually does.
            width=x.shape[-1] if x.shape[-1] in self.widths else self.width or x.shape[-1],
            dtype=self.recorder.autocast if is_narrow else x.dtype,
            others=items and (False,) * (items - 1),
        )
        return self.called.results.get((self.path, calls[self.path]), likeliest)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = next(iter((*args, *kwargs.values())), None)
        with WithoutFunctionModes():
            is_tokens = isinstance(x, Tensor) and x.is_floating_point() and x.dim()
            if not is_tokens or (expected := self._expected(x)) is None:
                raise self.called.needs(self.path, "gives or gets something else than tokens from")
            # It depends on all that it is given, so that a comparison shows any mix-up.
            tensors = [y for y in tree_leaves((args, kwargs)) if isinstance(y, Tensor)]
            # A mask's lowest float is another in the comparison's float64, and means the same.
            bounded = (y.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for y in tensors)
            level = sum(y.sin().mean() * n for n, y in enumerate(bounded))
            generator = torch.Generator().manual_seed(len(self.path))
            mixing = noise((x.shape[-1], 1), torch.float64, generator)
            out = (x.double() @ mixing + level + torch.arange(expected.width)).sin()
            out = out if self.recorder.is_wide else out.to(expected.dtype)
            others = [torch.zeros(()) if present else None for present in expected.others or ()]
        self.recorder.report("child", (Member(self.path), *args), kwargs, [out, *others], expected)
        return out if expected.others is None else (out, *others)
