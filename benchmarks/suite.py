"""Runs the suite, and stores its rows in this hardware's file of benchmarks/results.

Nothing else should run on the machine meanwhile. Other arguments, such as -k, go to pytest.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformer_kernels.backends import tuning
from transformer_kernels.bench import machine

from . import report
from .cases import CASES
from .workload import DEVICE, ON_GPU

_PEERS = ("onnxruntime", "openvino", "ctranslate2", "liger-kernel", "flash-attn")


def _measure(options: list[str], shards: int, folder: Path, results: Path) -> bool:
    command = [sys.executable, "-m", "pytest", "benchmarks", "-qs", "--tb=short", *options]
    command += ["-p", "no:cacheprovider", "--benchmark-quiet", f"--rows={folder / 'rows'}"]
    # A kernel that fails its self-check only warns, and the row would then time torch's ops.
    command += ["-W", "ignore", "-W", "error:transformer_kernels:RuntimeWarning"]
    # Each shard has a core, so it has no use for a pool of compilers.
    environment = os.environ | ({"TORCHINDUCTOR_COMPILE_THREADS": "1"} if shards > 1 else {})
    environment[tuning.FOLDER_VARIABLE] = os.devnull  # the figures are those of the shipped tables
    shard_options = [["--shard", str(index), str(shards)] for index in range(shards)]
    processes = [
        subprocess.Popen(command + own * (shards > 1), cwd=report.ROOT, env=environment)
        for own in shard_options
    ]
    stored_bytes = 0
    while any(process.poll() is None for process in processes):
        time.sleep(1)
        # Rows are stored as they come, so that even a run which is killed keeps them.
        if (size := (folder / "rows").stat().st_size) > stored_bytes:
            stored_bytes = size
            _store(folder, results)
    return all(process.returncode in (0, 5) for process in processes)  # 5: a shard had no rows


def _store(folder: Path, results: Path) -> dict:
    """Rows that were not run again stay, if they were measured with the same versions."""
    hardware = machine.hardware(DEVICE)
    path = results / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}.json"
    stored = {"hardware": hardware, "versions": machine.versions(*_PEERS)}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    rows = earlier["rows"] if stored.items() <= earlier.items() else []
    rows += map(json.loads, (folder / "rows").read_text().split("\n")[:-1])  # whole lines only
    latest = {(row["group"], row["work"]): row for row in rows}
    stored["rows"] = [latest[case[:2]] for case in CASES if case[:2] in latest]
    results.mkdir(parents=True, exist_ok=True)
    report.save(stored, path)
    return stored


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=report.RESULTS)
    usual = min(len(os.sched_getaffinity(0)), 15) if ON_GPU else 1
    parser.add_argument("--shards", type=int, default=usual, help="processes that prepare rows")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows").touch()
        try:
            passed = _measure(options, arguments.shards, Path(folder), arguments.results)
        finally:  # an interrupted run keeps the rows that it finished
            stored = _store(Path(folder), arguments.results)
    print(report.page(stored))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
