"""What a result was measured on."""

import platform

import torch

from ..backends import checked, extension, tuning
from ..backends.hardware import gpu_driver, gpu_name, package_version, processor_fields


def processor() -> str:
    fields = processor_fields()
    name = fields.get("model name", platform.machine())
    # Virtual machines hide the product's name, and the family tells the generations apart.
    return f"{name} (family {fields['cpu family']})" if "cpu family" in fields else name


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return gpu_name(torch.cuda.current_device() if device.index is None else device.index)
    return f"{processor()}, {torch.get_num_threads()} threads, {extension.CPU_ISA}"


def versions(*others: str) -> dict[str, str]:
    names = ("transformer-kernels", "triton", "transformers", *others)
    packages = {name: package_version(name) for name in names}
    return {"python": platform.python_version(), "torch": torch.__version__, **packages}


def _tuning_files() -> str:
    every = [tuning.for_cpu(), *map(tuning.for_gpu, range(torch.cuda.device_count()))]
    files = {x.path: x.fault for x in every if x.path}
    shown = (f"{path} (ignored: {fault})" if fault else str(path) for path, fault in files.items())
    return ", ".join(shown) or f"none for this hardware in {tuning.folder()}"


def _card(index: int) -> str:
    return f"{gpu_name(index)}, {'checked' if checked.is_checked(index) else 'not checked'}"


def facts() -> dict[str, str]:
    gpus = [*map(_card, range(torch.cuda.device_count()))]
    return {
        **versions(),
        "compiler": extension.COMPILER,
        "processor": f"{processor()}, {torch.get_num_threads()} threads",
        "CPU kernels": extension.CPU_ISA or "none: they need AVX2 or NEON",
        "could also run": ", ".join(i for i in extension.CPU_ISAS if i != extension.CPU_ISA) or "-",
        "CUDA C++ kernels": " ".join(extension.CUDA_ARCHITECTURES) or "not built; Triton stands in",
        "GPU": "; ".join(gpus) or "none",
        **({"driver": gpu_driver()} if gpus else {}),
        "tuning": _tuning_files(),
    }
