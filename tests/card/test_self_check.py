"""On a card that nobody has checked, each binary passes a trial before it serves a model."""

import contextlib
import copy
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.jit import JITFunction

import transformer_kernels as tk
from transformer_kernels.backends import checked, cuda
from transformer_kernels.backends.arguments import ARGUMENTS
from transformer_kernels.backends.triton import private, replay, rotary
from transformer_kernels.functional import decode, fallbacks, self_check

from ..ops.test_fallbacks import OPS
from ..ops.test_rotary import embedding
from ..ops.test_self_check import unturned
from ..support.backends import redirected
from ..support.direct_calls import arguments
from ..support.models import assert_same, batch, labelled, pair, tiny

pytestmark = pytest.mark.filterwarnings("error:transformer_kernels")
BF16 = torch.bfloat16


def on(kernels):
    return lambda test: pytest.mark.slow(pytest.mark.card(kernels=kernels)(test))


@pytest.fixture(autouse=True)
def _nothing_tried_yet(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_warned", set())
    monkeypatch.setattr(replay, "_plans", {})


@pytest.fixture
def seen(monkeypatch):
    """Triton's own hashes of the binaries. Whatever it compiles or first launches passes here."""
    seen = SimpleNamespace(tried={}, used={}, compiled=set(), needed=set(), names={})
    run = JITFunction.run

    def note(function, *args, grid, warmup, **keywords):
        kernel = run(function, *args, grid=grid, warmup=warmup, **keywords)
        # The self-check names a binary without compiling it, and must do so as Triton does.
        name = private.binary_of(function, args, keywords)
        assert seen.names.setdefault(name, kernel.hash) == kernel.hash
        assert len(set(seen.names.values())) == len(seen.names)
        seen.compiled.add(kernel.hash)
        if not self_check._role.is_in_trial:
            seen.needed.add(kernel.hash)
        if grid[0] and self_check._role.is_in_trial:
            seen.tried[kernel.hash] = kernel.name
        elif grid[0]:
            seen.used[kernel.hash] = kernel.name if kernel.hash in seen.tried else "UNTRIED"
        return kernel

    monkeypatch.setattr(JITFunction, "run", note)
    return seen


def assert_tried_as_used(seen, *names):
    assert seen.tried == seen.used and seen.compiled == seen.needed
    assert {name.removesuffix("_kernel") for name in seen.used.values()} == set(names)
    assert all(self_check._verdicts.values())


WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02}
LENGTHS = (200, 150, 190, 70)
ATTENTION = ("attention_forward", "query_backward", "key_backward")


def llama(dtype, **options):
    model = tiny("LlamaForCausalLM", "cuda", **WIDE, num_key_value_heads=1, eos_token_id=None)
    return tk.accelerate(model.to(dtype), **options)


def bert(dtype):
    return tk.accelerate(tiny("BertForSequenceClassification", "cuda", **WIDE).to(dtype))


def train(model):
    inputs = labelled(type(model).__name__, batch("cuda", lengths=LENGTHS))
    with torch.autocast("cuda", BF16):
        loss = model.train()(**inputs).loss
    loss.backward()


@on("launcher")
def test_llamas_training(seen):
    train(llama(torch.float32, fused_loss=True))
    others = ("rotary_forward", "rotary_backward", "cross_entropy_forward")
    assert_tried_as_used(seen, *ATTENTION, "tma_forward", "tma_backward", *others)


@on("launcher")
def test_berts_training(seen):
    train(bert(torch.float32))
    last_layer = ("hidden_forward", "hidden_backward")  # which runs on first tokens alone
    assert_tried_as_used(seen, *ATTENTION, "tma_forward", "tma_backward", *last_layer)


@on("launcher")
@pytest.mark.parametrize(("build", "own"), [(bert, "hidden_forward"), (llama, "rotary_forward")])
def test_inference_at_many_lengths(seen, build, own):
    model = build(BF16)
    with torch.inference_mode():
        for lengths in (LENGTHS, (37, 30), (128,) * 7 + (90,)):
            model(**batch("cuda", lengths=lengths))
    assert_tried_as_used(seen, "attention_forward", "tma_forward", own)


