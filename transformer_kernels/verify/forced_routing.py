"""Makes the original choose the accelerated model's experts, wherever only rounding decides.

Another expert gives a token quite another result. That is no fault, and would hide one.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.redirect import OwnDispatchMode

_DISTANCES = 1 << 24  # that are held at a time


def has_experts(model: nn.Module) -> bool:
    return any(re.search("expert|router|moe", name) for name, _ in model.named_parameters())


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _nearest(rows: Tensor, others: Tensor) -> Tensor:
    """For each row, the index of the closest other. A score that is masked out counts as zero."""
    rows, others = (x.double().nan_to_num(0, 0, 0) for x in (rows, others))
    parts = rows.split(max(_DISTANCES // len(others), 1))
    return torch.cat([torch.cdist(part, others).argmin(dim=1) for part in parts])


class ForcedRouting(OwnDispatchMode):
    """Notes each choice of `topk` while it `leads`, and later repeats those that are near-ties.

    A token is recognised by its scores, since skipped padding and the decoding loop change the
    count of rows and of calls. `floor` is a near-tie's widest gap, as a share of the largest score.
    """

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.leads, self._floor = True, floor
        # The scores and the choices of each call, by the counts of both.
        self._noted: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.topk.default or not result[1].numel():
            return result
        scores, dim, largest = args[0], args[2] if args[2:] else -1, all(args[3:4])
        if not (scores.is_floating_point() and scores.dim() > 1 and largest):
            return result
        if dim % scores.dim() != scores.dim() - 1:
            return result
        rows, chosen = _rows(scores), _rows(result[1])
        noted = self._noted[rows.shape[1], chosen.shape[1], rows.device]
        if self.leads:
            noted.append((rows.clone(), chosen.clone()))
        if self.leads or not noted:
            return result
        indices = self._followed(rows, chosen, noted).view_as(result[1])
        return scores.gather(-1, indices), indices

    def _followed(self, rows: Tensor, own: Tensor, noted: list[tuple[Tensor, Tensor]]) -> Tensor:
        if len(noted) > 1:
            noted[:] = [(torch.cat([x for x, _ in noted]), torch.cat([x for _, x in noted]))]
        all_rows, all_choices = noted[0]
        led = all_choices[_nearest(rows, all_rows)]
        gap = rows.gather(1, own).amin(dim=1) - rows.gather(1, led).amin(dim=1)
        is_tie = gap <= self._floor * rows.nan_to_num(0, 0, 0).abs().amax(dim=1)
        differs = (led.sort().values != own.sort().values).any(dim=1)
        return torch.where((is_tie & differs)[:, None], led, own)
