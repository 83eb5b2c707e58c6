"""Precision, memory and thread settings that depend on the hardware."""

import ctypes
import os
import platform
from typing import Literal, get_args

import psutil
import torch

from rf_prompt_peft.errors import InvalidArgumentError

Precision = Literal["auto", "bfloat16", "float32", "int8"]
_LAUNCHER_VARIABLES = {"ACCELERATE_MIXED_PRECISION", "LOCAL_WORLD_SIZE"}


def choose_precision(precision: Precision, device: torch.device, prefers_int8: bool = False) -> torch.dtype:
    """Resolve 'auto' to bfloat16 where it is native, else to int8 if `prefers_int8` and supported, else to float32."""
    if precision not in get_args(Precision):
        raise InvalidArgumentError(f"`precision` is {precision!r}; choose from {', '.join(get_args(Precision))}.")
    if precision == "int8" and not supports_int8(device):
        raise InvalidArgumentError(
            f"`precision` is 'int8', which requires an x86 CPU with AVX2, and the device is {device} on "
            f"{platform.machine()}. Use 'auto'."
        )
    if precision != "auto":
        return getattr(torch, precision)
    if supports_bfloat16(device):
        return torch.bfloat16
    return torch.int8 if prefers_int8 and supports_int8(device) else torch.float32


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is native. Its emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def supports_int8(device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and bool(torch.cpu.get_capabilities().get("avx2"))
    )


def get_float_dtype(precision: torch.dtype) -> torch.dtype:
    """Return the dtype of the activations between matrix products of dtype `precision`."""
    return precision if precision.is_floating_point else torch.float32


def needs_activation_checkpointing(parameter_count: int, batch_size: int, device: torch.device) -> bool:
    """Return true for the 1B and 2B backbones, and if a CPU step would exceed this process's fraction of the RAM."""
    # Measured bytes per parameter in float32: 8 for the weights, and up to 1.5 per clip.
    capacity = 0.8 * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return parameter_count >= 900_000_000 or (
        device.type == "cpu" and parameter_count * (8 + 1.5 * batch_size) > capacity
    )


def disable_heap_trimming() -> None:
    """Stop glibc from returning large blocks to the kernel, which causes page faults in the next step.

    This affects the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def share_heap_between_threads() -> None:
    """Make glibc use one arena. With one per thread, each would keep its peak size, and unmap large blocks."""
    if platform.libc_ver()[0] == "glibc":
        arena_max = -8
        ctypes.CDLL(None).mallopt(arena_max, 1)


def set_thread_count(count: int | None = None) -> None:
    """Set torch's thread count. Launchers set OMP_NUM_THREADS=1, so under one the default divides the cores."""
    if count is None and os.environ.get("OMP_NUM_THREADS") == "1" and _LAUNCHER_VARIABLES & os.environ.keys():
        cores = torch.cpu.get_capabilities()["num_physical_cores"]
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        count = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if count is not None:
        torch.set_num_threads(count)
