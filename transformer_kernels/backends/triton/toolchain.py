"""What Triton needs of the machine before it can compile anything."""

import os
import shutil
import tempfile

from triton import knobs


def obstacle() -> str | None:
    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        return f"Triton cannot write to {knobs.cache.dir}: set TRITON_CACHE_DIR to another folder"
    if not (knobs.build.impl or knobs.build.cc or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc, or name one in CC"
    return None
