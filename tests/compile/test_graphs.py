"""The backend beside the rest of `torch.compile`: shapes, breaks, modes, options and reports."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk
from benchmarks.backend_cases import SpelledBlock

from ..support.compiling import IS_INSTALLED, WITH_INDUCTOR, WITHOUT_INDUCTOR
from ..support.models import NO_DROPOUT, batch, labelled, tiny
from ..support.ranks import on_two_ranks
from .comparing import (
    Function,
    assert_close,
    compare,
    results,
)

WIDTH, LONGEST = 64, 48
SLOW = pytest.mark.slow
ALONE = pytest.param(WITHOUT_INDUCTOR, id="alone")
EACH_WAY = pytest.mark.parametrize(
    "how", [ALONE, pytest.param(WITH_INDUCTOR, id="inductor", marks=SLOW)]
)


def gpt(layers=2):
    return nn.Sequential(*(SpelledBlock(WIDTH, LONGEST) for _ in range(layers)))


def tokens(batch=2, length=21, device="cpu"):
    return torch.randn(batch, length, WIDTH, device=device, requires_grad=True)


def assert_all_fused(found, layers=2):
    for kernel in ("attention_backward", "feed_forward_backward"):
        assert found.kernels[kernel] == layers, found
    assert found.kernels["add_norm_backward"] == 2 * layers and not found.left


def test_inductor_gets_the_rest_of_a_gpt():
    assert_all_fused(compare(gpt(1), tokens(), how=WITH_INDUCTOR), layers=1)


@pytest.mark.card
@pytest.mark.parametrize("mode", ["auto", "native"])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_a_gpt_on_a_gpu(device, mode):
    found = compare(gpt().to(device), tokens(device=device), mode=mode, tolerance=1e-4)
    assert found.fused["attention"] == 2 and "projections" not in found.fused
    if mode == "native":
        assert_all_fused(found)


@pytest.mark.card
def test_a_gpus_ops_can_be_traced_as_inductor_does(monkeypatch):
    """Inductor's own code for a GPU needs a real one."""
    from transformer_kernels.backends import compiler_private

    def traced(module, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    traced.reset = lambda: None
    monkeypatch.setattr(compiler_private, "inductor", lambda *_: traced)
    with torch.autocast("cuda", torch.bfloat16):
        found = compare(gpt().cuda(), tokens(device="cuda"), how=WITH_INDUCTOR, tolerance=5e-2)
    assert_all_fused(found)


@EACH_WAY
@pytest.mark.parametrize("dynamic", [True, None], ids=["asked for", "found out"])
def test_other_sizes_need_no_new_graph(dynamic, how):
    stock = gpt(1)
    model = copy.deepcopy(stock)
    model.compile(**how, dynamic=dynamic, fullgraph=True)
    for turn, sizes in enumerate([(2, 21), (3, 30), (5, 19), (4, 40)]):
        x = tokens(*sizes)
        with (
            tk.backend("native"),
            torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"),
        ):
            found = results(model, [x])
        assert_close(found, results(stock, [x]), 2e-5)
    assert tk.explain(model).verdict.count("1 x") == 4 and "1 x feed-forward" in str(
        tk.explain(model)
    )


def test_regrouped_heads_and_a_scale_that_follows_the_length():
    def attend(m, q, seen):
        batch, heads, length, _ = q.shape
        flat = q.flatten(0, 1)
        scores = (torch.bmm(flat, flat.mT) / length**0.5).view(batch, heads, length, length)
        weights = scores.masked_fill(~seen, -1e9).view(-1, length, length).softmax(-1)
        return torch.bmm(weights, flat).view(scores.size(0), heads, length, -1)

    model = Function(attend)
    compiled = torch.compile(model, **WITHOUT_INDUCTOR, dynamic=True)
    for batch_size, length in ((3, 6), (2, 11), (5, 7)):
        inputs = torch.randn(batch_size, 4, length, 8), torch.rand(batch_size, 1, 1, length) < 0.5
        torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert "1 x attention" in tk.explain(compiled).verdict, tk.explain(compiled)


@EACH_WAY
def test_a_setting_that_changes_is_followed(how):
    stock = gpt(1)
    model = copy.deepcopy(stock)
    model.compile(**how)
    for eps in (1e-5, 0.1, 0.5, 2.0):
        stock[0].norm1.eps = model[0].norm1.eps = eps
        assert_close(results(model, [x := tokens()]), results(stock, [x]), 2e-5)
        assert "norm" in tk.explain(model).verdict


def test_a_temperature_on_a_schedule_needs_no_new_graph():
    model = Function(lambda m, x: (x @ x.mT / m.temperature).softmax(-1) @ x)
    compiled, x = torch.compile(model, **WITHOUT_INDUCTOR), tokens()
    for turn in range(5):
        model.temperature = 8.5 + turn
        with torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
            torch.testing.assert_close(compiled(x), model(x))
    assert "1 x attention" in tk.explain(model).verdict


def test_a_number_that_is_used_twice_is_never_stale():
    def attend(x, bias, factor):
        return ((x @ x.mT * factor + bias) * factor).softmax(-1) @ x

    compiled, inputs = (
        torch.compile(attend, **WITHOUT_INDUCTOR),
        (tokens() / 8, torch.randn(21, 21)),
    )
    for factor in (2.0, 3.0, 0.5):
        torch.testing.assert_close(compiled(*inputs, factor), attend(*inputs, factor))


def test_each_side_of_a_graph_break_is_fused():
    def broken(m, x):
        x = m.blocks[0](x)
        torch._dynamo.graph_break()
        return m.blocks[1](x.mul_(2))

    found = compare(Function(broken, blocks=gpt()), tokens())
    assert_all_fused(found)
    assert found.fused["attention"] == 2


@EACH_WAY
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_autocast(inside, how):
    def run(m, x):
        with torch.autocast("cpu", enabled=True):
            return m.blocks(x)

    with torch.autocast("cpu", enabled=not inside):
        model = Function(run, blocks=gpt()) if inside else gpt()
        assert_all_fused(compare(model, tokens(), tolerance=5e-2, how=how))


@EACH_WAY
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, how):
    def run(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    stock, x = Function(run, blocks=gpt()), tokens()
    model = copy.deepcopy(stock)
    model.compile(**how)
    with tk.backend("native"), torch.autograd.profiler.profile() as profile:
        for each in (stock, model):
            each(x).square().mean().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, stock)))
    assert any("attention_backward" in x.name for x in profile.function_events)


