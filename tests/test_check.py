"""`transformer-kernels check` passes sound kernels, reaches them all, and fails on any fault."""

import contextlib
import importlib
import json
import os
import shlex
import sys
import warnings
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

from transformer_kernels.backends import checked, cuda, extension, hardware, ops, tuning
from transformer_kernels.backends.arguments import ARGUMENTS
from transformer_kernels.backends.triton import tile_choice, tiles
from transformer_kernels.check import accuracy, cases, command, judge, scenarios, workers
from transformer_kernels.check.accuracy import Grade
from transformer_kernels.cli import main
from transformer_kernels.functional import linear_gradients
from transformer_kernels.functional.problems import Samples

from .support.backends import BACKENDS, redirected, widening_products
from .support.offline import compiling_for

CPU = torch.device("cpu")
ON_CPU, ON_GPU = cases.for_device("cpu"), cases.for_device("cuda")
SLOW = pytest.mark.slow


def case_named(name):
    return next(case for case in ON_CPU if case.name == name)


def test_each_op_that_computes_has_a_case_in_each_dtype():
    registered = torch._C._dispatch_get_all_op_names()
    prefix = f"{extension.NAMESPACE}::"
    computing = {x.removeprefix(prefix) for x in registered if x.startswith(prefix)}
    computing -= {"select_cpu_isa", "burn_cpu"}
    for dtype in cases.DTYPES:
        on_cpu, on_gpu = (
            {op for case in listed if case.dtype == dtype for op in case.ops}
            for listed in (ON_CPU, ON_GPU)
        )
        assert on_cpu == computing
        assert on_gpu == computing - {"dropout_forward", "quantised_linear_backward"}
    assert len({case.name for case in ON_CPU}) == len(ON_CPU)


def test_the_first_cases_reach_every_kernel():
    first = ON_CPU[: len(cases.KERNELS)]
    assert [(x.kernel, x.dtype) for x in first] == [(kernel, "bf16") for kernel in cases.KERNELS]


@contextlib.contextmanager
def launching_nothing(architecture):
    """The Triton launchers run on CPU tensors. Yields the names of their kernels."""
    names = []
    with (
        compiling_for(architecture),
        mock.patch.object(JITFunction, "run", lambda x, *_, **__: names.append(x.__name__)),
        widening_products(),
        redirected(cuda.TRITON_OPS, cuda.launch_triton),
    ):
        yield names


def solve(case):
    for problem in case.trial(Samples(CPU)):
        problem.solve(problem.call)


def triton_kernels():
    package = f"{cuda.__package__}.triton"
    modules = {*cuda.TRITON_OPS.values(), "decode", "feed_forward_tma", "moe_groups"}
    return {
        name
        for module in modules
        for name, x in vars(importlib.import_module(f"{package}.{module}")).items()
        if isinstance(x, JITFunction) and name.endswith("_kernel")
    }


@SLOW
def test_the_gpus_cases_take_every_tile_and_launch_every_kernel():
    with (
        launching_nothing(90) as launched,
        mock.patch.object(tile_choice, "look_up", wraps=tile_choice.look_up) as look_up,
    ):
        for case in ON_GPU:
            if case.dtype != "fp16":  # it shares its tiles with bf16
                solve(case)
    taken = {
        (kernel, f"{'fp32' if input.dtype == torch.float32 else '16bit'} {case}")
        for (kernel, input, case), _ in look_up.call_args_list
    }
    assert taken == {(kernel, x) for kernel in tiles.TABLES for x in tiles.table_for(kernel, 90)}
    # The trials vouch for their offsets, since a failed assertion would end the CUDA context.
    assert set(launched) == triton_kernels() - {"check_offsets_kernel"}


@contextlib.contextmanager
def spoiled(op, spoil):
    """`spoil(arguments, results)` runs after the real kernel."""
    kernel = torch.library.get_kernel(getattr(ops, op).default, "CPU")

    def run(keys, *arguments):
        results = kernel.call_boxed(keys, *arguments)
        spoil(arguments, results if isinstance(results, tuple) else (results,))
        return results

    # A replay starts the real kernel itself, and so would go past this fault.
    with (
        torch.library._scoped_library(extension.NAMESPACE, "IMPL") as library,
        mock.patch.object(extension.direct, "layout_of", lambda *_: None),
    ):
        library.impl(op, run, "CPU", with_keyset=True, allow_override=True)
        yield


def one_element_off(arguments, results):
    """By a thousandth of the largest, in the first result or in the operand that stands for it."""
    x = arguments[0] if results[0] is None else next(x for x in results if x.numel())
    if x.is_floating_point():
        x[(-1,) * x.dim()] += x.abs().max() / 1000
    else:
        x.zero_()


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(accuracy, "DRAWS", 2)


