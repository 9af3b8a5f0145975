"""Compile a run's step with the real compiler of hardware that this machine need not have."""

import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from infra import InputError
from infra.hardware import ACCELERATORS, TPU_SLICES, Accelerator
from steps.config.resolved_run import UpdateRule
from steps.core.kernels.kernel_set import KernelSet
from steps.core.update.fitting import memory_of
from steps.core.update.trainer import Trainer
from steps.planner import Estimate, Hardware
from steps.planner.hardware import GIB

# From NVIDIA's data sheets: compute capability, multiprocessors, and KiB of shared memory in each.
_GPUS = {"a100": (8, 108, 164), "h100": (9, 132, 228), "h200": (9, 132, 228), "b200": (10, 148, 228)}
# How each fused kernel is named in a compiled program.
_NAMES_IN_PROGRAM = {"splash": "splash_mha", "megablox": "gmm", "flash": "flash_forward", "grouped": "grouped_product"}


def compile_step(rule: UpdateRule, estimate: Estimate, has_conversations: bool = False) -> Any:
    """Call this in a fresh process. cuDNN compiles only on a GPU, so flash attention stands in for it."""
    hardware, count = estimate.stages[0].hardware, estimate.layout.devices
    jax.config.update("jax_platforms", "cpu")
    devices = {"cpu": _cpus, "gpu": _gpus, "tpu": _tpus}[hardware.kind](hardware, count)
    kernels = KernelSet.all_for(hardware.kind).without("cudnn")
    return Trainer(rule, devices, estimate=estimate, kernels=kernels, has_conversations=has_conversations).compiled


def describe_compiled(compiled: Any) -> dict[str, Any]:
    calls = "\n".join(re.findall(r"custom_call_target=\"(?:tpu_custom_call|\S*triton\S*)\".*", compiled.as_text()))
    kernels = [kernel for kernel, name in _NAMES_IN_PROGRAM.items() if name in calls]
    return {"compiled_memory_gib": memory_of(compiled) / GIB, "kernels": kernels}


def _chip_of(hardware: Hardware) -> Accelerator:
    """A hardware file has a name of its own, but keeps the peak rate of the chip that it is like."""
    alike = [chip for chip in ACCELERATORS.values() if chip.kind == hardware.kind]
    named = [chip for chip in alike if chip.name.lower() in hardware.name]
    if found := named or [chip for chip in alike if chip.flops_per_second == hardware.flops_per_second]:
        return found[0]
    names = ", ".join(chip.name.lower() for chip in alike)
    raise InputError(f"the compiler has no description of {hardware.name}; name one of {names}")


def _cpus(hardware: Hardware, count: int) -> list[Any]:
    jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()


def _gpus(hardware: Hardware, count: int) -> list[Any]:
    chip = _chip_of(hardware)
    (capability, cores, shared), per_host = _GPUS[chip.name.lower()], min(count, hardware.devices_per_node)
    if count % per_host:
        raise InputError(f"{count} GPUs do not fill hosts of {per_host}; use a multiple of {per_host}")
    card = {
        "core_count": cores,
        "fpus_per_core": 64 if capability == 8 else 128,
        "clock_rate_ghz": 1.41 if capability == 8 else 1.98,
        "device_memory_size": hardware.memory_bytes,
        "memory_bandwidth": int(chip.memory_bytes_per_second),
        "l2_cache_size": 40 * 2**20,
        "shared_memory_per_core": shared * 1024,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (shared - 1) * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = " ".join(f"{key}: {value}" for key, value in card.items())
    target = f'platform_name: "CUDA" gpu_device_info {{ {fields} cuda_compute_capability {{ major: {capability} }} }}'
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"  # Tuning needs the GPU.
    return _topology("cuda", target_config=target, topology=f"1x{count // per_host}x{per_host}")


def _tpus(hardware: Hardware, count: int) -> list[Any]:
    chips = min(count, hardware.devices_per_node)
    shapes = {each.chips: each for each in TPU_SLICES.values() if each.generation == _chip_of(hardware).name}
    if chips not in shapes or count % chips:
        raise InputError(f"{count} chips of {hardware.name} are not whole slices, which have {sorted(shapes)} chips")
    shape = shapes[chips]
    # With these, libtpu asks no metadata server where it is.
    os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
    os.environ["TPU_ACCELERATOR_TYPE"] = shape.cloud_name
    return _topology(
        "tpu",
        topology_name=f"{shape.generation}:{shape.topology}",
        chip_config_name="megacore" if shape.generation in ("v4", "v5p") else "default",
        chips_per_host_bounds=(1, 1, 1) if chips == 1 else (2, 2, 1),
        num_slices=count // chips,
    )


def _topology(platform: str, **settings: Any) -> list[Any]:
    try:
        return topologies.get_topology_desc(platform=platform, **settings).devices
    except RuntimeError as error:
        remedy = f'install it with `pip install ".[{platform}]"` in Stepstone\'s folder'
        raise InputError(f"the {platform.upper()} compiler is not usable ({error}); {remedy}") from None