@EACH_WAY
def test_a_checkpoint_draws_the_same_dropout_twice(how):
    def block(m, x):
        return F.layer_norm(x + F.dropout(m.layer(x), 0.5), (WIDTH,))

    def gradient(function):
        model = Function(function, layer=layer)
        torch.manual_seed(0)
        out = torch.compile(model, **how)(x)
        return out, torch.autograd.grad(out, layer.bias, upstream)[0]

    layer, x, upstream = nn.Linear(WIDTH, WIDTH), tokens(), tokens().detach()
    with tk.backend("native"):
        plain = gradient(block)
        again = gradient(lambda m, x: checkpoint(block, m, x, use_reentrant=False))
    torch.testing.assert_close(again, plain)


@pytest.mark.parametrize("accelerated", [False, True], ids=["stock", "accelerated"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_a_model_of_transformers(name, attention, accelerated):
    stock, inputs = tiny(name, attention=attention, **NO_DROPOUT).train(), labelled(name, batch())
    model = tk.accelerate(copy.deepcopy(stock)) if accelerated else copy.deepcopy(stock)
    model.compile(**WITHOUT_INDUCTOR)
    inputs |= {"use_cache": False} if "GPT2" in name else {}
    with tk.backend("native"), torch.autograd.profiler.profile() as profile:
        found = results(model, [], inputs)
    assert_close(found, results(stock, [], inputs), 1e-4)
    ran = [x.name for x in profile.function_events]
    assert ran.count("transformer_kernels::feed_forward_backward") == 2
    assert sum("attention_backward" in x and "::" in x for x in ran) >= 2


def test_ddp_and_fsdp2_on_two_ranks():
    assert on_two_ranks("-m", "tests.compile.two_ranks").count("matches") == 2 * 2


@SLOW
def test_the_same_under_inductor():
    assert on_two_ranks("-m", "tests.compile.two_ranks", "inductor").count("matches") == 2 * 2


@EACH_WAY
def test_a_block_of_backend_reaches_code_that_is_compiled_already(how):
    model, x = gpt(1), tokens()
    model.compile(**how)
    for mode in ("native", "reference", "native"):
        with tk.backend(mode), torch.no_grad():
            model(x)
            with torch.autograd.profiler.profile() as profile:
                model(x)
        ran = any("attention_forward" in x.name for x in profile.function_events)
        assert ran == (mode == "native")


def test_the_mode_and_the_options_go_to_inductor(monkeypatch):
    from torch._inductor import compile_fx

    def note(module, inputs, config_patches, **_):
        given.append(config_patches)
        return module.forward

    given = []
    monkeypatch.setattr(compile_fx, "compile_fx", note)
    for how in (
        {"mode": "max-autotune-no-cudagraphs"},
        {"options": {"freezing": True, "inductor": True}},
    ):
        torch.compile(gpt(1), **WITH_INDUCTOR, **how)(tokens())
    assert given[0]["max_autotune"] and given[1] == {"freezing": True}


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": {"inductor": "no"}}, "must be True or False"),
        ({"options": {"inductor": False, "freezing": True}}, "nothing would read"),
        ({"options": {"frezing": True}}, "Unexpected optimization option"),
        ({"mode": "fastest"}, "Unrecognized mode"),
    ],
)
def test_a_bad_option_is_named(how, message):
    with pytest.raises(Exception, match=message):
        torch.compile(gpt(1), **WITH_INDUCTOR, **how)(tokens())