QUICK_OPS = ("packed_attention_backward", "add_norm_backward", "product_into", "decode_attention")


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[] if op in QUICK_OPS else [SLOW]) for op in ARGUMENTS]
)
def test_a_small_fault_in_any_op_fails_its_first_case(few_draws, op):
    case = next(x for x in ON_CPU if op in x.ops and x.dtype == "fp32")
    assert judge.grade_of(case, CPU).fault is None
    with spoiled(op, one_element_off):
        assert " is above " in judge.grade_of(case, CPU).fault


@SLOW
@pytest.mark.parametrize("kernel", sorted(triton_kernels() - {"check_offsets_kernel"}))
def test_a_triton_kernel_that_writes_nothing_fails_its_first_case(few_draws, kernel):
    with launching_nothing(90) as launched:
        case = next(x for x in ON_GPU if solve(x) or kernel in launched)
    with BACKENDS["triton_interpreter"].active():
        assert judge.grade_of(case, CPU).fault is None
        run = JITFunction.run

        def skipping(function, *args, **kwargs):
            return None if function.__name__ == kernel else run(function, *args, **kwargs)

        with mock.patch.object(JITFunction, "run", skipping), garbage_in_new_tensors():
            assert judge.grade_of(case, CPU).fault


@contextlib.contextmanager
def garbage_in_new_tensors():
    """Or a kernel's output might land on the right answer that an earlier call freed."""
    torch.use_deterministic_algorithms(True)  # which fills them with NaN
    try:
        # It fills a mask's summary with ones, which only say that nothing can be skipped.
        with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


RESIDUAL = "projection, residual odd sizes, fp32"


def test_a_right_answer_from_a_fallback_fails(monkeypatch):
    def on_torch(input, weight, bias, residual):
        return torch.nn.functional.linear(input, weight, bias) + residual

    monkeypatch.setattr(linear_gradients, "linear_forward", on_torch)
    assert judge.grade_of(case_named(RESIDUAL), CPU).fault == "linear_forward did not run"


def warn(arguments, results):
    warnings.warn("transformer_kernels goes back to its own tiles", RuntimeWarning, stacklevel=1)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda arguments, _: arguments[0].detach().mul_(1.5), "input was written to"),
        (lambda _, results: results[0].add_(torch.rand(()) / 1e4), "differs from one call"),
        (lambda _, results: results[0][0].fill_(torch.nan), "worst error nan"),
        (lambda _, results: results[9], "it raised IndexError"),
        (warn, "goes back to its own tiles"),
    ],
    ids=["a write to an input", "a race", "NaN", "an exception", "a warning of a fallback"],
)
def test_each_kind_of_fault_is_named(few_draws, spoil, fault):
    with spoiled("linear_forward", spoil):
        assert fault in judge.grade_of(case_named(RESIDUAL), CPU).fault


def test_a_machine_that_cannot_run_the_kernels_fails_and_says_why(monkeypatch):
    monkeypatch.setattr(extension, "CPU_ISA", None)
    assert "neither AVX2 nor NEON" in judge.grade_of(case_named(RESIDUAL), CPU).fault


def test_one_unlucky_draw_is_outvoted_and_a_steady_error_is_not():
    def draw(ours, torchs):
        return [{"x": torch.tensor([1.0 + error])} for error in (ours, torchs, 0)]

    assert not accuracy.grade_draws(draw(1e-3, 1e-4), lambda _: draw(1e-3, 1e-3)).fault
    assert accuracy.grade_draws(draw(1e-3, 1e-4), lambda _: draw(1e-3, 1e-4)).fault


def test_the_command_passes_and_writes_its_report(capsys, tmp_path):
    path = tmp_path / "new/check.json"
    assert main(["check", "--device", "cpu", "--only", "^rotary.*64", "--json", str(path)]) == 0
    text, saved = capsys.readouterr().out, json.loads(path.read_text())
    assert torch.__version__ in text and "6 of 6 cases passed on cpu" in text
    assert saved["ok"] and saved["complete"] and saved["facts"]["torch"] == torch.__version__
    assert all(0 < case["share_of_limit"] <= 1 for case in saved["cases"])


@SLOW
def test_every_case_passes_on_this_machine(capsys):
    assert main(["check", "--seconds", "3000"]) == 0
    assert "were not reached" not in capsys.readouterr().out


def answering(monkeypatch, *results):
    monkeypatch.setattr(
        workers, "run", lambda _, jobs, **__: (x for x in zip(jobs, results, strict=False))
    )


def test_a_failure_gives_status_1_and_a_command_that_repeats_it(monkeypatch, capsys, tmp_path):
    answering(monkeypatch, Grade(0.5), Grade(3, "result 0: far off"), workers.Failed("it died"))
    path = tmp_path / "check.json"
    assert main(["check", "--device", "cpu", "--json", str(path)]) == 1
    text, saved = capsys.readouterr().out, json.loads(path.read_text())
    assert f"FAILED {ON_CPU[1].name}\n    result 0: far off" in text and "it died" in text
    assert f"{len(ON_CPU) + len(scenarios.for_device('cpu')) - 3} were not reached" in text
    outcomes = [case["outcome"] for case in saved["cases"][:4]]
    assert outcomes == ["passed", "failed", "failed", "not reached"] and not saved["ok"]
    assert saved["cases"][1]["command"] in text
    assert main([*shlex.split(saved["cases"][1]["command"])[1:], "--list"]) == 0
    assert capsys.readouterr().out == f"{ON_CPU[1].name}\n"


