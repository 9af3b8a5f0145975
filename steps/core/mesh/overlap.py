"""The compiler options with which collectives overlap with computation."""

import functools
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_OPTIONS: dict[str, dict[str, bool | str]] = {
    # These are the ones that MaxText sets for its published runs.
    "tpu": {
        "xla_enable_async_all_gather": "true",  # This one is an enum.
        "xla_tpu_data_parallel_opt_different_sized_ops": True,
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_tpu_enable_data_parallel_all_reduce_opt": True,
        "xla_tpu_overlap_compute_collective_tc": True,
    },
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": True},
}


@functools.cache
def overlap_options(mesh: Mesh) -> dict[str, bool | str]:
    """Leave out the options that the user has set in the environment, and all of them if the compiler refuses one."""
    given = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    names = {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in given.split()}
    options = {name: on for name, on in _OPTIONS.get(mesh.devices.flat[0].platform, {}).items() if name not in names}
    if mesh.size == 1 or not options:
        return {}
    number = jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(mesh, PartitionSpec()))
    try:
        jax.jit(lambda x: x + 1, compiler_options=options).lower(number).compile()
    except jax.errors.JaxRuntimeError as error:
        print(f"warning: collectives may not overlap with computation, since the compiler says: {error}", flush=True)
        return {}
    return options