@pytest.mark.skipif(not IS_INSTALLED, reason="only an installed package has an entry point")
def test_it_needs_no_import(tmp_path):
    code = f"""
import sys, torch
layer = torch.compile(torch.nn.LayerNorm(8), **{WITHOUT_INDUCTOR})
assert layer(torch.ones(2, 8)).sum() == 0 and "transformer_kernels" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_explain_counts_the_layers_that_share_one_graph():
    model, other = gpt(3), gpt(1)
    for block in model:
        block.compile(**WITHOUT_INDUCTOR)
    model(tokens())
    report = tk.explain(model)
    assert "3 x attention" in report.verdict
    assert any(
        x.swapped == ("attention",) and "own_code_cases.py:" in x.path for x in report.entries
    )
    assert "Nothing is swapped" in tk.explain(other).verdict


def test_explain_gives_the_line_of_a_softmax_that_is_left():
    def route(m, x):
        return m.layer(x).softmax(-1).topk(2)

    model = torch.compile(Function(route, layer=nn.Linear(WIDTH, 8)), **WITHOUT_INDUCTOR)
    model(tokens())
    place = f"{__file__}:{route.__code__.co_firstlineno + 1}"
    assert f"({place}): softmax: its result goes into" in str(tk.explain(model))


def test_the_verdict_on_a_users_own_layers_names_the_backend():
    own, library = tk.accelerate(gpt()), tk.accelerate(nn.TransformerEncoderLayer(WIDTH, 2))
    for model in (own, library):
        model(tokens())
    assert 'backend="transformer_kernels"' in tk.explain(own).verdict
    assert "backend" not in tk.explain(library).verdict


def test_the_reports_keep_no_model_alive():
    model = gpt(1)
    torch.compile(model, **WITHOUT_INDUCTOR)(tokens())
    weight = weakref.ref(model[0].qkv.weight)
    del model
    torch.compiler.reset()
    gc.collect()
    assert weight() is None


@SLOW
def test_a_deep_model_is_read_with_no_recursion():
    found = compare(gpt(60), tokens(), learns=False, tolerance=1e-3)
    assert found.kernels["attention_forward"] == 60
