"""The C interface of csrc/card.cpp."""

import ctypes
from pathlib import Path

_RESULTS = {
    ctypes.c_char_p: ("synchronize", "close_journal", "end_capture", "replay"),
    ctypes.c_int64: ("allocated_bytes", "reserved_bytes", "peak_bytes", "busy_time"),
    ctypes.c_bool: ("is_capturing",),
    ctypes.c_void_p: ("begin_capture",),
}
_loaded: list[ctypes.PyDLL] = []


def load(folder: Path) -> ctypes.PyDLL:
    # Globally, since the driver calls into it.
    _loaded.append(loaded := ctypes.PyDLL(str(folder / "libcard.so"), ctypes.RTLD_GLOBAL))
    for result, names in _RESULTS.items():
        for name in names:
            getattr(loaded, name).restype = result
    return loaded


def library() -> ctypes.PyDLL:
    if not _loaded:
        raise RuntimeError("this process has no simulated card: see tests/card/__init__.py")
    return _loaded[0]


def raise_if(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())
