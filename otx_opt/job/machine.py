"""The CPU and the libraries that a job's scores and timings hold for."""

import platform
import re
from importlib.metadata import version

import torch

from otx_opt.runtimes.base import cpu_threads
from otx_opt.runtimes.ir import CORE
from otx_opt.runtimes.openvino import default_float_type

# Those that decide which kernels a runtime picks, on x86 and on Arm.
_TELLING = re.compile(r"avx2|avx512_f|avx10.*|amx.*|.*vnni.*|.*(bf16|fp16).*|neon|dot|i8mm|sve2?|sme2?")


def describe_machine() -> dict[str, str]:
    capabilities = torch.cpu.get_capabilities()
    return {
        "cpu": CORE.get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "instruction_sets": " ".join(
            sorted(name for name, has in capabilities.items() if has and _TELLING.fullmatch(name))
        ),
        "cpu_cores": str(capabilities["num_physical_cores"]),
        "cpu_threads": str(cpu_threads()),
        "default_precision": default_float_type(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{package: version(package) for package in ("otx-opt", "openvino", "nncf", "torch")},
    }


def sums_in_32_bits() -> bool:
    """Whether this CPU's INT8 kernels are free of the overflow that 7-bit weights guard against."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
