"""Code that users write runs as written, with redirected calls. Library modules in it get plans."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import transformer_kernels as tk

from ..support.models import Kernels, assert_same, batch, pair, plans_run, whole_layers
from .test_recognition import fused_kernels

WIDTH, HEADS, LONGEST = 32, 4, 24


class CausalAttention(nn.Module):
    """Both ways in which small GPTs spell it."""

    def __init__(self, fused, rate):
        super().__init__()
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fused, self.rate, self.drop = fused, rate, nn.Dropout(rate)
        self.register_buffer("earlier", torch.ones(1, 1, LONGEST, LONGEST).tril())

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.mix(x).split(WIDTH, dim=2)
        q, k, v = (y.view(batch, length, HEADS, width // HEADS).transpose(1, 2) for y in parts)
        if self.fused:
            rate = self.rate if self.training else 0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(self.earlier[:, :, :length, :length] == 0, float("-inf"))
            mixed = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.drop(self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width)))


class TorchsAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        return self.inner(x, x, x, attn_mask=later, need_weights=False)[0]


class ShiftedAttention(CausalAttention):
    """No plan moves tokens along the sequence."""

    def forward(self, x):
        return super().forward(x + x.roll(1, dims=1))


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.first, self.second, self.attention = (
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(WIDTH),
            attention,
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class GPT(nn.Module):
    def __init__(self, make_attention, reentrant=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.blocks = nn.ModuleList(Block(make_attention()) for _ in range(2))
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else self.again(block, x)
        return self.head(x)

    def again(self, block, x):
        """The checkpoint covers calls of torch's as well as the block."""
        return checkpoint(lambda y: F.dropout(block(y), 0.3), x, use_reentrant=self.reentrant)


def step(model, tokens):
    model.zero_grad()
    out = model(tokens)
    out.square().mean().backward()
    return out, [x.grad for x in model.parameters()]


def compared(stock, device, length=11):
    tokens = torch.randint(50, (3, length), device=device)
    fast = tk.accelerate(copy.deepcopy(stock.to(device)))
    with tk.backend("native"), Kernels() as kernels, plans_run() as ran:
        ours = step(fast, tokens)
    assert_same(ours, step(stock, tokens))
    counts = [kernels.calls[f"{op}_backward"] for op in ("attention", "add_norm", "feed_forward")]
    return counts, whole_layers(ran)


@pytest.mark.parametrize("length", [1, 11, LONGEST])
@pytest.mark.parametrize("fused", [False, True])
def test_a_small_gpt_gets_redirected_calls_and_its_sequential_a_plan(device, fused, length):
    kernels = [2 * fused, 4, 2]
    assert compared(GPT(lambda: CausalAttention(fused, 0.0)), device, length) == (kernels, 0)


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("length", [1, 11, LONGEST])
@pytest.mark.parametrize("fused", [False, True])
def test_a_library_that_spelled_it_so_would_get_whole_layers(device, fused, length):
    model = GPT(lambda: CausalAttention(fused, 0.0))
    for block in model.blocks:  # new classes, which no earlier test has seen as a user's
        for part in (block, block.attention):
            part.__class__ = type("Posing", (type(part),), {})
    assert compared(model, device, length) == ([2, 4, 2], 2)


def test_a_users_code_runs_once_for_each_call_and_never_on_a_copy():
    calls = []

    class Counted(Block):
        def forward(self, x):
            calls.append((self, x))
            return super().forward(x) * len(calls)

    block, x = tk.accelerate(Counted(CausalAttention(True, 0.0))), torch.randn(3, 5, WIDTH)
    assert_same(2 * block(x), block(x))
    assert [(a is block, b is x) for a, b in calls] == [(True, True)] * 2


@pytest.mark.parametrize("name", ["torchtitan.models", "transformers_modules.own", "logging_utils"])
def test_a_package_is_not_trusted_for_the_start_of_its_name(name):
    scope = {"__name__": name, "seen": []}
    exec("def activate(x):\n    seen.append(x)\n    return x.relu()", scope)
    stock, fast = pair("BertModel")
    for model in (stock, fast):
        del model.encoder.layer[0].intermediate.intermediate_act_fn
        model.encoder.layer[0].intermediate.intermediate_act_fn = scope["activate"]
    inputs = batch()
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
    assert len(scope["seen"]) == 2


def test_code_that_was_put_into_a_librarys_module_is_a_users(monkeypatch):
    """Patching tools run their own source in the library's globals."""
    seen = []
    monkeypatch.setattr(modeling_llama, "rotate_half", None)
    monkeypatch.setattr(modeling_llama, "seen", seen, raising=False)
    exec("def rotate_half(x):\n    seen.append(x)\n    return x.flip(-1)", vars(modeling_llama))
    stock, fast = pair("LlamaModel")
    inputs = batch()
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
    assert len(seen) == 2 * 2 * 2


