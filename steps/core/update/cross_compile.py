"""Compile a run's step with the real compiler of hardware that this machine need not have."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend import backend

from infra import InputError
from infra.hardware import ACCELERATORS, TPU_SLICES, Accelerator
from steps.config.resolved_run import UpdateRule
from steps.core.kernels.kernel_set import KernelSet, why_unavailable, without_it
from steps.core.model.parts import kernel_uses
from steps.core.update.fitting import memory_of
from steps.core.update.trainer import Trainer
from steps.planner import Estimate, Hardware
from steps.planner.hardware import GIB

# From NVIDIA's data sheets: compute capability, multiprocessors, and KiB of shared memory in each.
_GPUS = {"a100": (8, 108, 164), "h100": (9, 132, 228), "h200": (9, 132, 228), "b200": (10, 148, 228)}
# How each kernel is named among the custom calls of a compiled program.
_NAMES_IN_PROGRAM = {
    "splash": r'tpu_custom_call".*splash_mha',
    "megablox": r'tpu_custom_call".*gmm',
    "flash": r"mosaic_gpu.*/flash_attention_sm",
    "grouped": r"mosaic_gpu.*/ragged_dot_sm",
    "float8": r"__cublas\$lt\$matmul\$f8",
}


class CompiledStep(NamedTuple):
    program: Any
    missing: list[str]  # A sentence about each fused kernel that the step would use, if it could.


def compile_step(rule: UpdateRule, estimate: Estimate, has_conversations: bool = False) -> CompiledStep:
    """Call this in a fresh process. cuDNN compiles only on a GPU, so flash attention stands in for it."""
    hardware, count = estimate.stages[0].hardware, estimate.layout.devices
    jax.config.update("jax_platforms", "cpu")
    devices = {"cpu": _cpus, "gpu": _gpus, "tpu": _tpus}[hardware.kind](hardware, count)
    wanted = KernelSet.all_for(hardware.kind).without("cudnn")
    reasons = {name: reason for name in sorted(wanted.fused) if (reason := why_unavailable(name, devices[0]))}
    uses = kernel_uses(rule.model, estimate.layout.tp, has_conversations=has_conversations) if reasons else ()
    needed = {use.kernel(wanted, rule.precision.compute) for use in uses}
    kernels = wanted.without(*reasons)
    trainer = Trainer(rule, devices, estimate=estimate, kernels=kernels, has_conversations=has_conversations)
    with posing_as(devices[0]):
        return CompiledStep(trainer.compiled, [without_it(*each) for each in reasons.items() if each[0] in needed])


@contextmanager
def posing_as(device: Any) -> Iterator[None]:
    """A GPU's kernels ask JAX for this machine's device, to learn its generation and size. Answer with this one."""
    with (
        mock.patch.object(backend, "get_default_device", return_value=device),
        mock.patch.object(jax, "devices", return_value=[device]),
    ):
        yield


def describe_compiled(step: CompiledStep) -> dict[str, Any]:
    text = step.program.as_text()
    kernels = [kernel for kernel, name in _NAMES_IN_PROGRAM.items() if re.search(f'custom_call_target="{name}', text)]
    return {"compiled_memory_gib": memory_of(step.program) / GIB, "kernels": kernels, "missing_kernels": step.missing}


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
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {chip.name}" runtime_version {{ major: 12 minor: 9 }} '
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {capability} }} }}"
    )
    # Tuning needs the GPU. Without it, nothing would choose cuBLAS over XLA's own matmuls.
    untuned = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{untuned} {os.environ.get('XLA_FLAGS', '')}"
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
