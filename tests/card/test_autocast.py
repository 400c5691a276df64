"""A layer is recorded on the CPU, and has to meet the dtypes that CUDA's autocast will give it."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_kernels as tk
from transformer_kernels.engine.capture.dummy import CheapOps, draws_random_numbers

from ..support.accuracy import assert_accurate
from ..support.models import batch, labelled, pair, plans_run, run, tiny, whole_layers
from .test_routes import check_gradient


def _pointwise_ops():
    """All of torch's that take one tensor and nothing else."""
    for name in sorted(set(dir(torch)) & set(dir(torch.Tensor))):
        op = getattr(getattr(torch.ops.aten, name, None), "default", None)
        if op and not (name.endswith("_") or draws_random_numbers(name)):
            is_alias = name.startswith("arc")  # which have no tags
            if (is_alias or torch.Tag.pointwise in op.tags) and len(op._schema.arguments) == 1:
                yield name, getattr(torch, name)


OPS = dict(_pointwise_ops()) | {
    "x ** 2": lambda x: x**2,
    "2 ** x": lambda x: 2**x,
    "1 / x": lambda x: 1 / x,
    "pow in place": lambda x: x.pow_(2),
    "sum of integers": lambda x: x.long().sum(),
    "exp of float64": lambda x: x.double().exp(),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "sum": lambda x: x.sum(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: x.cumprod(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "norm": lambda x: x.norm(dim=-1),
    "linalg.norm": lambda x: torch.linalg.norm(x, dim=-1),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "softmax": lambda x: F.softmax(x, -1),
    "softmax in 16 bits": lambda x: F.softmax(x, -1, dtype=x.dtype),
    "softmin": lambda x: F.softmin(x, -1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x),
    **{f.__name__: f for f in (F.normalize, F.softplus, F.gelu, F.silu, F.mish, F.elu)},
}


def test_a_dummy_gives_each_op_the_dtype_that_cudas_autocast_does():
    def dtypes(device, mode):
        with torch.autocast(device, torch.bfloat16), mode:
            return {
                name: op(torch.ones(2, 4, dtype=torch.bfloat16, device=device)).dtype
                for name, op in OPS.items()
                if name != "bitwise_not"
            }

    assert dtypes("cpu", CheapOps(on_gpu=True)) == dtypes("cuda", contextlib.nullcontext())


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("GPT2LMHeadModel", "transformer.h.0.mlp.c_proj"),
        ("ArceeForCausalLM", "model.layers.0.mlp.down_proj"),
    ],
)
def test_a_hook_after_an_activation_with_a_power_sees_float32(name, path):
    seen, inputs = [], batch("cuda")
    stock, fast = pair(name, "cuda")
    for model in (stock, fast):
        model.get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.autocast("cuda", torch.bfloat16), plans_run() as ran:
        stock(**inputs), fast(**inputs)
    assert whole_layers(ran) == 2
    assert [x.dtype for x in seen] == [torch.float32] * 2
    assert all((x != x.bfloat16()).any() for x in seen)


@pytest.mark.parametrize(
    ("name", "fused"), [("GPT2LMHeadModel", 2), ("ArceeForCausalLM", 2), ("BitNetForCausalLM", 0)]
)
def test_a_feed_forward_whose_activation_is_widened(name, fused):
    """A product narrows it again, so nothing is lost by fusing. BitNet has a norm in between."""
    stock, fast = pair(name, "cuda", num_key_value_heads=2)
    inputs = labelled(name, batch("cuda"))
    check_gradient(stock, fast, inputs, torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16), plans_run() as ran:
        assert run(fast, inputs)[1]["feed_forward_forward"] == fused
    assert whole_layers(ran) == 2


class CosineAttention(nn.Module):
    """CUDA's autocast leaves its queries and keys in float32, and its values in 16 bits."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        query, key, value = (
            self.parts[i](x).unflatten(2, (2, 16)).transpose(1, 2) for i in range(3)
        )
        query, key = (y / y.square().mean(-1, keepdim=True).sqrt() for y in (query, key))
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.parts[3](mixed.transpose(1, 2).flatten(2))


def test_attention_on_operands_that_were_widened(as_a_library):
    stock, x = CosineAttention().cuda(), torch.randn(3, 20, 32, device="cuda")
    fast, exact = tk.accelerate(copy.deepcopy(stock)), stock(x)
    with torch.autocast("cuda", torch.bfloat16), tk.backend("native"), plans_run() as ran:
        assert_accurate(fast(x), stock(x), exact)
    assert len(ran) == 1


@pytest.mark.parametrize("mode", ["auto", "native"])
@pytest.mark.parametrize("name", ["ArceeForCausalLM", "GPT2LMHeadModel"])
def test_a_widened_activation_before_a_product_with_an_adapter(name, mode):
    """The activation is then a step of its own, whose dtype the product's kernel has to know."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, fan_in_fan_out="GPT2" in name
    )
    stock = peft.get_peft_model(tiny(name, "cuda"), config).eval()
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), batch("cuda", "none")
    exact = stock(**inputs).logits
    with torch.autocast("cuda", torch.bfloat16), tk.backend(mode), plans_run() as ran:
        for has_gradients in (False, True):
            with torch.set_grad_enabled(has_gradients):
                ours = fast(**inputs).logits
            assert_accurate(ours, stock(**inputs).logits, exact)
    ours.sum().backward()
    assert whole_layers(ran) == 4
