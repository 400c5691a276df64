"""Builds, tests and benchmarks on a real GPU, with the installed packages and no network.

A stage that fails or runs out of time does not stop the next, and the report is saved after each.
With --rehearse the same commands run on the CPU, on less work.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


class Stage(NamedTuple):
    seconds: int
    commands: list[list[str]]
    environment: dict[str, str] = {}  # noqa: RUF012


def stages(results: Path, rehearse: bool) -> dict[str, Stage]:
    """Correctness first. Each limit is under 8 minutes, and all add up to under 25."""
    workers = ["-n", str(min(len(os.sched_getaffinity(0)), 16)), "--dist", "worksteal"]
    backends = "triton_interpreter,cuda_fibers" if rehearse else "gpu,gpu_triton_norm"
    # A few tests that between them launch every kernel.
    names = ["every_option_at_once", "bad_offsets", "test_add_norm", "unused_slots and nan"]
    names += [
        "test_dropout_uses_the_reference_mask and gated",
        "test_reductions and mean",
        "many_dense_rows and none",
    ]
    few = ["-k", f"({' or '.join(f'({name})' for name in names)}) and not fp32 and not fp16"]
    ops = [*PYTEST, "tests/ops", "--backends", backends]
    models = [*PYTEST, "tests/swap", "tests/nn", "-m", "not slow", *workers]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
    sanitizer += ["--kernel-name", "kns=ward_kernel", "--kernel-name", "kns=2tk4cuda"]
    tools = [[]] if rehearse else [sanitizer, [*sanitizer, "--tool=racecheck"]]
    suite = [sys.executable, "-m", "benchmarks.suite", "--results", str(results.parent)]
    with_nvcc = (
        "from transformer_kernels.backends import cuda; assert cuda.NVCC_OPS, 'no nvcc found'"
    )
    return {
        "build": Stage(
            150,
            [
                [sys.executable, "setup.py", "-q", "build_ext", "--inplace"],
                [sys.executable, "-c", with_nvcc],
            ],
        ),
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


def run(command: list[str], environment: dict[str, str], seconds: float, log: Path) -> str:
    with log.open("a") as output:
        print("$", *command, file=output, flush=True)
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **environment},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError:
            return f"{command[0]} is not installed"
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # its workers too, which then report
            time.sleep(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return "ran out of time"


def run_stage(stage: Stage, environment: dict[str, str], log: Path) -> dict[str, object]:
    start, logged = time.monotonic(), log.stat().st_size if log.exists() else 0
    outcomes = [
        run(command, environment | stage.environment, start + stage.seconds - time.monotonic(), log)
        for command in stage.commands
    ]
    tail = log.read_bytes()[logged:].decode(errors="replace").splitlines()[-25:]
    print(*tail, sep="\n", flush=True)
    outcome = next((outcome for outcome in outcomes if outcome != "passed"), "passed")
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)}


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="default: all")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `make gpu-rehearse` runs the stages on the CPU")

    environment = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    name, card = "rehearsal", "none"
    if not arguments.rehearse:
        major, minor = torch.cuda.get_device_capability()
        name, card = f"sm_{major}{minor}", torch.cuda.get_device_name()
        environment["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}"
    results = arguments.results.resolve()
    every = stages(results, arguments.rehearse)
    if unknown := set(arguments.stages) - set(every):
        parser.error(f"no stage is named {unknown.pop()}: choose from {', '.join(every)}")
    # The other stages need the build, and it takes seconds when nothing has changed.
    chosen = [stage for stage in every if stage in {"build", *(arguments.stages or every)}]

    results.mkdir(parents=True, exist_ok=True)
    path, log = results / f"{name}.json", results / f"{name}.log"
    report: dict = {"gpu": card, "torch": torch.__version__, "sources": source_digest()}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    report["stages"] = earlier["stages"] if report.items() <= earlier.items() else {}
    if not report["stages"]:
        log.unlink(missing_ok=True)
    for stage in chosen:
        print(f"== {stage}", flush=True)
        report["stages"][stage] = run_stage(every[stage], environment, log)
        passed = {key for key, x in report["stages"].items() if x["outcome"] == "passed"}
        report["correct"] = passed >= set(every) - {"benchmarks"}
        path.write_text(json.dumps(report, indent=2) + "\n")
    for stage in chosen:
        print("{:12}{outcome} in {seconds} s".format(stage, **report["stages"][stage]))
    return 0 if passed >= set(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
