"""The straight calls of the products that have a quantised weight."""

import functools
from typing import Any

from torch import Tensor

from ...functional import quantised
from ...functional.products import projection_gradients
from ..ir import steps
from .site import BARE, Kernel, Site, general_kernel


def _product(x: Tensor, weight: Any, start: Tensor | None, _: Any) -> Tensor:
    return quantised.product(x, weight, start)


def quantised_kernel(op: steps.Linear | steps.FeedForward, site: Site) -> Kernel:
    """Lowering has taken apart any other product, and a feed-forward that gradients may cross."""
    if isinstance(op, steps.FeedForward):
        return (
            general_kernel(op) if op.dropout_p else Kernel(quantised.feed_forward, (op.activation,))
        )
    backward = functools.partial(projection_gradients, _product, site.needs, site.gradient_dtypes)
    run = quantised.project if site.entries is BARE else quantised.linear
    return Kernel(run, backward=backward, saves=(None, "weight"))
