"""The named values of a plan, its print, and dropout rates that follow a schedule."""

import ast
import functools

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.ir import steps
from transformer_kernels.engine.ir.plan import INPUT, Builder, Member, Plan, Rate, Step
from transformer_kernels.engine.runtime.binding import Binding, run_traceable, traceable_program

from ..support.models import plans_run
from ..support.routes import leave_to_torch
from .test_families import family_pair

WIDTH = 32


def test_a_steps_values_have_names_and_places():
    step = Step(steps.Norm(WIDTH, 1e-5, rms=True), (INPUT, 3), (4, 5))
    assert step.inputs == (INPUT, 3, None, None, None)
    assert (step.inputs.residual, step.inputs.scale, step.outputs.total) == (3, None, 5)
    assert step._replace(inputs=step.inputs.replace(weight=2)).inputs.weight == 2
    with pytest.raises(AttributeError, match="residue is not among"):
        _ = step.inputs.residue


class Layer(nn.Module):
    def __init__(self, rates):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.drops = nn.ModuleList(map(nn.Dropout, rates))

    def set_rates(self, rates):
        for dropout, rate in zip(self.drops, rates, strict=True):
            dropout.p = rate


def plan_with(rates):
    """It has each op that drops, and each has a rate of its own."""

    def members(*names):
        return [Member(f"{name}.{part}") for name in names for part in ("weight", "bias")]

    builder = Builder()
    add = builder.add
    heads = add(steps.Qkv(), INPUT, *members("q", "k", "v"))
    x = add(steps.Attend(0.25, 2, 2, 16, rates[0]), *heads, *add(steps.Masks()))
    x = add(steps.Norm(WIDTH, 1e-5, False, dropout_p=rates[1]), x, INPUT)[0]
    x = add(steps.FeedForward("gelu", rates[2]), x, *members("up"), None, None, *members("down"))
    x = add(steps.Dropout(rates[3]), x)
    return Plan(tuple(builder.steps), x, x)


def scheduled_plan():
    rates = [Rate(0.5) for _ in range(4)]
    for index, rate in enumerate(rates):
        rate.source = Member(f"drops.{index}.p")
    return plan_with(rates)


def test_a_plan_prints_as_python():
    lines = str(scheduled_plan()).splitlines()
    assert lines[0] == "def forward(self, x, *args):"
    assert lines[1].startswith("    query, key, value = qkv(x, w_query=self.q.weight, b_query=")
    assert lines[-2:] == ["    h4 = dropout(h3, dropout_p=self.drops[3].p)", "    return h4"]


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Qwen3", "T5"])
def test_a_models_printed_plans_parse(name):
    fast = family_pair(name, "cpu")[1]
    with plans_run() as ran:
        fast(**inputs_for(fast, 2, 9))
    assert ran and all(
        len(ast.parse(str(x.plan)).body[0].body) == len(x.plan.steps) + 1 for x in ran
    )


def results(run, layer, create_graph=False):
    """The rates change between the forward and the backward pass."""
    torch.manual_seed(1)
    x = torch.randn(2, 20, WIDTH).to(layer.q.weight).requires_grad_()
    out = run([x])
    layer.set_rates([0.9] * 4)
    if not out.requires_grad:
        return [out]
    learned = [y for y in (x, *layer.parameters()) if y.requires_grad]
    return [out, *torch.autograd.grad(out.sin().sum(), learned, create_graph=create_graph)]


SCHEDULE = [(0.1, 0.2, 0.3, 0.4), (0.35, 0.05, 0.6, 0.15)]


@pytest.mark.parametrize(
    "how", ["one node", "second derivative", "frozen", "no gradients", "torch", "reference", "fp64"]
)
def test_a_rate_is_read_on_each_call(device, how, monkeypatch):
    if how == "torch":
        leave_to_torch(monkeypatch, torch.float32)
    plan, dtype = scheduled_plan(), torch.float64 if how == "fp64" else torch.float32
    layers = [Layer(SCHEDULE[0]).to(device, dtype).requires_grad_(how != "frozen") for _ in "ab"]
    bound = [(layer, Binding(layer, plan, None)) for layer in layers]
    mode, again = tk.backend("reference" if how == "reference" else "auto"), "second" in how
    with mode, torch.set_grad_enabled(how != "no gradients"):
        for rates in SCHEDULE:
            for (layer, binding), own in zip(bound, (rates, rates[::-1]), strict=True):
                layer.set_rates(own)
                ours = results(functools.partial(binding.run, module=layer), layer, again)
                constant = Binding(layer, plan_with(own), None)
                expected = results(functools.partial(constant.run, module=layer), layer, again)
                torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert len(plan.programs) == 1


def test_a_compiled_plan_follows_its_rates():
    layer, program = Layer(SCHEDULE[0]), traceable_program(scheduled_plan(), 1)
    run = torch.compile(lambda x: run_traceable(program, layer, x), backend="eager", fullgraph=True)
    for rates in SCHEDULE:
        layer.set_rates(rates)
        constant = traceable_program(plan_with(rates), 1)
        ours = results(run, layer)
        expected = results(lambda x, p=constant: run_traceable(p, layer, x), layer)
        torch.testing.assert_close(ours, expected)


class EagerAttention(nn.Module):
    def __init__(self, scores, weights, values):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.scores, self.weights, self.values = scores, weights, values

    def forward(self, x):
        q, k, v = (f(x).view(*x.shape[:2], 2, 16).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = (q.to(self.scores) @ k.to(self.scores).mT).softmax(-1).to(self.weights)
        mixed = weights.to(self.values) @ v.to(self.values)
        return self.o(mixed.to(x.dtype).transpose(1, 2).flatten(2))


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("wide", ["scores", "values"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_attention_with_scores_and_values_of_two_dtypes(wide, has_gradients):
    dtypes = dict.fromkeys(["scores", "weights", "values"], torch.bfloat16) | {wide: torch.float32}
    layer, x = EagerAttention(**dtypes).bfloat16(), torch.randn(2, 20, WIDTH).bfloat16()
    expected = layer(x)
    with plans_run() as ran, torch.set_grad_enabled(has_gradients):
        out = tk.accelerate(layer)(x)
    assert ran and (out - expected).norm() < 0.02 * expected.norm()
    if has_gradients:
        ours, stock = (torch.autograd.grad(y.sum(), layer.q.weight)[0] for y in (out, expected))
        assert (ours - stock).norm() < 0.03 * stock.norm()


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("rounded", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_coarsely_rounded_attention_weights_stay_so(rounded):
    layer, x = EagerAttention(torch.float32, rounded, torch.float32), torch.randn(2, 20, WIDTH)
    expected = layer(x)
    torch.testing.assert_close(tk.accelerate(layer)(x), expected)
