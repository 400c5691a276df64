"""Names that tell one kind of processor, card or software from another."""

import importlib.metadata
import itertools
import platform
import re
from pathlib import Path

import torch

from . import cuda, extension


def processor_fields() -> dict[str, str]:
    """Linux's description of the first core. Reading those of all cores is slow on a server."""
    with open("/proc/cpuinfo") as lines:
        pairs = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name() -> str:
    """Virtual machines and Arm hide the product's name, so the model's numbers are part of it."""
    fields = processor_fields()
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {fields[key]}" for key in keys if key in fields)
    name = f"{fields.get('model name', platform.machine())} ({numbers}), {extension.CPU_ISA}"
    return f"{name}, AMX" if extension.CPU_HAS_AMX else name


def gpu_name(device_index: int) -> str:
    return f"{torch.cuda.get_device_name(device_index)} (sm_{cuda.architecture(device_index)})"


def gpu_driver() -> str:
    """The driver's library, once CUDA has loaded it. Its path has the release, under WSL too."""
    found = re.search(rb"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_bytes())
    return found[0].decode(errors="replace") if found else "unknown"


def package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
