"""The most that nine minutes on a GPU can tell: what is broken, what is slow, and the best tiles.

Each result is saved as it comes. With --rehearse the same commands run on the CPU, on less work.
"""

import sys
import time

import torch

from . import stages
from .stages import COMMAND, CORES, GRACE, PYTEST, SECONDS, Run, Stage

# Less than nine minutes by the time that Python may take to import torch from a cold disk.
TOTAL_SECONDS = 510


def common_tiles(architecture: str) -> str:
    """A pattern for the 16-bit tiles of BERT, GPT-2 and the smaller Llamas."""
    feed_forward = "tma" if architecture == "sm_90" else "hidden"
    return (
        r"^(attention_forward|query_backward|key_backward) 16bit d64 (plain|dropout)$"
        rf"|^{feed_forward}_(forward|backward) 16bit (plain|gated)$|^matvec 16bit one "
    )


def stages_of(run: Run) -> dict[str, Stage]:
    """But for the build's, a stage's seconds are only its share of the time that is left."""
    rehearse, third = run.rehearse, max(CORES // 3, 1)
    check = [*COMMAND, "check", "--seconds", SECONDS, "--workers", str(max(CORES - 2 * third, 1))]
    # xdist then hands out the tests one by one, and so keeps the sample's order.
    sample = [*PYTEST, "--sample", *stages.in_workers(third), "--dist=load", "--maxschedchunk=1"]
    models = [sys.executable, "-m", "benchmarks.first_models", "--seconds", SECONDS]
    models += ["--output", str(run.file("models.jsonl")), *["--small"] * rehearse]
    tune = [*COMMAND, "tune", "--seconds", SECONDS, "--output", str(run.file("tuning.json"))]
    # A CPU has routes to tune, and no tiles.
    tune += ["--verbose", "--only", "route linear fp32" if rehearse else common_tiles(run.name)]
    return {
        "build": stages.build(400 if rehearse else 180),  # a rehearsal may have few cores
        "tests": Stage(
            165,
            [
                [*check, "--json", str(run.file("check.json"))],
                [*sample, "tests/ops", *stages.backends(rehearse)],
                [*sample, "tests/swap", "tests/nn", "-m", "not slow"],
            ],
            {"OMP_NUM_THREADS": "1"},
            side_by_side=True,
            is_sample=True,
        ),
        "models": Stage(185, [models]),
        "tiles": Stage(100, [tune]),
    }


def share_of(stage: Stage, later: list[Stage], seconds_left: float) -> float:
    """What a stage leaves unused goes to the later ones, and each may need its grace."""
    shares = stage.seconds + sum(x.seconds for x in later)
    return (seconds_left - GRACE * (1 + len(later))) * stage.seconds / shares


def main() -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    run = Run.from_arguments(__doc__)
    waiting = run.chosen(stages_of(run))
    if not run.wanted:
        run.forget_earlier_runs()
    report: dict = {"gpu": run.card, "torch": torch.__version__, "stages": {}}
    for name in list(waiting):
        stage = waiting.pop(name)
        if name != "build":  # without which nothing runs, so it takes what it needs
            seconds = share_of(stage, list(waiting.values()), deadline - time.monotonic())
            stage = stage._replace(seconds=seconds)
        report["stages"][name] = run.stage(name, stage)
        run.save(report)
    return stages.summarise(report["stages"])


if __name__ == "__main__":
    sys.exit(main())
