"""Bad input raises an error that names the argument, on every route and from `torch.ops`."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda, ops

from ..support.direct_calls import outputs
from .test_compile import every_op

z = torch.zeros
STARTS = torch.tensor([0, 2, 5], dtype=torch.int32)
BAND = {
    "scale": 1.0,
    "left": -1,
    "right": -1,
    "bottom_right": False,
    "dropout_p": 0.0,
    "softcap": 0.0,
}
HEADS = {"query": z(2, 4, 5, 8), "key": z(2, 4, 6, 8), "value": z(2, 4, 6, 8)}
PACKED = {"query": z(5, 4, 8), "key": z(5, 4, 8), "value": z(5, 4, 8)}
PACKED |= {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS, "max_seqlen_q": 3, "max_seqlen_k": 3}
NORM = {"input": z(3, 8), "residual": z(3, 8), "weight": z(8), "bias": z(8)}
BLOCK = {"input": z(3, 8), "w_in": z(6, 8), "b_in": z(6), "w_out": z(4, 6), "b_out": z(4)}
BLOCK |= {"w_gate": z(6, 8), "b_gate": z(6), "activation": "gelu"}

# For each op: good arguments, those that only torch.ops takes, and one bad value after another.
CASES = {
    "attention": (
        HEADS,
        {
            "bias": None,
            "alibi_slopes": None,
            "sinks": None,
            "mask_blocks": None,
            "attn_mask": None,
            "key_mask": None,
            "seed": None,
            **BAND,
        },
        {
            "query": [z(8), z(2, 4, 5, 8).long()],
            "key": [z(3, 4, 6, 8), z(2, 3, 6, 8), z(2, 4, 6, 7), z(2, 4, 6, 8).half()],
            "value": [z(2, 4, 7, 8), z(2, 4, 6, 8).double(), z(2, 4, 6, 8, device="meta")],
            "attn_mask": [z(2, 4, 5, 7).bool(), z(2, 4, 5, 6).long(), z(1, 2, 4, 5, 6).bool()],
            "bias": [z(2, 3, 5, 6), z(2, 4, 5, 6).bool()],
            "alibi_slopes": [z(3), z(3, 4), z(4).long()],
            "sinks": [z(3), z(1, 4), z(4).long()],
            "key_mask": [z(2, 7).bool(), z(2, 6), z(3, 1, 1, 6).bool()],
            "dropout_p": [-0.1, 1.5, float("nan")],
        },
    ),
    "packed_attention": (
        PACKED,
        {"bias": None, "alibi_slopes": None, "sinks": None, "seed": None, **BAND}
        | {"trusts_offsets": False},
        {
            "bias": [z(1, 4, 3, 4), z(3, 4, 3, 3), z(1, 4, 3, 3).long()],
            "alibi_slopes": [z(3, 4)],
            "sinks": [z(5)],
            "query": [z(1, 5, 4, 8)],
            "key": [z(5, 3, 8), z(5, 4, 9)],
            "value": [z(4, 4, 8)],
            "cu_seqlens_q": [STARTS.long(), STARTS[None], STARTS[:0]],
            "cu_seqlens_k": [STARTS[:2], STARTS.float(), STARTS.to("meta")],
            "max_seqlen_q": [2, -1],
            "max_seqlen_k": [2],
        },
    ),
    "add_norm": (
        NORM,
        {
            "seed": None,
            "eps": 1e-5,
            "rms": False,
            "dropout_p": 0.0,
            "weight_offset": 0.0,
            "round_first": False,
            "keep_sum": True,
            "out_dtype": "",
            "input_scale": None,
            "input_factor": 1.0,
        },
        {
            "input": [z(()), z(3, 8).int()],
            "residual": [z(2, 8), z(3, 8).long()],
            "weight": [z(7), z(1, 8), z(8, device="meta"), z(8).to(torch.complex64)],
            "bias": [z(9)],
            "input_scale": [z(7), z(3, 8), z(8).long()],
            "dropout_p": [2.0],
        },
    ),
    "feed_forward": (
        BLOCK,
        {"seed": None, "dropout_p": 0.0, "keep_products": False, "residual": None},
        {
            "input": [z(())],
            "w_in": [z(6, 7), z(6), z(6, 8).half()],
            "b_in": [z(5)],
            "w_gate": [z(5, 8), None],
            "b_gate": [z(6, 1)],
            "w_out": [z(4, 5), z(4, 6, device="meta")],
            "b_out": [z(4).double()],
            "activation": ["mish"],
            "residual": [z(3, 8), z(4)],
        },
    ),
    "linear": (
        {"input": z(3, 8), "weight": z(4, 8), "bias": z(4)},
        {"residual": None},
        {"weight": [z(4, 7), z(1, 4, 8), z(4, 8).half()], "bias": [z(3)], "residual": [z(1, 4)]},
    ),
}
each_fault = pytest.mark.parametrize(
    ("op", "name", "bad"),
    [
        pytest.param(op, name, bad, id=f"{op}-{name}-{index}")
        for op, (_, _, faults) in CASES.items()
        for name, values in faults.items()
        for index, bad in enumerate(values)
    ],
)


@each_fault
@pytest.mark.parametrize("mode", ["auto", "reference"])
def test_functional(op, name, bad, mode):
    with tk.backend(mode), pytest.raises(ValueError, match=name):
        getattr(tk.functional, op)(**CASES[op][0] | {name: bad})


@each_fault
@pytest.mark.parametrize("checker", ["C++", "Triton launcher"])
def test_torch_ops(op, name, bad, checker):
    good, more, _ = CASES[op]
    function = getattr(ops if checker == "C++" else outputs, f"{op}_forward")
    function(**good, **more)
    with pytest.raises(ValueError, match=name):
        function(**good | more | {name: bad})


@pytest.mark.parametrize(
    "op", [op for op in cuda.TRITON_OPS if op.removesuffix("_forward") in CASES.keys() - {"linear"}]
)
def test_triton_launchers_check_before_they_launch(op):
    good, more, _ = CASES[op.removesuffix("_forward")]
    arguments = good | more | {"dropout_p": 0.5}
    in_order = [arguments[x.name] for x in getattr(ops, op).default._schema.arguments]
    with pytest.raises(ValueError, match="seed"):
        cuda.launch_triton(op, *in_order)


@pytest.mark.parametrize("mode", ["auto", "reference"])
@pytest.mark.parametrize("offsets", [[1, 2, 5], [0, 6, 5], [0, 2, 4]], ids=str)
def test_offsets_are_checked_on_every_cpu_route(mode, offsets):
    with tk.backend(mode), pytest.raises(ValueError, match="cu_seqlens_k"):
        tk.functional.packed_attention(**PACKED | {"cu_seqlens_k": torch.tensor(offsets).int()})


@pytest.mark.parametrize(("name", "bad"), [("window", 3), ("window", (-1, 2)), ("align", "left")])
def test_attention_options(name, bad):
    with pytest.raises(ValueError, match=name):
        tk.functional.attention(**HEADS, **{name: bad})


def test_grouped_heads_must_be_asked_for():
    with pytest.raises(ValueError, match="enable_gqa"):
        tk.functional.attention(z(2, 4, 5, 8), z(2, 2, 6, 8), z(2, 2, 6, 8))


def test_normalized_shape():
    with pytest.raises(ValueError, match="normalized_shape"):
        tk.functional.layer_norm(z(3, 8), (7,))


def test_a_tensor_whose_storage_was_freed():
    weight = z(4, 8)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight is larger than its storage"):
        ops.linear_forward(z(3, 8), weight, None, None)


LOSS = {"input": z(3, 8), "weight": z(5, 8), "bias": z(5), "target": z(3).long()}


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("weight", z(5, 7)),
        ("bias", z(4)),
        ("target", z(4).long()),
        ("target", z(3)),
        ("reduction", "avg"),
        ("label_smoothing", 1.5),
    ],
)
def test_loss(name, bad):
    with pytest.raises(ValueError, match=name):
        tk.functional.linear_cross_entropy(**LOSS | {name: bad})


OTHERS = ["attention_backward", "packed_attention_backward", "add_norm_backward"]
OTHERS += ["feed_forward_backward", "product_into", "cross_entropy_rows", "rotary_forward"]
OTHERS += ["rotary_backward", "rotary_into_cache"]


@pytest.mark.parametrize("checker", ["C++", "Triton launcher"])
@pytest.mark.parametrize("name", OTHERS)
def test_every_tensor_of_the_other_ops_is_checked(name, checker):
    op = getattr(ops, name).default
    args = every_op("cpu")[op]
    for index, x in enumerate(args):
        if torch.is_tensor(x):
            too_long = torch.cat([x, x, x[:1]]) if x.dim() else x[None]
            with pytest.raises(ValueError):
                (op if checker == "C++" else getattr(outputs, name))(
                    *args[:index], too_long, *args[index + 1 :]
                )
