"""Builds, tests and benchmarks on a real GPU, with the installed packages and no network.

A stage that fails or runs out of time does not stop the next, and the report is saved after each.
With --first, the stages are those that tell the most about a new card in nine minutes.
With --rehearse the same commands run on the CPU, on less work.
"""

import hashlib
import json
import sys
import time

import torch

from . import stages
from .stages import COMMAND, CORES, GRACE, PASSED, PYTEST, ROOT, SECONDS, Run, Stage

# Less than nine minutes by the time that Python may take to import torch from a cold disk.
FIRST_SECONDS = 510
SUITE = [sys.executable, "-m", "benchmarks.suite"]


def _check(run: Run, *options: str) -> list[str]:
    return [*COMMAND, "check", "--json", str(run.file("check.json")), *options]


def stages_of(run: Run) -> dict[str, Stage]:
    """Correctness first. Each limit is under 8 minutes, and all add up to under 30."""
    rehearse, workers = run.rehearse, [*stages.in_workers(CORES), "--dist", "worksteal"]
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
    suite = [*SUITE, "--results", str(run.results.parent)]
    return {
        "build": stages.build(150),
        "check": Stage(300, [_check(run, *(["--only", "bf16$"] if rehearse else []))]),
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


def common_tiles(architecture: str) -> str:
    """A pattern for the 16-bit tiles of BERT, GPT-2 and the smaller Llamas."""
    feed_forward = "tma" if architecture == "sm_90" else "hidden"
    return (
        r"^(attention_forward|query_backward|key_backward) 16bit d64 (plain|dropout)$"
        rf"|^{feed_forward}_(forward|backward) 16bit (plain|gated)$"
        r"|^matvec 16bit one (linear|conv1d)$"
    )


def first_stages_of(run: Run) -> dict[str, Stage]:
    """But for the build's, a stage's seconds are only its share of the time that is left."""
    rehearse, third = run.rehearse, max(CORES // 3, 1)
    # xdist then hands out the tests one by one, and so keeps the sample's order.
    sample = [*PYTEST, "--sample", *stages.in_workers(third), "--dist=load", "--maxschedchunk=1"]
    tune = [*COMMAND, "tune", "--seconds", SECONDS, "--output", str(run.file("tuning.json"))]
    # A CPU has routes to tune, and no tiles.
    tune += ["--verbose", "--only", "route linear fp32" if rehearse else common_tiles(run.name)]
    tests = [
        _check(run, "--seconds", SECONDS, "--workers", str(max(CORES - 2 * third, 1))),
        [*sample, "tests/ops", *stages.backends(rehearse)],
        [*sample, "tests/swap", "tests/nn", "-m", "not slow"],
    ]
    return {
        "build": stages.build(400 if rehearse else 180),  # a rehearsal may have few cores
        "tests": Stage(165, tests, {"OMP_NUM_THREADS": "1"}, side_by_side=True, is_sample=True),
        "models": Stage(185, [[*SUITE, "--results", str(run.results), "--first", SECONDS]]),
        "tiles": Stage(100, [tune]),
    }


def share_of(stage: Stage, later: list[Stage], seconds_left: float) -> float:
    """What a stage leaves unused goes to the later ones, and each may need its grace."""
    shares = stage.seconds + sum(x.seconds for x in later)
    return (seconds_left - GRACE * (1 + len(later))) * stage.seconds / shares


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
    deadline = time.monotonic() + FIRST_SECONDS
    run = Run.from_arguments(__doc__)
    every = first_stages_of(run) if run.first else stages_of(run)
    chosen, path = run.chosen(every), run.file("json")
    report: dict = {"gpu": run.card, "torch": torch.__version__, "sources": source_digest()}
    report["first"] = run.first
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # A first look adds to an earlier one only if it was asked for some of the stages.
    goes_on = report.items() <= earlier.items() and (run.wanted or not run.first)
    report["stages"] = earlier["stages"] if goes_on else {}
    if not report["stages"]:
        run.forget_earlier_runs()
    for index, (name, stage) in enumerate(chosen.items()):
        if run.first and name != "build":  # without which nothing runs, so it takes what it needs
            later, left = [*chosen.values()][index + 1 :], deadline - time.monotonic()
            stage = stage._replace(seconds=share_of(stage, later, left))
        report["stages"][name] = run.stage(name, stage)
        passed = {key for key, x in report["stages"].items() if x["outcome"] == PASSED}
        report["correct"] = not run.first and passed >= set(every) - {"benchmarks"}
        run.save(report)
    return stages.summarise({name: report["stages"][name] for name in chosen})


if __name__ == "__main__":
    sys.exit(main())
