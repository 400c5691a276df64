"""`compiler_cache.py CACHE COMPILER ARGS...` shares objects between copies of the same csrc/."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

cache, *command = sys.argv[1:]
source = next((Path(x).resolve() for x in command if x.endswith((".cpp", ".cu"))), Path())
csrc = next((folder for folder in source.parents if folder.name == "csrc"), None)
if csrc is None or "-c" not in command or "-o" not in command:
    os.execv(command[0], command)

target = command[command.index("-o") + 1]
flags = [x for x in command[1:] if x.startswith(("-D", "-O", "-m", "-f", "-std", "arch="))]
digest = hashlib.sha256(repr((source.relative_to(csrc), flags)).encode())
# The whole folder counts, so a copy that lacks a header is really compiled, and fails.
for path in sorted(csrc.rglob("*.*")):
    digest.update(path.read_bytes())
stored = Path(cache, digest.hexdigest())

with stored.with_suffix(".lock").open("w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if stored.exists():
        shutil.copy(stored, target)
    else:
        subprocess.run(command, check=True)
        shutil.copy(target, stored)
