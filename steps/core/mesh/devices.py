"""Describe JAX's devices to the planner."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from infra import machine
from infra.hardware import identify
from steps.core.axes import count_slices
from steps.planner.hardware import Hardware, find_hardware, in_slices_of


def hardware_of(devices: list[Any]) -> Hardware:
    """Describe the devices, with the memory that they report.

    An unknown GPU or TPU gets the speeds of an A100 or a v5e. Those serve to choose a layout, and are never shown.
    """
    platform, chip = devices[0].platform, identify(devices[0].device_kind)
    known = find_hardware(chip.name if chip else {"gpu": "a100", "tpu": "v5e"}.get(platform, "cpu"))
    known = in_slices_of(known, len(devices) // count_slices(devices)) if platform == "tpu" else known
    return replace(known, name=known.name if chip else devices[0].device_kind, memory_bytes=_memory_bytes())


def name_of_hardware(devices: list[Any]) -> str:
    """Return a text that is equal for devices on which a step takes equally long."""
    if devices[0].platform != "cpu":
        return f"{len(devices)} × {devices[0].device_kind}"
    hosts = len({device.process_index for device in devices})
    return f"{hosts * machine.cpu_count()} cores of {machine.cpu_name()}"


def _memory_bytes() -> int:
    """Return one device's memory. Every host gets the minimum over hosts, since all must choose the same layout."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    own = limit or machine.memory_bytes() // jax.local_device_count()
    return int(np.min(multihost_utils.process_allgather(np.int32(own >> 20)))) << 20 if jax.process_count() > 1 else own
