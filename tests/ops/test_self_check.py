"""The trial that "auto" gives each GPU binary. tests/card/test_self_check.py has whole models."""

import functools
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import triton

import transformer_kernels as tk
from transformer_kernels.backends import checked, cuda, ops
from transformer_kernels.backends.arguments import ARGUMENTS
from transformer_kernels.backends.triton import replay, rotary
from transformer_kernels.functional import fallbacks, routing, self_check, trial_calls

from ..gpu_proofs import calls
from ..support import direct_calls, interpreter, layouts
from ..support.backends import BACKENDS, redirected
from ..support.servers import ROOT
from .test_fallbacks import OPS
from .test_feed_forward import block
from .test_rotary import embedding
from .test_threads import at_once

pytestmark = pytest.mark.filterwarnings("error:transformer_kernels")
BF16 = torch.bfloat16


def test_only_cards_with_a_passing_report_skip_the_self_check():
    reports = {path.stem: path for path in ROOT.glob("benchmarks/results/gpu-check/sm_*[0-9].json")}
    passing = {
        int(name[3:]) for name, path in reports.items() if json.loads(path.read_text())["correct"]
    }
    assert passing >= checked.CHECKED_ARCHITECTURES


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(cuda, "architecture", lambda index: 90)
    monkeypatch.setattr(cuda, "multiprocessors", lambda index: 132)


def binaries_of(op, call):
    def look():
        with replay.listening():
            return self_check._binaries_of(op, call)

    return self_check._as_trial(look)


def trial_of(op, call):
    wanted = binaries_of(op, call)
    assert wanted
    return next(x for x in trial_calls.candidates(op, call) if binaries_of(op, x) == wanted)


def laid_out(op, layout, **sizes):
    """What an op writes to must keep its dense rows, and so must a quantised weight."""
    given, written = direct_calls.arguments(op, **sizes), direct_calls.WRITTEN.get(op, ())
    if layout is not layouts.from_element_one:
        written = (*written, *direct_calls.CONTIGUOUS.get(op, ()))
    moved = {k: layout(x) for k, x in given.items() if torch.is_tensor(x) and x.dim()}
    return ARGUMENTS[op](**given | {k: x for k, x in moved.items() if k not in written})


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "layout",
    [
        layouts.third_of_a_buffer,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (torch.clone, layouts.every_other, layouts.from_element_one)
        ),
    ],
    ids=lambda layout: layout.__name__,
)
def test_a_trial_has_the_calls_binaries_and_a_sound_kernel_passes_it(hopper, op, layout):
    """The CPU's kernel gives the values."""
    call = laid_out(op, layout)
    binaries = binaries_of(op, call)
    assert self_check._as_trial(lambda: self_check._try_binaries(op, call, binaries)) is None


@pytest.mark.parametrize(("batch", "length"), [(1, 20), (64, 1 << 14)])
def test_a_trial_is_neither_as_small_nor_as_large_as_its_call(hopper, batch, length):
    heads = torch.empty(batch, length, 8, 64, dtype=BF16, device="meta").transpose(1, 2)
    call = ARGUMENTS["attention_forward"](
        heads, heads, heads, *[None] * 7, 0.125, -1, 0, False, 0.0, 0.0
    )
    with mock.patch.object(trial_calls, "Operands", lambda _, new=trial_calls.Operands: new("cpu")):
        trial = trial_of("attention_forward", call)
    assert trial.query.shape[:2] == (2, 2) and 300 < trial.query.shape[2] < 400


