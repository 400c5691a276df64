"""Runs the stages of `gpu_check`: commands with a time limit, a log and a report.

It imports nothing of the package, which the first stage builds.
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
CORES = min(len(os.sched_getaffinity(0)), 16)
COMMAND = [sys.executable, "-m", "transformer_kernels"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PYTEST += ["-p", "benchmarks.ledger"]

PASSED, FAILED, CUT_OFF = "passed", "failed", "ran out of time"
SECONDS = "{seconds}"  # in a command, for the time that it may plan with
GRACE = 5  # seconds that an interrupted command has to save its results
_NAMES_SHOWN = 10
_START_UP = 12  # seconds of a limit that a command cannot plan with


class Stage(NamedTuple):
    seconds: float
    commands: list[list[str]]
    environment: dict[str, str] = {}  # noqa: RUF012
    side_by_side: bool = False
    is_sample: bool = False  # it has more work than time, so the limit is its usual end


def in_workers(count: int) -> list[str]:
    """pytest's options. By default xdist gives up after four restarts for each worker."""
    return ["-n", str(max(count, 1)), "--max-worker-restart", "1000"]


def backends(rehearse: bool) -> list[str]:
    return ["--backends", "triton_interpreter,cuda_fibers" if rehearse else "gpu,gpu_triton_norm"]


def build(seconds: float) -> Stage:
    with_nvcc = "from transformer_kernels.backends import cuda; assert cuda.NVCC_OPS, 'no nvcc'"
    setup = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    return Stage(seconds, [setup, [sys.executable, "-c", with_nvcc]])


class _Running:
    """A command in a process group of its own, so that its workers can be ended with it."""

    def __init__(self, command: list[str], environment: dict[str, str], deadline: float) -> None:
        seconds = max(round(deadline - time.monotonic()) - _START_UP, 1)
        self.command = [str(seconds) if word == SECONDS else word for word in command]
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.was_interrupted = False
        self.process = subprocess.Popen(
            self.command,
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - time.monotonic(), 0))

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    @property
    def outcome(self) -> str:
        if not self.was_interrupted:
            return FAILED if self.process.returncode else PASSED
        return FAILED if self.process.returncode == 1 else CUT_OFF


def _run_together(
    commands: list[list[str]], environment: dict[str, str], deadline: float, log: Path
) -> list[str]:
    if time.monotonic() >= deadline:
        return [CUT_OFF]
    running, absent = [], []
    try:
        for command in commands:
            try:
                running.append(_Running(command, environment, deadline))
            except FileNotFoundError:
                absent.append(f"{command[0]} is not installed")
        for each in running:
            each.wait(deadline)
    finally:  # also after Ctrl-C, which does not reach their groups
        late = [each for each in running if each.process.poll() is None]
        for each in late:
            each.was_interrupted = True
            each.send(signal.SIGINT)
        end = time.monotonic() + GRACE
        for each in late:
            each.wait(end)
            each.send(signal.SIGKILL)
            each.process.wait()
        for each in running:
            with each.output, log.open("a") as file:
                each.output.seek(0)
                lines = each.output.read().decode(errors="replace").splitlines()
                print(f"$ {' '.join(each.command)}", *lines, sep="\n", file=file)
            print(*(line[:200] for line in lines[-25:]), sep="\n", flush=True)
    return absent + [each.outcome for each in running]


def _rows_of(ledger: Path) -> list[dict]:
    """Less a last line that a kill cut short."""
    lines = ledger.read_text().split("\n")[:-1] if ledger.exists() else []
    return [json.loads(line) for line in lines]


def run_stage(
    stage: Stage, environment: dict[str, str], log: Path, ledger: Path
) -> dict[str, object]:
    """`ledger` is the file to which the stage's runs of pytest add each test's result."""
    start, earlier = time.monotonic(), len(_rows_of(ledger))
    environment = environment | stage.environment | {"TK_LEDGER": str(ledger)}
    groups = [stage.commands] if stage.side_by_side else [[x] for x in stage.commands]
    deadline = start + stage.seconds
    outcomes = [x for group in groups for x in _run_together(group, environment, deadline, log)]
    rows = _rows_of(ledger)[earlier:]
    tests = collections.Counter(row["outcome"] for row in rows)
    if tests[FAILED]:  # once it has been interrupted, pytest may not say so itself
        outcomes.insert(0, FAILED)
        names = [row["test"] for row in rows if row["outcome"] == FAILED]
        print(f"{ledger} has the failures, first of all:", *names[:_NAMES_SHOWN], sep="\n")
    fine = {PASSED, CUT_OFF} if stage.is_sample and tests[PASSED] else {PASSED}
    outcome = next((x for x in outcomes if x not in fine), PASSED)
    result = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
    return result | ({"tests": dict(tests)} if tests else {})


class Run(NamedTuple):
    """What the script is asked for, and the card that it runs on."""

    wanted: list[str]
    results: Path
    rehearse: bool
    name: str  # of the architecture, and so of the files
    card: str
    environment: dict[str, str]
    first: bool = False

    @classmethod
    def from_arguments(cls, description: str | None) -> "Run":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("stages", nargs="*", help="default: all")
        parser.add_argument("--results", type=Path, required=True)
        parser.add_argument("--rehearse", action="store_true")
        parser.add_argument("--first", action="store_true")
        arguments = parser.parse_args()
        if not arguments.rehearse and not torch.cuda.is_available():
            parser.error("torch sees no GPU; docs/building.md says how to rehearse on the CPU")
        # A shell's background job ignores SIGINT. The commands would too, and so never report.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        environment = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # What is checked and timed is the package as shipped, and not this user's tuning.
        environment["TK_CACHE_DIR"] = os.devnull
        name, card = "rehearsal", "none"
        if not arguments.rehearse:
            major, minor = torch.cuda.get_device_capability()
            name, card = f"sm_{major}{minor}", torch.cuda.get_device_name()
            environment["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}"
        asked = arguments.stages, arguments.results.resolve(), arguments.rehearse
        return cls(*asked, name, card, environment, arguments.first)

    def file(self, suffix: str) -> Path:
        return self.results / f"{self.name}.{suffix}"

    def chosen(self, every: dict[str, Stage]) -> dict[str, Stage]:
        """The other stages need the build, and it takes seconds when nothing has changed."""
        if unknown := set(self.wanted) - set(every):
            sys.exit(f"no stage is named {unknown.pop()}: choose from {', '.join(every)}")
        return {k: x for k, x in every.items() if k in {"build", *(self.wanted or every)}}

    def stage(self, name: str, stage: Stage) -> dict[str, object]:
        print(f"== {name}, for up to {stage.seconds:.0f} s", flush=True)
        self.results.mkdir(parents=True, exist_ok=True)
        return run_stage(stage, self.environment, self.file("log"), self.file("tests.jsonl"))

    def save(self, report: dict) -> None:
        self.file("json").write_text(json.dumps(report, indent=2) + "\n")

    def forget_earlier_runs(self) -> None:
        for path in self.results.glob(f"{self.name}.*"):
            path.unlink()


def summarise(results: dict[str, dict]) -> int:
    """Returns the script's status."""
    for name, result in results.items():
        tests = "".join(f", {count} {kind}" for kind, count in result.get("tests", {}).items())
        print(f"{name:12}{result['outcome']} in {result['seconds']} s{tests}")
    return 0 if all(result["outcome"] == PASSED for result in results.values()) else 1
