"""Builds, tests and benchmarks on a real GPU, with the installed packages and no network.

A stage that fails or runs out of time does not stop the next, and the report is saved after each.
With --rehearse the same commands run on the CPU, on less work.
"""

import hashlib
import json
import sys

import torch

from . import stages
from .stages import COMMAND, CORES, PASSED, PYTEST, ROOT, Run, Stage


def stages_of(run: Run) -> dict[str, Stage]:
    """Correctness first. Each limit is under 8 minutes, and all add up to under 30."""
    rehearse, workers = run.rehearse, [*stages.in_workers(CORES), "--dist", "worksteal"]
    # With more time than its stage has, it passes only if it reaches every case.
    check = [*COMMAND, "check", "--seconds", "inf", "--json", str(run.file("check.json"))]
    # A few tests that between them launch every kernel.
    names = ["every_option_at_once", "bad_offsets", "test_add_norm", "unused_slots and nan"]
    names += [
        "test_dropout_uses_the_reference_mask and gated",
        "test_reductions and mean",
        "many_dense_rows and none",
    ]
    few = ["-k", f"({' or '.join(f'({name})' for name in names)}) and not fp32 and not fp16"]
    ops = [*PYTEST, "tests/ops", *stages.backends(rehearse)]
    models = [*PYTEST, "tests/swap", "tests/nn", "-m", "not slow", *workers]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
    sanitizer += ["--kernel-name", "kns=ward_kernel", "--kernel-name", "kns=2tk4cuda"]
    tools = [[]] if rehearse else [sanitizer, [*sanitizer, "--tool=racecheck"]]
    suite = [sys.executable, "-m", "benchmarks.suite", "--results", str(run.results.parent)]
    return {
        "build": stages.build(150),
        "check": Stage(300, [[*check, *(["--only", "bf16$"] if rehearse else [])]]),
        "ops": Stage(
            450,
            [[*ops, "tests/gpu_proofs/test_other_forms.py", *workers, *(few if rehearse else [])]],
        ),
        "models": Stage(
            200, [[*models, *(["-k", "default_route or base_sizes"] if rehearse else [])]]
        ),
        "sanitizer": Stage(
            200,
            [[*tool, *ops, *few] for tool in tools],
            # One allocation for each tensor, or an overrun would land in torch's own pool.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        ),
        "benchmarks": Stage(450, [[*suite, *(["-k", "decode"] if rehearse else [])]]),
    }


def source_digest() -> str:
    """A pass holds for the code that it was run on."""
    digest = hashlib.sha256()
    for path in sorted(
        [*ROOT.glob("csrc/**/*.*"), *ROOT.glob("transformer_kernels/backends/**/*.*")]
    ):
        if "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def main() -> int:
    run = Run.from_arguments(__doc__)
    every = stages_of(run)
    chosen, path = run.chosen(every), run.file("json")
    report: dict = {"gpu": run.card, "torch": torch.__version__, "sources": source_digest()}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    report["stages"] = earlier["stages"] if report.items() <= earlier.items() else {}
    if not report["stages"]:
        run.forget_earlier_runs()
    for name, stage in chosen.items():
        report["stages"][name] = run.stage(name, stage)
        passed = {key for key, x in report["stages"].items() if x["outcome"] == PASSED}
        report["correct"] = passed >= set(every) - {"benchmarks"}
        run.save(report)
    return stages.summarise({name: report["stages"][name] for name in chosen})


if __name__ == "__main__":
    sys.exit(main())