@on("launcher")
def test_llamas_generation(seen):
    model = llama(BF16)
    for lengths in ((20,), (37, 30)):
        model.generate(**batch("cuda", "left", lengths), max_new_tokens=5, pad_token_id=1)
    steps = ("decode_forward", "matvec_forward", "cache_attention_forward")
    assert_tried_as_used(seen, "rotary_forward", "attention_forward", *steps)


@on("launcher")
@pytest.mark.parametrize("kind", ["int8", "nested"])
def test_a_quantised_llamas_generation(seen, kind):
    from .test_quantised import pair  # which skips if the libraries are absent

    model = pair(kind, dtype=BF16)[1]
    for batch_size in (1, 2):
        prompts = torch.randint(3, 50, (batch_size, 20), device="cuda")
        model.generate(prompts, min_new_tokens=5, max_new_tokens=5)
    assert {"matvec_forward_kernel", "widen_kernel"} <= set(seen.used.values())
    assert seen.tried == seen.used and all(self_check._verdicts.values())


@on("launcher")
def test_a_cache_that_grows_until_it_is_split(seen):
    query = torch.randn(1, 2, 1, 64, device="cuda").to(BF16)
    for keys in (100, 101, 3000):
        cache = torch.randn(1, 2, keys, 64, device="cuda").to(BF16)
        mask = torch.ones(1, keys, dtype=torch.bool, device="cuda")
        tk.functional.attention(query, cache, cache, key_mask=mask)
    assert_tried_as_used(seen, "decode_forward", "merge_forward")
    assert len(self_check._verdicts) == 2  # the kernel takes another branch when it is split


def rotation():
    return {name: x.cuda() for name, x in embedding(torch.float32).items()}


@on("launcher")
def test_what_ran_on_request_is_still_tried_before_auto_takes_it(seen):
    tensors = rotation()
    with tk.backend("native"):
        tk.functional.rotary(**tensors)
    assert seen.used and not seen.tried
    tk.functional.rotary(**tensors)
    assert seen.tried.keys() == seen.used.keys()


@contextlib.contextmanager
def one_warning_each(ops, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(x.message) for x in caught if "transformer_kernels" in str(x.message)]
    assert [x.split()[2] for x in ours] == ops and all(cause in x for x in ours), ours


def assert_llama_is_right_without_its_rotary(cause):
    """In float32 and with no mask, that is its only Triton kernel."""
    stock, ours = pair("LlamaForCausalLM", "cuda")
    ids = batch("cuda")["input_ids"]
    with one_warning_each(["rotary_forward"], cause), torch.no_grad():
        for given in (ids, ids, ids[:1, :9]):
            assert_same(ours(given).logits, stock(given).logits)
    with one_warning_each(["rotary_backward"], cause):
        for model in (stock, ours) * 2:
            model(ids, labels=ids).loss.backward()
    assert_same(*([x.grad for x in model.parameters()] for model in (ours, stock)))


@on("interpreter")
def test_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(rotary, "_turned", unturned)
    assert_llama_is_right_without_its_rotary("relative error")


@triton.jit
def refused(x, cos, sin, batch, token, HALF, INTERLEAVED, BACK):
    tl.static_assert(False, "planted")


@pytest.fixture(params=[frozenset(), frozenset({90})], ids=["unchecked", "shipped as checked"])
def _either_card(request, monkeypatch):
    monkeypatch.setattr(checked, "CHECKED_ARCHITECTURES", request.param)
    monkeypatch.setattr(checked, "_verdicts", {})


def only_tritons_rotary():
    """The CPU's kernel no longer gives the values, so only a fallback can make them right."""
    return redirected(["rotary_forward", "rotary_backward"], cuda.launch_triton, "CUDA")


