"""What Triton needs of the machine before it can compile and launch anything."""

import os
import shutil
import subprocess
import sysconfig
import tempfile

from triton import knobs

from .private import start_driver


def _why_no_launchers() -> str | None:
    """Triton builds its launchers as Python extensions in C, when they are first needed."""
    names = [knobs.build.cc] if knobs.build.cc else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return "Triton needs a C compiler: install gcc, or name one in CC"
    folders = [sysconfig.get_path("include", "posix_prefix"), *knobs.build.backend_dirs]
    command = [compiler, "-E", *(f"-I{folder}" for folder in folders), "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python.h: install Python's headers, such as Debian's {package}"
    return None


def obstacle() -> str | None:
    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        return f"Triton cannot write to {knobs.cache.dir}: set TRITON_CACHE_DIR to another folder"
    if not knobs.build.impl and (reason := _why_no_launchers()):
        return reason
    try:
        start_driver()
    except Exception as error:  # an assertion, the linker's failure or the loader's, by release
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return (
            f"Triton cannot link to the CUDA driver ({cause}): run ldconfig, or name the folder "
            "of libcuda.so.1 in TRITON_LIBCUDA_PATH"
        )
    return None
