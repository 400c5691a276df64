"""Plans for mixtures of experts and today's attention, and for ops that no rule knows."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import transformer_kernels as tk
from benchmarks import recent_models
from transformer_kernels.engine.capture import planner
from transformer_kernels.engine.ir import steps

from ..support.models import Kernels, assert_same, attentions, batch, labelled, plans_run, run
from ..sweep.explained import PLAN, WHOLE_PLANS, Explained

DENSE = ("GLM-4", "Gemma 4", "Qwen3.5", "Cohere", "GPT-J", "Bloom", "NLLB")
LAYERS = {"Gemma 4": 4, "Llama 4": 4}  # so that keys are shared, and that a layer has no rotary
# Qwen3.5's recurrent layers have no kernel, so these models of it have none.
SETTINGS = {x: {"full_attention_interval": 1} for x in ("Qwen3.5", "Qwen3.5-MoE")}


def pair(name, device="cpu", **settings):
    if not hasattr(transformers, recent_models.CLASSES[name]):
        pytest.skip("this version of transformers lacks it")
    settings = {"vocab_size": 50, **SETTINGS.get(name, {}), **settings}
    stock = recent_models.build(name, 128, LAYERS.get(name, 2), **settings).cpu()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return stock.to(device), tk.accelerate(copy.deepcopy(stock))


def each_family(*quick):
    marks = lambda name: [] if name in quick else [pytest.mark.slow]  # noqa: E731
    cases = [pytest.param(name, marks=marks(name)) for name in recent_models.CLASSES]
    return pytest.mark.parametrize("name", cases)


def step(model, inputs, **keywords):
    outputs = model(**labelled("", inputs), use_cache=False, **keywords)
    weights = [x for x in model.parameters() if x.requires_grad]
    return outputs.loss, torch.autograd.grad(outputs.loss, weights, allow_unused=True)


@each_family("Qwen3-MoE", "gpt-oss", "DeepSeek-V3", "Bloom")
def test_training_runs_whole_layers_on_the_kernels(device, name):
    (stock, fast), inputs = pair(name, device), batch(device)
    with tk.backend("native"), Kernels() as kernels:
        ours = step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    layers = LAYERS.get(name, 2)
    assert WHOLE_PLANS in Explained(fast).features()
    assert attentions(kernels.calls, "backward") == layers * (3 if name == "NLLB" else 1)
    assert kernels.calls["moe_backward"] == layers * (name not in DENSE)
    assert bool(kernels.calls["rotary_backward"]) == (name not in ("Bloom", "NLLB"))


@each_family("Llama 4", "Gemma 4", "GLM-4")
def test_a_prompt_and_later_tokens_run_whole_layers(device, name):
    (stock, fast), inputs = pair(name, device), batch(device, "left")
    key, caches = "input_ids", [None, None]
    if name == "NLLB":
        key = "decoder_input_ids"
        inputs[key] = inputs["input_ids"]
    for count in (1, 3, 0):
        results = [
            run(x, inputs, past_key_values=y) for x, y in zip((fast, stock), caches, strict=True)
        ]
        (ours, kernels), (theirs, _) = results
        assert_same(ours.logits, theirs.logits, atol=1e-4)
        assert WHOLE_PLANS in Explained(fast).features()
        assert bool(kernels["moe_forward"]) == (name not in DENSE)
        caches = [ours.past_key_values, theirs.past_key_values]
        inputs[key] = torch.randint(3, 50, (4, count), device=device)
        if name != "NLLB":
            inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, count), value=1)


@each_family()
@pytest.mark.parametrize("how", ["autocast", "bfloat16", "checkpoints", "frozen", "compiled"])
def test_other_ways_to_train(device, name, how):
    if how == "compiled" and device != "cpu":
        pytest.skip("Dynamo traces the same steps for every device")
    # In 16 bits a near-tie may go either way, so there each token takes every expert.
    fixed = how in ("autocast", "bfloat16") and name not in DENSE
    settings = {"num_experts_per_tok": 32, "topk_group": 8, "n_group": 8} if fixed else {}
    (stock, fast), inputs = pair(name, device, **settings), batch(device)
    for model in (stock, fast) if how == "frozen" else ():
        for weight in [*model.parameters()][1:]:
            weight.requires_grad_(weight.dim() == 1)
    exact = step(stock, inputs)
    if how == "checkpoints":
        for module in fast.modules():  # in eval mode, but for the layers' own flag
            module.training = hasattr(module, "gradient_checkpointing") and name != "NLLB"
        fast.gradient_checkpointing_enable()
    if how == "compiled":
        step(fast, inputs)
        torch.compiler.reset()
        fast.compile(backend="aot_eager")
    if how not in ("autocast", "bfloat16"):
        assert_same(step(fast, inputs), exact, atol=1e-4)
    else:
        with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
            dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
            results = [step(model.to(dtype), inputs)[1] for model in (fast, stock)]
        ours, theirs = (
            sum((x - y).square().sum() for x, y in zip(z, exact[1], strict=True) if y is not None)
            for z in results
        )
        assert ours.sqrt() <= 2 * theirs.sqrt()
    # The shape of shared keys is learned from a real call of the same kind, which a trace is not.
    wanted = PLAN if (how, name) == ("compiled", "Gemma 4") else WHOLE_PLANS
    assert wanted in Explained(fast).features(), tk.explain(fast)


@pytest.mark.parametrize("name", ["DeepSeek-V3", pytest.param("Mixtral", marks=pytest.mark.slow)])
def test_the_same_input_chooses_the_same_experts_in_16_bits(name):
    stock, fast = (model.model.layers[0].mlp.bfloat16() for model in pair(name))
    x, seen = torch.randn(1, 512, 128, dtype=torch.bfloat16), []
    stock.experts.register_forward_pre_hook(lambda _, args: seen.append(args[1:]))

    class Spy(Kernels):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.transformer_kernels.moe_forward.default:
                seen.append(tuple(y[0] for y in args[1:3]))
            return op(*args, **(kwargs or {}))

    with torch.no_grad(), tk.backend("native"), Spy():
        stock(x), fast(x)
    assert_same(*seen, rtol=0, atol=0)


@each_family("Gemma 4")
def test_documents_that_share_a_row_stay_apart(device, name):
    if name == "NLLB":
        pytest.skip("it takes no positions")
    (stock, fast), inputs = pair(name, device, num_key_value_heads=2), batch(device, lengths=(10,))
    given = {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"], "use_cache": False}
    given["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0, 1]], device=device)

    def gradients(model):
        return torch.autograd.grad(model(**given).loss, [*model.parameters()], allow_unused=True)

    with tk.backend("native"):
        assert_same(gradients(fast), gradients(stock), atol=1e-4)


def test_router_logits_are_reported_from_inside_the_plan():
    (stock, fast), inputs = pair("Qwen3-MoE", router_aux_loss_coef=0.5), batch()
    for asks in (True, False, True):
        with plans_run() as ran:
            ours = step(fast, inputs, output_router_logits=asks)
        assert_same(ours, step(stock, inputs, output_router_logits=asks), atol=1e-4)
        assert [len(x.plan.steps_of(steps.Report)) for x in ran] == [asks] * 2


def _doubled(experts, x, indices, weights):
    return 2 * type(experts).forward.__wrapped__(experts, x, indices, weights)


def _registered(model, monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    name = model.config._experts_implementation
    monkeypatch.setitem(ExpertsInterface._global_mapping, name, _doubled)


def _each_module(change):
    return lambda model, _: [change(x.mlp.experts) for x in model.model.layers]


CHANGES = {
    "limit": (True, _each_module(lambda x: setattr(x, "limit", 0.1))),
    "alpha": (True, _each_module(lambda x: setattr(x, "alpha", 3.0))),
    "hook": (False, _each_module(lambda x: x.register_forward_hook(lambda *y: 2 * y[2]))),
    "gate": (False, _each_module(lambda x: setattr(x, "_apply_gate", lambda y: y[..., ::2].sin()))),
    "implementation": (False, _registered),
    "expert parallelism": (False, _each_module(lambda x: setattr(x, "_is_expert_parallel", True))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_experts_that_change_are_read_again_or_called(change, monkeypatch):
    (stock, fast), inputs = pair("gpt-oss"), batch()
    assert run(fast, inputs)[1]["moe_forward"] == 2
    stays_fused, make = CHANGES[change]
    make(stock, monkeypatch), make(fast, monkeypatch)
    for _ in range(2):
        with plans_run() as ran:
            ours, kernels = run(fast, inputs)
        assert_same(ours.logits, run(stock, inputs)[0].logits, atol=1e-4)
    assert kernels["moe_forward"] == 2 * stays_fused
    assert [x.is_whole_layer for x in ran] == [True, True]


def test_a_hook_inside_the_experts_is_called():
    (stock, fast), inputs = pair("Mixtral"), batch()
    for model in (stock, fast):
        model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *x: 2 * x[2])
    for _ in range(2):
        ours, kernels = run(fast, inputs)
        assert_same(ours.logits, stock(**inputs).logits, atol=1e-4)
    assert kernels["moe_forward"] == 1


def test_router_logits_are_reported_once_though_a_child_surprises_the_plan():
    (stock, fast), inputs = pair("Mixtral"), batch()
    for model in (stock, fast):
        model.model.layers[0].mlp.experts.register_forward_hook(lambda *x: x[2].bfloat16())
    for _ in range(2):
        ours, theirs = (run(x, inputs, output_router_logits=True)[0] for x in (fast, stock))
        assert len(ours.router_logits) == 2
        assert_same(ours.router_logits[0], theirs.router_logits[0], atol=1e-4)


@pytest.mark.parametrize("path", ["transformer.h.0", "transformer.h.0.self_attention"])
def test_a_hook_still_sees_the_attention_weights_that_its_module_returns(path):
    (stock, fast), inputs, seen = pair("Bloom"), batch(), []
    run(fast, inputs)
    assert_same(*(run(x, inputs, output_attentions=True)[0].attentions for x in (fast, stock)))
    for model in (fast, stock):
        model.get_submodule(path).register_forward_hook(lambda *x: seen.append(x[2][1]))
        run(model, inputs)
        model.generate(inputs["input_ids"][:1, :4], max_new_tokens=5, min_new_tokens=5)
    assert_same(seen[:6], seen[6:])


def test_a_bias_as_long_as_the_keys_is_not_read_again_for_each_length():
    stock, fast = pair("Bloom")
    run(fast, batch())
    with mock.patch.object(planner, "_read_anew", side_effect=AssertionError):
        for lengths in [(9, 4), (64,), (2, 2), (33, 7, 7)]:
            inputs = batch(lengths=lengths)
            ours, kernels = run(fast, inputs)
            assert_same(ours.logits, stock(**inputs).logits, atol=1e-4)
            assert attentions(kernels) == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_images_that_lie_end_to_end_attend_each_to_itself(device, attention):
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    sizes = {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = qwen.Qwen2VLVisionConfig(**sizes, initializer_range=0.2, attn_implementation=attention)
    stock = qwen.Qwen2VisionTransformerPretrainedModel(config).to(device)
    fast = tk.accelerate(copy.deepcopy(stock))
    # The first has as many patches as a head has features, which must not be taken for a rule.
    for grids in ([[1, 4, 4]], [[1, 2, 6], [2, 4, 2], [1, 2, 2]]):
        grids = torch.tensor(grids, device=device)
        patches = torch.randn(int(grids.prod(1).sum()), 24, device=device)

        def outputs(model, grids=grids, patches=patches):
            out = model(patches, grids).last_hidden_state
            return out, torch.autograd.grad(out.sin().sum(), [*model.blocks.parameters()])

        with tk.backend("native"), Kernels() as kernels:
            ours = outputs(fast)
        assert_same(ours, outputs(stock), atol=1e-3)
        assert kernels.calls["packed_attention_backward"] == kernels.calls["rotary_backward"] == 2


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 12), nn.Linear(12, 8), middle
        self.table = nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        return self.middle(self, self.down(F.silu(self.up(x))))


def _heads(x):
    return x.unflatten(-1, (2, 4))


def _positions(x):
    return torch.arange(x.shape[1])[:, None]


def _filled(x):
    out = x.new_empty(x.shape)
    out[..., 3:] = x[..., :5]
    out[..., :3].copy_(x[..., 5:])
    return out


EACH_TOKEN_ALONE = {
    "top k": lambda m, x: x * x.topk(3).values.sum(-1)[..., None],
    "flat rows": lambda m, x: x.flatten(0, 1).softmax(1).view_as(x),
    "heads": lambda m, x: _heads(x).transpose(1, 2).cumsum(3).transpose(1, 2).flatten(2),
    "a weight for each head": lambda m, x: (_heads(x) * m.table).flatten(2),
    "look up": lambda m, x: x * m.table[0][_heads(x).argmax(-1)].repeat_interleave(4, -1),
    "where": lambda m, x: torch.where(x > 0, x, x.abs().log1p()),
    "positions": lambda m, x: x * _positions(x),
    "every other": lambda m, x: torch.stack([x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    "part of each head": lambda m, x: _heads(x)[..., 1:3].flatten(2).sin().repeat(1, 1, 2),
    "filled": lambda m, x: _filled(x),
}
ACROSS_TOKENS = {
    "softmax": lambda m, x: x.softmax(1),
    "flat rows": lambda m, x: x.flatten(0, 1).softmax(0).view_as(x),
    "no axis": lambda m, x: x - x.max(),
    "two axes": lambda m, x: x - x.sum((1, 2), keepdim=True),
    "transposed": lambda m, x: x.mT.cumsum(-1).mT,
    "first token": lambda m, x: x * x[:, :1],
    "flat positions": lambda m, x: (
        x.flatten(0, 1) * torch.arange(x.shape[:2].numel())[:, None]
    ).view_as(x),
}


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize(
    "middle", [*EACH_TOKEN_ALONE.items(), *ACROSS_TOKENS.items()], ids=lambda x: x[0]
)
def test_an_op_with_no_rule_stays_in_the_plan_if_it_treats_each_token_alone(middle):
    stock = Block(middle[1])
    fast = tk.accelerate(copy.deepcopy(stock))
    for shape in [(3, 5, 8), (1, 1, 8), (8, 8, 8)]:
        x = torch.randn(shape, requires_grad=True)
        with plans_run() as ran:
            results = [model(x) for model in (fast, stock)]
        assert_same(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results))
        assert len(ran) == (middle in EACH_TOKEN_ALONE.items()), tk.explain(fast)


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.rand(())


@pytest.mark.usefixtures("as_a_library")
def test_reading_a_child_that_draws_random_numbers_draws_none():
    stock, x = Block(lambda m, x: m.drop(x)), torch.randn(2, 3, 8)
    stock.drop, results = DropPath(), []
    for model in (tk.accelerate(copy.deepcopy(stock)), stock):
        torch.manual_seed(1)
        results.append(model(x))
    assert_same(*results)


JOINS = {
    "pairs": (2, lambda x: x.view(-1, 8)),
    "fours": (4, lambda x: x.reshape(-1, 8)),
    "tokens that are no neighbours": (2, lambda x: x.view(2, -1, 4).transpose(0, 1).flatten(1)),
}


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("name", JOINS)
def test_a_block_may_make_one_token_of_several_neighbours(device, name):
    class Merger(Block):
        def forward(self, x):
            return super().forward(join(F.layer_norm(x, x.shape[1:])))

    count, join = JOINS[name]
    stock = Merger(lambda m, x: x).to(device)
    fast = tk.accelerate(copy.deepcopy(stock))
    for tokens in (1, 7):
        x = torch.randn(tokens * count, 8 // count, device=device, requires_grad=True)
        with plans_run() as ran:
            results = [model(x) for model in (fast, stock)]
        assert_same(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results))
        assert len(ran) == (name != "tokens that are no neighbours"), tk.explain(fast)
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        fast(x[1:])


class Tables(Block):
    def forward(self, x, tables):
        return self.middle(self.down(F.silu(self.up(x))), tables)


def _replaces_one(x, tables):
    tables[0] = x
    return x * tables[1]


USES_OF_A_LIST = {
    "indexes": (True, lambda x, tables: x * tables[0] + tables[-1]),
    "unpacks": (True, lambda x, tables: torch.addcmul(x, *tables)),
    "writes to": (False, _replaces_one),
    "pops": (False, lambda x, tables: x * tables.pop()),
}


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("use", USES_OF_A_LIST)
def test_a_plan_reads_a_pair_of_tensors_in_a_list_and_loses_no_write_to_it(use):
    has_plan, middle = USES_OF_A_LIST[use]
    stock = Tables(middle)
    fast = tk.accelerate(copy.deepcopy(stock))
    for _ in range(2):
        x, *tables = torch.randn(3, 2, 5, 8)
        ours, theirs = [*tables], [*tables]
        with plans_run() as ran:
            assert_same((fast(x, ours), ours), (stock(x, theirs), theirs))
    assert len(ran) == has_plan, tk.explain(fast)


class WithoutGradients(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x.sin()


@pytest.mark.usefixtures("as_a_library")
def test_a_child_that_turns_gradients_off_is_called_by_a_plan():
    stock, x = Block(lambda m, x: x + m.child(x)), torch.randn(2, 3, 8, requires_grad=True)
    stock.child = WithoutGradients()
    with plans_run() as ran:
        results = [model(x) for model in (tk.accelerate(copy.deepcopy(stock)), stock)]
    assert_same(*((y, torch.autograd.grad(y.sum(), x)) for y in results))
    assert [[path for path, _ in run.plan.called] for run in ran] == [["child"]]