@on("launcher")
@pytest.mark.usefixtures("_either_card")
def test_a_kernel_that_does_not_compile(monkeypatch):
    monkeypatch.setattr(rotary, "_turned", refused)
    for name in ("rotary_forward_kernel", "rotary_backward_kernel", "_forward_heads"):
        monkeypatch.setattr(rotary, name, triton.jit(getattr(rotary, name).fn))  # with no cache
    monkeypatch.setattr(rotary, "_backward_heads", triton.jit(rotary._backward_heads.fn))
    with only_tritons_rotary():
        assert_llama_is_right_without_its_rotary("CompilationError")
        with tk.backend("native"), pytest.raises(triton.CompilationError):
            tk.functional.rotary(**rotation())


@on("launcher")
@pytest.mark.usefixtures("_either_card")
def test_a_kernel_that_does_not_launch():
    error = RuntimeError("Triton Error [CUDA]: too many resources requested for launch")
    failing = mock.patch.object(driver.active.launcher_cls, "__call__", side_effect=error)
    with failing, only_tritons_rotary():
        assert_llama_is_right_without_its_rotary("too many resources")


@on("interpreter")
def test_a_capture_holds_no_trial_and_no_untried_kernel(monkeypatch):
    monkeypatch.setattr(rotary, "_turned", unturned)
    tensors, graph = rotation(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = tk.functional.rotary(**tensors)
    assert not self_check._verdicts
    tensors["query"].normal_()
    graph.replay()
    assert_same(found, tk.reference.rotary(**tensors))


@on("interpreter")
def test_each_card_has_its_own_trial():
    for device in ("cuda:0", "cuda:1"):
        tk.functional.rotary(**{name: x.to(device) for name, x in rotation().items()})
    assert [device.index for device, _ in self_check._verdicts] == [0, 1]


@on("interpreter")
def test_compiled_code_meets_the_trial_and_the_fallback(monkeypatch):
    monkeypatch.setattr(rotary, "_turned", unturned)
    tensors = rotation()
    compiled = torch.compile(tk.functional.rotary, backend="aot_eager", fullgraph=True)
    with one_warning_each(["rotary_forward"], "relative error"):
        assert_same(compiled(**tensors), tk.reference.rotary(**tensors))


@pytest.mark.parametrize("op", OPS)
def test_a_fallback_can_be_captured(op):
    given = {k: x.cuda() if torch.is_tensor(x) else x for k, x in arguments(op).items()}
    call, graph = ARGUMENTS[op](**given), torch.cuda.CUDAGraph()
    expected = fallbacks.run(op, copy.deepcopy(call))
    with torch.cuda.graph(graph):
        found = fallbacks.run(op, call)
    graph.replay()
    assert_same(found, expected)


def add_norm(width, function=tk.functional.add_norm):
    x = torch.randn(3, width, device="cuda", requires_grad=True)
    outs = [norm(x, x.square(), None) for norm in (function, tk.reference.add_norm)]
    assert_same(*([out, *torch.autograd.grad(out.exp().sum(), x)] for out in outs))


@pytest.mark.skipif(not cuda.NVCC_OPS, reason="the build had no nvcc")
@pytest.mark.parametrize("op", ["add_norm_forward", "add_norm_backward"])
@pytest.mark.parametrize("fails", [lambda width: width == 320, lambda width: width % 8])
def test_a_cuda_norm_is_tried_at_its_own_width_and_on_unaligned_rows(op, fails):
    def kernel(op, *call):
        results = fallbacks.run(op, ARGUMENTS[op](*call))
        return tuple(x * 1.1 for x in results) if fails(call[0].shape[-1]) else results

    with redirected([op], kernel, "CUDA"), one_warning_each(["norm"], "relative error"):
        add_norm(320), add_norm(320)


@pytest.mark.slow
@pytest.mark.skipif(not cuda.NVCC_OPS, reason="the build had no nvcc")
def test_a_cuda_norm_is_tried_while_compiling():
    add_norm(32, torch.compile(tk.functional.add_norm, backend="eager", fullgraph=True))
    assert list(self_check._verdicts.values()) == [True]


def test_a_users_pass_turns_on_dependent_launch_and_keeps_the_self_check():
    x = torch.ones(1, device="cuda")
    assert not decode.may_start_early(x)
    with checked.assuming_checked(0):
        assert decode.may_start_early(x) and self_check.is_needed(x)
