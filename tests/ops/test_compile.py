"""The ops under torch.compile, and torch's own audit of their registrations."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_kernels as tk
from transformer_kernels.backends import cuda, ops

from ..support.accuracy import place
from ..support.direct_calls import arguments
from .test_attention import heads
from .test_cross_entropy import head, on
from .test_gradients import CALLS, F32, call, each_op, seeded_gradients
from .test_rotary import cache_write


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "transformer_kernels":
            self.seen.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def every_op(device):
    """Each registered op with real arguments."""
    with Calls() as calls, tk.backend("native"):
        for op in CALLS:
            seeded_gradients(*call(op, device))
        tk.functional.dropout(torch.randn(4, 9, requires_grad=True))
        tk.functional.linear(torch.randn(6, 9), torch.randn(4, 9, requires_grad=True))
        tk.functional.attention(
            **on(device, heads(F32, 20)), attn_mask=torch.ones(20, 20, device=device) > 0
        )
        tk.functional.rotary_into_cache(**{k: x.to(device) for k, x in cache_write(F32).items()})
        for name in ("decode_linear", "decode_attention", "quantised_linear", "widen_weight"):
            getattr(ops, name)(*(place(x, device) for x in arguments(name).values()))
        ops.quantised_linear_backward(**arguments("quantised_linear_backward"))
        x = torch.randn(5, 5, device=device)
        ops.product_into(x.clone(), x, x, x)
        ops.cross_entropy_rows(
            x, torch.arange(5, device=device), *x[:2].clone(), 0.1, 0.5, 3.0, True
        )
    return calls.seen


NAMES = sorted({*cuda.TRITON_OPS, "linear_forward", "dropout_forward", "quantised_linear_backward"})
NAMES += ["linear_cross_entropy_forward", "linear_cross_entropy_backward"]


def test_the_list_holds_every_op_on_tensors():
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("transformer_k")}
    assert {n.split("::")[1] for n in registered} == {*NAMES, "burn_cpu", "select_cpu_isa"}


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    op = getattr(ops, name).default
    differentiable = name.endswith("forward")
    args = [
        x.detach().requires_grad_(differentiable and x.is_floating_point())
        if torch.is_tensor(x)
        else x
        for x in every_op(device)[op]
    ]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def compiled_op(op, compiler, graphs):
    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    function = getattr(tk.functional, op)
    return torch.compile(function, fullgraph=True, dynamic=True, backend=counting)


@each_op
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_graph_serves_every_length(device, monkeypatch, op, compiler):
    graphs, counts = [], set()
    compiled = compiled_op(op, compiler, graphs)
    for tokens in (17, 33, 64):
        function, leaves = call(op, device, tokens=tokens, dropout=compiler != "inductor")
        with tk.backend("native"):
            expected = seeded_gradients(function, leaves)
            with monkeypatch.context() as patch:
                patch.setattr(tk.functional, op, compiled)
                torch.testing.assert_close(
                    seeded_gradients(function, leaves), expected, rtol=1e-4, atol=1e-4
                )
        counts.add(len(graphs))
    assert len(counts) == 1
    assert "transformer_kernels" in graphs[-1].code


def test_inductor_replays_dropout_in_the_backward_pass(device):
    """With the identity for values, the output is the dropped weights themselves."""
    query = torch.randn(1, 1, 16, 16, device=device)
    value = torch.eye(16, device=device)[None, None].requires_grad_()
    attend = torch.compile(
        lambda v: tk.functional.attention(query, query, v, dropout_p=0.5), fullgraph=True
    )
    first, second = attend(value), attend(value)
    assert not torch.equal(first, second) and 0.3 < (first == 0).float().mean() < 0.7
    (grad,) = torch.autograd.grad(first.sum(), value)
    torch.testing.assert_close(grad[0, 0, :, 0], first[0, 0].sum(0))


def test_torchs_route_compiles_too():
    tensors = heads(torch.float64, 9, count=4, key_count=2)
    options = {"enable_gqa": True, "is_causal": True, "align": "bottom_right"}
    out = compiled_op("attention", "aot_eager", [])(**tensors, **options)
    torch.testing.assert_close(out, tk.reference.attention(**tensors, **options))


def test_compiled_loss_refuses_a_label_outside_the_vocabulary():
    tensors = head(F32) | {"target": torch.full((3, 7), 101)}
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        compiled_op("linear_cross_entropy", "aot_eager", [])(**tensors)