def test_a_run_that_reached_no_case_does_not_pass(monkeypatch):
    answering(monkeypatch)
    assert main(["check", "--device", "cpu"]) == 1


@SLOW
def test_a_whole_model_whose_kernel_is_wrong_fails():
    scenario = scenarios.for_device("cpu")[0]
    assert judge.grade_of(scenario, CPU).fault is None
    with spoiled("add_norm_forward", lambda _, results: results[0].mul_(1.2)):
        assert "differ from the stock model's" in judge.grade_of(scenario, CPU).fault


def test_without_transformers_a_gpu_still_has_each_kind_of_scenario(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    found = scenarios.for_device("cuda")
    assert {x.kernel for x in found} == {"whole models", "graphs", "dependent launch"}
    assert not any(family in x.name for x in found for family in ("BERT", "GPT", "Llama", "T5"))


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command on a card of which only the names exist, with the grades that are given."""
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "architecture", lambda index: 89)
    monkeypatch.setattr(hardware, "gpu_name", lambda index: "a card")
    monkeypatch.setattr(tuning, "for_gpu", lambda index: tuning.Stored(tuning.Tuning("")))
    monkeypatch.setattr(command.machine, "facts", dict)
    monkeypatch.setattr(checked, "_verdicts", {})

    def run(*options, first=None, count=10_000):
        answering(monkeypatch, first or Grade(0.5), *[Grade(0.5)] * count)
        return main(["check", "--workers", "1", *options])

    return run


def is_checked_in_a_new_process():
    checked._verdicts.clear()
    return checked.is_checked(0)


def test_only_a_complete_run_stores_a_pass_or_withdraws_it(check, capsys):
    wrong = Grade(3, "far off")
    assert check(count=5) == check("--only", ".") == check("--device", "cpu") == 0
    assert not is_checked_in_a_new_process() and "Only a complete run" in capsys.readouterr().out
    assert check() == 0 and is_checked_in_a_new_process()
    assert "now on by default" in capsys.readouterr().out
    assert check("--only", "norm", first=wrong) == 1 and is_checked_in_a_new_process()
    assert check(first=wrong) == 1 and not is_checked_in_a_new_process()


TUNED = tuning.Stored(tuning.Tuning("a card", routes={"linear": {"16bit": {0: "ours"}}}))


@pytest.mark.parametrize(
    "change",
    [
        (hardware, "gpu_name", lambda index: "another card"),
        (hardware, "gpu_driver", lambda: "/usr/lib/libcuda.so.999.1"),
        (hardware, "package_version", lambda name: "999"),
        (torch, "__version__", "9.9"),
        (tuning, "for_gpu", lambda index: TUNED),
    ],
    ids=lambda change: change[1],
)
def test_a_pass_holds_only_for_its_own_setup(check, change):
    checked.store_pass(checked.setup_of(0))
    with mock.patch.object(*change):
        assert not is_checked_in_a_new_process()
    assert is_checked_in_a_new_process()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:-9],
        lambda text: b"\xff" + text,
        lambda text: b"[" * 100_000,
        lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'),
        lambda text: text.replace(b"a card", b"another card"),
    ],
    ids=["cut short", "not text", "too deep", "a later format", "another card's"],
)
def test_a_damaged_or_foreign_file_is_no_pass(check, spoil):
    checked.store_pass(setup := checked.setup_of(0))
    path = checked.path_for(setup)
    path.write_bytes(spoil(path.read_bytes()))
    assert not is_checked_in_a_new_process()


def test_a_pass_of_format_version_1_still_counts(check, monkeypatch, tmp_path):
    setup = {"card": "a card", "driver": "a driver"}
    monkeypatch.setattr(checked, "setup_of", lambda index: setup)
    (tmp_path / "checks").mkdir()
    text = json.dumps({"format_version": 1, "passed_on": setup})
    (tmp_path / "checks/88ba2ce835c5ef56.json").write_text(text)
    assert is_checked_in_a_new_process()


def test_a_cache_that_cannot_be_written_to_is_named(check, monkeypatch, capsys):
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, os.devnull)
    assert check() == 0 and not is_checked_in_a_new_process()
    assert "No pass could be stored in /dev/null" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [["--only", "("], ["--only", "absent"], ["--seconds", "0"], ["--workers", "0"]]
)
def test_a_bad_option_is_named_in_one_line(capsys, options):
    assert main(["check", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert options[0] in line