def test_a_model_that_keeps_a_closure_over_itself_is_freed():
    model = pair("BertModel")[1]
    part = model.encoder.layer[0].intermediate
    del part.intermediate_act_fn
    part.intermediate_act_fn = lambda x, part=part: F.relu(x)
    model(**batch())
    weight = weakref.ref(part.dense.weight)
    del model, part
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("through_data", [False, True])
def test_a_window_in_the_place_of_the_causal_buffer_is_not_taken_for_it(through_data):
    stock, fast = pair("OpenAIGPTModel", attention="eager", n_positions=LONGEST)
    tokens = torch.randint(50, (3, LONGEST))
    with plans_run() as ran:
        fast(tokens)
    for buffer in (model.h[1].attn.bias for model in (stock, fast)):
        (buffer.data if through_data else buffer).triu_(-15)  # no small sample reaches that far
    assert_same(fast(tokens)[0], stock(tokens)[0])
    assert whole_layers(ran) == 2


@pytest.mark.parametrize("attention", [TorchsAttention, lambda: ShiftedAttention(True, 0.0)])
def test_attention_with_no_plan_still_reaches_the_kernels(device, attention):
    assert compared(GPT(attention), device) == ([2, 4, 2], 0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("attention", [CausalAttention, ShiftedAttention])
def test_a_checkpoints_second_run_drops_what_its_first_did(attention, reentrant):
    """A gradient under other masks would not be the slope of the function that ran."""
    model = tk.accelerate(GPT(lambda: attention(True, 0.3), reentrant))
    tokens, weight = torch.randint(50, (3, 11)), model.embedding.weight

    def loss(shift):
        torch.manual_seed(1)
        with torch.no_grad():
            weight.add_(shift)
        return model(tokens).square().mean()

    with tk.backend("native"):
        loss(0).backward()
        shift = 0.03 * F.normalize(weight.grad.flatten(), dim=0).view_as(weight)
        slope = (loss(shift) - loss(-2 * shift)).item() / 0.06
    assert slope == pytest.approx(weight.grad.norm().item(), rel=0.01)


def test_a_compiled_child_is_traced_outside_the_redirect():
    torch.compiler.reset()
    stock, graphs = GPT(lambda: ShiftedAttention(True, 0.0)), []
    fast, tokens = tk.accelerate(copy.deepcopy(stock)), torch.randint(50, (3, 11))
    fast.head.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    fast.blocks[0].compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert_same(step(fast, tokens), step(stock, tokens))
    assert len(graphs) == 1


def test_an_error_leaves_no_mode_behind():
    fast = tk.accelerate(GPT(lambda: CausalAttention(True, 0.0)))
    with pytest.raises(IndexError):
        fast(torch.tensor([[50]]))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x)


class Registered(Plain):
    def __init_subclass__(cls, *, name):
        raise AssertionError("a subclass was made")


class OldStyle(Plain):
    def forward(self, x):
        return self.layer(super(self.__class__, self).forward(x))


class Named(Plain):
    def forward(self, x):
        return super().forward(x) * len(type(self).__name__ + self.__class__.__name__)


@pytest.mark.filterwarnings("ignore:.*nothing to swap")
@pytest.mark.parametrize(
    ("cls", "kernels"), [(Plain, 1), (Named, 1), (Registered, 0), (OldStyle, 0)]
)
def test_classes_that_cannot_take_a_subclass_are_left(cls, kernels):
    assert fused_kernels(cls(), torch.randn(5, 8))["linear_forward"] == kernels


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "convert", [torch.fx.symbolic_trace, torch.jit.script], ids=["fx", "script"]
)
def test_tracers_still_work(convert):
    stock = nn.Sequential(Plain(), nn.LayerNorm(8), nn.Dropout()).eval()
    x = torch.randn(5, 8)
    assert_same(convert(tk.accelerate(copy.deepcopy(stock)))(x), stock(x))


@pytest.mark.parametrize("kind", ["frozen input", "bfloat16", "strided"])
def test_an_input_that_torch_does_not_save_may_be_edited_in_place(kind):
    class Accumulates(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(WIDTH, WIDTH) if kind == "strided" else nn.RMSNorm(WIDTH)

        def forward(self, x):
            x = x.transpose(0, 1).clone()
            return x.add_(self.branch(x))

    stock = Accumulates().to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
    x = torch.randn(9, 7, WIDTH).to(stock.branch.weight).requires_grad_(kind == "bfloat16")
    fast = tk.accelerate(copy.deepcopy(stock))
    with Kernels() as kernels:
        ours = step(fast, x)
    assert_same(ours, step(stock, x), **{"rtol": 0.02, "atol": 0.02} if kind == "bfloat16" else {})
    assert kernels.calls


@pytest.mark.parametrize("op", ["add_norm", "feed_forward", "project_qkv", "rotary"])
def test_an_ops_backward_pass_may_be_the_one_that_reruns_a_checkpoint(op):
    x, weight = torch.randn(2, 2, 5, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    table = torch.randn(2, 5, 8)
    last = {
        "add_norm": lambda y: [tk.functional.add_norm(y, y, weight[0], weight[1])],
        "feed_forward": lambda y: [tk.functional.feed_forward(y, weight, None, weight, None)],
        "project_qkv": lambda y: tk.functional.project_qkv(y, *[weight, None] * 3),
        "rotary": lambda y: [tk.functional.rotary(y, table, table, query_weight=weight[0])],
    }[op]

    def gradients(run):
        with tk.backend("native"):
            return torch.autograd.grad(sum(y.sin().sum() for y in run(x)), [x, weight])

    expected = gradients(lambda x: last(x.sin()))
    assert_same(
        gradients(lambda x: checkpoint(lambda x: last(x.sin()), x, use_reentrant=False)), expected
    )
