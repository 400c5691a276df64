"""What ptxas says of a kernel. Triton hides it unless the compilation fails."""

import os
import re
import subprocess
from pathlib import Path

from triton.backends.nvidia.compiler import get_ptxas


def notices_of(kernel):
    """Those numbered C75xx: ptxas has to wait for Hopper's asynchronous tensor cores."""
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    source = Path(kernel.metadata_group[f"{kernel.name}.ptx"])
    log = source.with_suffix(".ptxas")  # in Triton's cache, so it lasts as long as the binary
    if not log.exists():
        command = [get_ptxas(90).path, "-v", "--gpu-name", "sm_90a", source, "-o", os.devnull]
        draft = log.with_suffix(f".{os.getpid()}")
        draft.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stderr)
        draft.replace(log)
    return re.findall(r"\(C75\d\d\).*", log.read_text())
