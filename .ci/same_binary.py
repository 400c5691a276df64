"""Fails unless another Python runs this one's compiled kernels, under an older torch."""

import json
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

# /proc says which files were really loaded.
PROBE = """
import hashlib, json, pathlib, re, torch, transformer_kernels as tk
with tk.backend("native"):
    tk.functional.rms_norm(torch.ones(2, 8), (8,))
maps = pathlib.Path("/proc/self/maps").read_text()
paths = set(re.findall(r"/.*/transformer_kernels/\\w[\\w.-]*\\.so$", maps, re.MULTILINE))
files = {path: hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest() for path in paths}
print(json.dumps([torch.__version__, files]))
"""


def loaded_by(python):
    return json.loads(subprocess.check_output([python, "-c", PROBE], cwd=Path(__file__).parents[1]))


(current, built), (oldest, loaded) = map(loaded_by, (sys.executable, sys.argv[1]))
if not built or loaded != built:
    sys.exit(f"torch {current} loads {built}, and torch {oldest} loads {loaded}")
if Version(oldest).release >= Version(current).release:
    sys.exit(f"{sys.argv[1]} has torch {oldest}, which is not older than {current}")
print(f"torch {oldest} and {current} run the same {', '.join(Path(x).name for x in built)}")