@pytest.mark.parametrize("op", ["feed_forward_forward", "feed_forward_backward"])
@pytest.mark.parametrize("gated", [False, True])
def test_a_persistent_kernels_trial_has_more_tiles_than_programs(hopper, monkeypatch, op, gated):
    x, w = torch.empty(2, 512, 512, dtype=BF16)
    if op == "feed_forward_forward":
        call = (x, w, None, w if gated else None, None, w, None, None, None, "silu", 0.0, True)
    else:
        call = (x, w, x.repeat(1 + gated, 1, 1), None, "silu", 0.0, 7)
    trial = trial_of(op, ARGUMENTS[op](*call))
    monkeypatch.setattr(replay, "_start", start := mock.Mock(return_value=[(None, 0, ())]))
    cuda.launch_triton(op, *trial)
    ((launch,),) = start.call_args.args
    sizes = launch.keywords
    tiles = -(-sizes["tokens"] // sizes["ROWS"]) * -(-sizes["units"] // sizes["COLS"])
    assert launch.kernel.__name__.startswith("tma") and tiles > launch.programs >= 132
    assert sizes["tokens"] % sizes["ROWS"] and sizes["units"] % sizes["COLS"]


@pytest.fixture
def trials(monkeypatch):
    """CPU tensors take the GPU's way, to the interpreter. Yields the ops that have had a trial."""
    tried, try_binaries = [], self_check._try_binaries

    def note(op, *others):
        tried.append(op)
        return try_binaries(op, *others)

    monkeypatch.setattr(self_check, "_try_binaries", note)
    monkeypatch.setattr(self_check, "_may_fall_back", lambda _: routing.current_mode() == "auto")
    monkeypatch.setattr(self_check, "is_needed", lambda _: True)
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_warned", set())
    with BACKENDS["triton_interpreter"].switch():
        yield tried


@triton.jit
def unturned(x, cos, sin, batch, token, HALF, INTERLEAVED, BACK):
    return x


def turn(**options):
    tensors = embedding(torch.float32, **options)
    torch.testing.assert_close(tk.functional.rotary(**tensors), tk.reference.rotary(**tensors))


def test_a_binary_has_one_trial_which_leaves_torchs_generator_alone(trials):
    tensors, state = embedding(torch.float32), torch.get_rng_state()
    with torch.inference_mode():
        tk.functional.rotary(**tensors)
    assert torch.equal(torch.get_rng_state(), state)
    turn(length=7)
    assert trials == ["rotary_forward"]
    turn(dim=32)
    assert trials == ["rotary_forward"] * 2


def test_a_wrong_kernel_gives_right_results_and_one_warning(trials, monkeypatch):
    monkeypatch.setattr(rotary, "_turned", unturned)
    with pytest.warns(RuntimeWarning, match="rotary_forward kernel failed.*error") as caught:
        turn(), turn(), turn(dim=32)
    assert len(caught) == 1 and len(trials) == 2
    with tk.backend("native"), pytest.raises(AssertionError, match="not close"):
        turn()


def test_a_listener_hears_no_trial_and_hears_of_a_fallback(trials, monkeypatch):
    with replay.listening() as launches:
        turn()
    assert trials and [programs for _, programs, _ in launches] == [2 * 5 * 2]
    monkeypatch.setattr(rotary, "_turned", unturned)
    with replay.listening() as launches, pytest.warns(RuntimeWarning):
        turn(dim=32)
    assert launches == [(None, 0, ())]


def test_threads_share_one_trial_and_one_warning(trials, monkeypatch):
    monkeypatch.setattr(rotary, "_turned", unturned)
    with pytest.warns(RuntimeWarning) as caught:
        at_once(lambda _: turn())
    assert len(caught) == len(trials) == 1


@pytest.mark.parametrize("where", [(replay, "_start"), (fallbacks, "run")], ids=["ours", "torch's"])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_trial_that_runs_out_of_memory_raises_and_is_tried_again(trials, where, error):
    with mock.patch.object(*where, side_effect=error), pytest.raises(RuntimeError):
        turn()
    turn()
    assert len(trials) == 2 and list(self_check._verdicts.values()) == [True]


def test_a_fault_in_the_call_is_not_blamed_on_the_kernel(trials):
    given = direct_calls.arguments("rotary_forward")
    with pytest.raises(ValueError, match="sin"):
        ops.rotary_forward(**given | {"sin": given["sin"][..., :2]})
    assert not trials


SOUND = {
    "attention": lambda: calls.attention(BF16, 64, ("padding", "dropout")),
    "attention backward": lambda: calls.attention(BF16, 64, ("bias", "mask", "softcap"), needs=15),
    "packed attention": lambda: calls.packed_attention(BF16, 64, ("checked",)),
    "packed backward": lambda: calls.packed_attention(BF16, 64, ("joined",), needs=7),
    "split keys": lambda: calls.decode(BF16, 64, ("padding", "alibi"), keys=3000),
    "a mask's summary": calls.summarise_mask,
    "projections": lambda: calls.projections(BF16, 100),
    "feed-forward": lambda: calls.feed_forward(BF16, True, "relu_squared"),
    "feed-forward backward": lambda: calls.feed_forward(BF16, True, "silu", needs=7),
    "sinks": lambda: calls.attention(BF16, 64, ("sinks",)),
    "sinks backward": lambda: calls.attention(BF16, 64, ("sinks",), needs=7),
    "experts": lambda: calls.moe(BF16, "gpt-oss", training=True),
    "experts backward": lambda: calls.moe(BF16, "gpt-oss", needs=63),
    "a few tokens' experts": lambda: calls.moe(BF16, "llama4", tokens=1),
    "latent attention": lambda: calls.cache_attention(
        BF16, 576, ("latent", "rotary", "interleaved", "sinks"), 4096, (16, 1), value_dim=512
    ),
    "norm": lambda: calls.add_norm(BF16, 768, training=True),
    "norm backward": lambda: calls.add_norm(BF16, 768, training=True, needs=15),
    "rotary": lambda: calls.rotary(BF16, heads=(4, 2), normed=True),
    "rotary backward": lambda: calls.rotary(BF16, heads=(4, 2), needs=1),
    "loss": lambda: calls.cross_entropy(BF16, needs=1, softcap=30.0),
    "entropy": lambda: calls.cross_entropy(BF16, needs=1, entropy=True),
    "a step's products": lambda: calls.matvec(BF16),
    "products of int8": lambda: calls.matvec(BF16, 8, format="int8"),
    "products of 4 bits": lambda: calls.matvec(BF16, format="4 bits nested"),
    "widening": lambda: [calls.widen(BF16, x) for x in ("int8 per tensor", "4 bits")],
    "a step's attention": lambda: calls.cache_attention(BF16, 64, ("rotary", "padding"), 4096),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_tritons_kernels_pass_with_half_the_tolerance_to_spare(monkeypatch, name):
    def only_try(op, *arguments):
        call = ARGUMENTS[op](*arguments)
        binaries = binaries_of(op, call)
        assert self_check._as_trial(lambda: self_check._try_binaries(op, call, binaries)) is None

    monkeypatch.setattr(calls, "launch_triton", only_try)
    monkeypatch.setattr(self_check, "_TOLERANCE", self_check._TOLERANCE / 2)
    with BACKENDS["triton_interpreter"].switch():
        SOUND[name]()


@pytest.mark.slow
def test_relu_passes_though_tf32_rounds_otherwise_in_torch(trials, request):
    """Triton cuts off the low bits. A product near 0 may change sign, and with it ReLU's slope."""
    dot = interpreter._dot

    def in_tf32(builder, *operands):
        assert operands[3].name == "TF32"
        cut = [(np.ascontiguousarray(x.data).view(np.int32) & ~0x1FFF) for x in operands[:2]]
        cut = [interpreter.Handle(x.view(np.float32), operands[0].dtype) for x in cut]
        return dot(builder, *cut, *operands[2:])

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    tensors = {k: x.requires_grad_() for k, x in block(torch.float32, (150,), 80, 144).items()}
    with mock.patch.object(interpreter.Builder, "create_dot", in_tf32):
        tk.functional.feed_forward(**tensors, activation="relu", dropout_p=0.1).sum().backward()
    assert trials == ["feed_forward_forward", "feed_forward_backward"]
    assert list(self_check._verdicts.values()) == [True, True]


def test_the_norms_trial_keeps_off_autograds_threads(monkeypatch):
    """One of them may be waiting for it, as under reentrant checkpointing."""
    seen = []

    def backward(op, *call):
        seen.append(torch.autograd.is_multithreading_enabled())
        return fallbacks.run(op, ARGUMENTS[op](*call))

    options = (torch.float32, *[None] * 4, False, False, False, True)
    with redirected(["add_norm_backward"], backward):
        assert self_check._try_norms(torch.device("cpu"), 16, options) is None
    assert seen == [False, False]


def test_self_check_runs_after_the_main_thread_has_returned():
    code = """
import threading, torch
from transformer_kernels.functional import self_check

def serve():
    threading.main_thread().join()
    print(self_check._norms_pass(torch.device("cpu"), 16, torch.float32, *[None] * 4))

threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
