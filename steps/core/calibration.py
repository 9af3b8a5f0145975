"""Measure this machine's devices for the planner, with the core's own kernels."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from steps.core.kernels.attention import attention
from steps.core.kernels.checks import AttentionUse, checked_kernels
from steps.core.kernels.matmul import matmul
from steps.core.mesh.devices import hardware_of
from steps.planner import Hardware, Job, Layout, Shape
from steps.planner.compute import Kernels
from steps.planner.hardware import Link

_SECONDS_EACH = 1.5


def calibrate() -> Hardware:
    """Measure the local devices' speeds: in float32 on a CPU, and otherwise in bfloat16."""
    devices = jax.local_devices()
    known = hardware_of(devices)
    on_cpu = known.kind == "cpu"
    dtype, scale = (jnp.float32, 1) if on_cpu else (jnp.bfloat16, 8)

    x, weight = jnp.ones((2048 * scale, 640 * scale), dtype), jnp.ones((640 * scale, 1536 * scale), dtype)
    flops = 6 * len(x) * weight.size / _median_seconds(_with_gradients(matmul), x, weight)
    peak = flops if on_cpu else max(known.flops_per_second, flops)
    state, small = jnp.ones(2**25 * scale), jnp.ones((192, 192), dtype)
    hardware = replace(
        known,
        name=devices[0].device_kind.lower().replace(" ", "-"),
        flops_per_second=peak,
        matmul_efficiency=flops / peak,
        attention_forward_efficiency=1.0,
        attention_backward_efficiency=1.0,
        memory_bytes_per_second=3
        * state.nbytes
        / _median_seconds(jax.jit(lambda a, b: jax.nn.silu(a) * b), state, state + 1),
        kernel_seconds=max(_median_seconds(jax.jit(_small_kernels), small) / 100 - 2 * 192**3 / flops, 0) / 2,
        links=_measure_links(devices) if len(devices) > 1 and not on_cpu else known.links,
    )

    kernels = checked_kernels([AttentionUse(512 * scale, 1, 64, 64, True, None)], jnp.dtype(dtype).name, devices)

    def attend(query: Any, key: Any, value: Any) -> Any:
        return attention(query, key, value, segments=jnp.zeros(query.shape[:2], jnp.int32), kernels=kernels)

    heads = [jnp.ones((2, 512 * scale, 8, 64), dtype)] * 3
    forward, both = _median_seconds(jax.jit(attend), *heads), _median_seconds(_with_gradients(attend), *heads)
    shape = Shape(vocab_size=1, hidden=512, layers=1, heads=8, kv_heads=8, head_size=64, mlp=1)
    job = Job(shape=shape, seq_len=512 * scale, global_batch=2, compute_bytes=jnp.dtype(dtype).itemsize)
    at_peak = Kernels(job, Layout(1, micro_batch=2), hardware).attention()
    return replace(
        hardware,
        attention_forward_efficiency=min(at_peak[0] / forward, 1),
        attention_backward_efficiency=min(at_peak[1] / max(both - forward, forward), 1),
    )


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        out, backward = jax.vjp(function, *inputs)
        return backward(out)

    return jax.jit(run)


def _small_kernels(x: Any) -> Any:
    """Run 100 matmuls and 100 tanh kernels, each just large enough to be split among threads."""
    return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x)


def _measure_links(devices: list[Any]) -> tuple[Link, ...]:
    mesh, count = jax.sharding.Mesh(devices, "all"), len(devices)
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    small, large = (
        _median_seconds(gather, jnp.ones(count * size, device=NamedSharding(mesh, PartitionSpec("all"))))
        for size in (1, 2**24)
    )
    return (Link(count, 4 * 2**24 * (count - 1) / large, small, 0.0),)


def _median_seconds(function: Callable[..., Any], *inputs: Any) -> float:
    jax.block_until_ready(function(*inputs))
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_EACH:
        began = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        times.append(time.perf_counter() - began)
    return statistics.median(times)
