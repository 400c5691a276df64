"""The straight call of a mixture of experts, and of its gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...backends import arguments
from ...functional import gradients
from ...functional.moe import route_of
from ...functional.moe_gradients import from_kernel
from ..ir.plan import Named
from ..ir.steps import Experts
from .site import BARE, Kernel, Site, bare, general_kernel


def experts_kernel(op: Experts, site: Site) -> Kernel:
    options = op.op_options
    setting, entry, in_node = site.setting, site.entries.moe, site.entries is BARE
    tokens, (experts, chosen, units) = setting.batch * setting.queries, op.counts
    shapes: dict[str, Any] = dict.fromkeys(("x", "residual"), (tokens, site.width))
    shapes |= dict.fromkeys(("indices", "weights"), (tokens, chosen))
    shapes |= {"w_in": (experts, units * (1 + bool(op.gate)), site.width)}
    shapes |= {"w_out": (experts, site.width, units)}
    stand_ins = (site.stand_in(x, *shapes.get(x, (experts, site.width))) for x in op.input_names)
    if (
        route_of(arguments.Moe._make([*stand_ins, *options, setting.routes_as_training]))
        != "native"
    ):
        return general_kernel(op)

    def turned(stack: Any) -> Any:
        return stack.transpose(1, 2) if op.transposed and stack is not None else stack

    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        x, indices, weights, w_in, b_in, w_out, b_out, residual = operands
        w_in, w_out = turned(w_in), turned(w_out)
        keep = setting.training and (in_node or gradients.are_needed(*operands))
        return entry(x, indices, weights, w_in, b_in, w_out, b_out, residual, *options, keep)

    def backward(*saved: Any) -> Sequence[Tensor | None]:
        products, x, indices, weights, w_in, w_out, b_out, grad = saved
        given = (products, x, indices, weights, turned(w_in), turned(w_out), b_out, grad)
        grads = Named(from_kernel(kernel, options, site.needs, *given), op.input_names)
        return grads.replace(w_in=turned(grads.w_in), w_out=turned(grads.w_out))

    kernel = bare("moe_backward")
    reads_input = site.needs.w_in or (op.weight_inputs and site.needs.weights)
    saves = (
        "products",
        "x" if reads_input else None,
        "indices",
        "weights",
        "w_in",
        "w_out",
        "b_out",
    )
    return Kernel(run, extras=("products",), backward=backward, saves=saves)
