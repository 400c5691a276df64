import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import ops
from transformer_kernels.backends.arguments import Moe
from transformer_kernels.backends.extension import tape_ops
from transformer_kernels.reference.feed_forward import ACTIVATIONS

from ..support.accuracy import check_op, differentiate
from ..support.layouts import each_layout, transposed
from ..support.models import Kernels
from ..support.routes import leave_to_torch

on_backends = pytest.mark.family("moe")
each_order = pytest.mark.parametrize("order", [torch.clone, transposed], ids=["plain", "mT"])
F32, STACKS = torch.float32, ("w_in", "w_out")
CLAMPED = {"gate": "interleaved", "limit": 1.0, "alpha": 1.702, "up_offset": 1.0}


def mixture(
    dtype, tokens, width=24, hidden=20, outputs=None, experts=5, k=2, order=None, **options
):
    """The first expert is chosen most often, and the last one never."""
    outputs, rows = width if outputs is None else outputs, hidden * (1 + bool(options.get("gate")))
    shapes = {"w_in": (experts, rows, width), "b_in": (experts, rows)}
    shapes |= {"w_out": (experts, outputs, hidden), "b_out": (experts, outputs)}
    tensors = {name: torch.randn(s) * max(s[-1], 1) ** -0.5 for name, s in shapes.items()}
    tensors |= {"input": torch.randn(*tokens, width), "expert_weights": torch.rand(*tokens, k)}
    tensors = {name: x.to(dtype) for name, x in tensors.items()}
    tensors |= {name: order(tensors[name]) for name in STACKS if order}
    indices = (torch.rand(*tokens, k).square() * (experts - 1)).long()
    return {**tensors, "expert_indices": indices, **options}


def check(backend, arguments, frozen=()):
    return check_op(backend, "moe_feed_forward", frozen, **arguments)


def test_the_reference_is_a_weighted_sum_of_blocks():
    given = mixture(torch.float64, (7,), **CLAMPED)
    rows = []
    for x, chosen, weights in zip(*map(given.get, Moe._fields[:3]), strict=True):
        products = given["w_in"][chosen] @ x + given["b_in"][chosen]
        gate, up = products[:, ::2].clamp(max=1), products[:, 1::2].clamp(-1, 1)
        hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        rows.append(weights @ ((given["w_out"][chosen] @ hidden[..., None])[..., 0]))
        rows[-1] += weights @ given["b_out"][chosen]
    torch.testing.assert_close(tk.reference.moe_feed_forward(**given), torch.stack(rows))


@on_backends
@pytest.mark.parametrize("gate", [None, "concatenated"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.slow
def test_activations(backend, activation, gate):
    check(backend, mixture(F32, (2, 11), activation=activation, gate=gate))


# A few tokens stream the weights. For more, the tokens or a transposed weight are packed.
@on_backends
@each_order
@pytest.mark.parametrize("tokens", [9, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 70))])
@pytest.mark.parametrize(
    "options",
    [CLAMPED, {"gate": "concatenated", "weight_inputs": True}],
    ids=["gpt-oss", "Llama 4"],
)
def test_layouts_and_gates(backend, dtype, order, tokens, options):
    check(backend, mixture(dtype, (tokens,), 33, 21, 19, order=order, **options))


# These have several waves of experts, an expert in several tasks, and several blocks each way.
@on_backends
@pytest.mark.real_speed
@pytest.mark.slow
@each_order
@pytest.mark.parametrize(
    "sizes",
    [((1700,), 18, 10, 9), ((150,), 531, 7, 1030), ((150,), 9, 531, 7), ((2,), 531, 300, 9)],
)
def test_large_sizes(backend, dtype, order, sizes):
    check(backend, mixture(dtype, *sizes, k=3, order=order, gate="concatenated"))


@on_backends
@each_layout
@pytest.mark.slow
def test_any_strides(backend, layout):
    given = mixture(torch.bfloat16, (2, 17), gate="interleaved", residual=torch.randn(2, 17, 24))
    given["expert_indices"] = given["expert_indices"].int()
    given["expert_weights"] = given["expert_weights"].float()
    check(backend, {name: layout(x) if torch.is_tensor(x) else x for name, x in given.items()})


@on_backends
@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("learned", [*Moe._fields[2:8], "input"])
@pytest.mark.slow
def test_each_gradient_alone(backend, learned, weight_inputs):
    given = mixture(F32, (9,), residual=torch.randn(9, 24), weight_inputs=weight_inputs)
    check(backend, given, given.keys() - {learned})


@on_backends
def test_no_biases_and_a_lone_token(backend):
    check(backend, mixture(F32, ()) | {"b_in": None, "b_out": None})


@on_backends
@pytest.mark.parametrize("empty", ["tokens", "width", "hidden", "outputs", "k"])
def test_empty(backend, empty):
    sizes = {"tokens": (3,), empty: (2, 0) if empty == "tokens" else 0}
    check(backend, mixture(F32, **sizes, gate="interleaved"))


@on_backends
@each_order
def test_an_idle_expert_is_not_read_and_gets_zeros_in_its_own_layout(backend, order):
    given = mixture(F32, (30,), order=order)
    given = {name: x.to(backend.device) for name, x in given.items()}
    for name in Moe._fields[3:7]:
        given[name][-1] = torch.nan
    found = differentiate(tk.functional.moe_feed_forward, given)
    assert all(x.isfinite().all() for x in found.values())
    for name in Moe._fields[3:7]:
        grad = found[f"gradient of {name}"]
        assert grad.stride() == given[name].stride() and grad[0].any() and not grad[-1].any()


@on_backends
def test_nan_stays_in_its_token(backend):
    given = {name: x.to(backend.device) for name, x in mixture(F32, (3,)).items()}
    given["input"][1, 0] = torch.nan
    assert tk.functional.moe_feed_forward(**given).isnan().sum(1).tolist() == [0, 24, 0]


@each_order
@pytest.mark.parametrize("tokens", [2, 900])
def test_the_count_of_threads_changes_no_bit(order, tokens):
    given = mixture(F32, (tokens,), 200, 130, k=4, order=order, gate="concatenated")
    before, outcomes = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            outcomes.append(differentiate(tk.functional.moe_feed_forward, given))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_only_the_products_are_saved_beside_the_operands():
    given, saved = mixture(F32, (9,), gate="concatenated"), []
    given["w_in"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        tk.functional.moe_feed_forward(**given)
    others = [x for x in saved if not any(x is y for y in given.values())]
    assert [x.shape for x in others] == [(9 * 2, 2 * 20)]


@pytest.mark.parametrize("mode", ["native", "reference"])
@pytest.mark.parametrize("index", [-1, 5, 2**32])
def test_an_index_out_of_range_is_refused(mode, index):
    given = mixture(F32, (4,))
    given["expert_indices"][2, 1] = index
    with tk.backend(mode), pytest.raises(ValueError, match=f"holds {index}, and there are 5"):
        tk.functional.moe_feed_forward(**given)


@pytest.mark.parametrize("mode", ["native", "reference"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_indices": torch.zeros(4, 2)}, "expert_indices must be int64"),
        ({"expert_indices": torch.zeros(3, 2).long()}, "expert_indices must have shape"),
        ({"expert_weights": torch.zeros(4, 3)}, "expert_weights must have shape"),
        ({"w_in": torch.zeros(5, 24, 20)}, "w_out must have shape"),
        ({"input": torch.zeros(4, 23)}, "w_in must have shape"),
        ({"b_out": torch.zeros(24)}, "b_out must have shape"),
        ({"gate": True}, "gate must be"),
        ({"gate": "interleaved"}, "w_out must have shape"),
        ({"limit": 7.0}, "need a gate"),
        ({"limit": 0.0}, "limit must be above 0"),
        ({"alpha": 2.0, "activation": "gelu"}, "alpha needs"),
    ],
)
def test_bad_arguments(mode, changes, message):
    with tk.backend(mode), pytest.raises(ValueError, match=message):
        tk.functional.moe_feed_forward(**mixture(F32, (4,)) | changes)


def test_a_tape_follows_the_indices_and_cuts_the_rows():
    given = mixture(F32, (3, 1), residual=torch.randn(3, 1, 24))
    call = Moe(*map(given.get, Moe._fields[:8]), "silu", "", 0.0, 1.0, 0.0, False, False)
    tape_ops.begin()
    out, _ = ops.moe_forward(*call)
    tape = tape_ops.end()
    last = out[2].clone()
    call.expert_indices.copy_(torch.tensor([[[4, 3]], [[2, 4]], [[99, 99]]]))
    tape_ops.replay(tape, 3, 2)
    torch.testing.assert_close(out[:2], tk.reference.moe_feed_forward(**given)[:2])
    assert torch.equal(out[2], last)
    with pytest.raises(ValueError, match="holds 99"):
        tape_ops.replay(tape, 3, 3)
    tape_ops.drop(tape)


def test_where_torchs_products_are_faster_a_few_tokens_still_take_the_kernel(monkeypatch):
    leave_to_torch(monkeypatch, F32)
    for tokens, calls in ((2, 1), (60, 0)):
        given = mixture(F32, (tokens,))
        with Kernels() as kernels:
            out = tk.functional.moe_feed_forward(**given)
        torch.testing.assert_close(out, tk.reference.moe_feed_forward(**given))
        assert kernels.calls["moe_forward"] == calls
