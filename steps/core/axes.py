"""Each weight is declared once, by its shape and logical axes. Its sharding and initial values follow from that.

The model runs under `shard_map`, so layers see their device's share and call collectives themselves. The objective
is the sum of every device's loss. A gradient is then the sum over the devices that hold a copy of that weight.
"""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PyTree

from infra import InputError
from infra.errors import require_choice
from steps.config.mesh import MeshShape
from steps.config.model.settings import ModelConfig

Role = Literal["matrix", "router", "output", "embedding", "positions", "gain", "bias", "state"]

MESH_AXES = MeshShape._fields
BATCH_AXES = ("data", "fsdp", "expert")

MESH_AXIS_OF = {
    "embed": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
    "experts": "expert",
    "layers": None,
    None: None,
}


@dataclass(frozen=True)
class Param:
    """The declaration of one weight.

    A matrix is laid out as (..., in, out). Gains start at one, biases and states at zero, and the rest are drawn from
    a normal. A state is always float32, and is changed by its module's `next_state` and not by gradients.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Role = "matrix"  # Or "router", "output", "embedding", "positions", "gain", "bias" or "state".
    residual: bool = False  # Whether the matrix's output is added to the residual stream.
    fused_out: int | None = None  # The output width of the fused matmul (such as QKV) that this matrix is a part of.

    @property
    def decays(self) -> bool:
        """Whether weight decay applies by default. It does not apply to gains, biases, states or embeddings."""
        return self.role in ("matrix", "router", "output", "positions")

    @property
    def is_matrix(self) -> bool:
        """Whether this is a block's matrix, or a stack of them. A weight of one axis is not, whatever its role."""
        return self.role == "matrix" and sum(axis not in ("layers", "experts") for axis in self.axes) >= 2

    def stored_as(self, dtype: str) -> str:
        return "float32" if self.role == "state" else dtype

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*(MESH_AXIS_OF[axis] for axis in self.axes))

    def stacked(self, layers: int) -> Any:
        return dataclasses.replace(self, shape=(layers, *self.shape), axes=("layers", *self.axes))

    def padding(self, padded_vocab: int) -> list[tuple[int, int]]:
        return [
            (0, padded_vocab - size if axis == "vocab" else 0) for size, axis in zip(self.shape, self.axes, strict=True)
        ]


def param(role: Any = "matrix", *, residual: bool = False, fused_out: int | None = None, **sizes: int) -> Any:
    """Declare a weight, as in `param(embed=512, mlp=2048)`.

    `role` is "matrix", "gain", "bias" or "state". The axes `embed`, `heads`, `mlp`, `vocab` and `experts` are sharded,
    and an axis of any other name is not.
    """
    if not isinstance(role, str):
        raise InputError(f"a weight's sizes go by the names of their axes, as in param(embed=512), not {role!r}")
    require_choice("a weight's role", role, get_args(Role))
    axes = tuple(axis if axis in MESH_AXIS_OF else None for axis in sizes)
    return Param(tuple(sizes.values()), axes, cast(Role, role), residual, fused_out)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: PyTree) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def initialise(params: PyTree, key: Array, model: ModelConfig, padded_vocab: int, dtype: str) -> PyTree:
    """Draw initial weights. Each depends on the seed and its name, not on the mesh, the padding or other weights."""

    def draw(path: Any, declared: Param) -> Array:
        if declared.role in ("gain", "bias", "state"):
            values = jnp.full(declared.shape, float(declared.role == "gain" and not model.zero_centered_gains))
        else:
            own_key = jax.random.fold_in(key, np.uint32(zlib.crc32(name_of(path).encode())))
            if model.unit_scale:
                values = jax.random.normal(own_key, declared.shape)
            elif model.initializer == "megatron":
                values = jax.random.normal(own_key, declared.shape) / (2 * model.num_layers) ** (declared.residual / 2)
                values *= model.initializer_std
            else:
                values = jax.random.truncated_normal(own_key, -3, 3, declared.shape) * model.initializer_std
        return jnp.pad(values.astype(declared.stored_as(dtype)), declared.padding(padded_vocab))

    return jax.tree.map_with_path(draw, params)


def build_mesh(shape: MeshShape, devices: list[Any]) -> Mesh:
    slices = count_slices(devices)
    if slices > 1:
        within = (shape.data // slices, *shape[1:])
        grid = mesh_utils.create_hybrid_device_mesh(within, (slices, 1, 1, 1), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES)


def count_slices(devices: list[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def gather(weights: PyTree, params: PyTree, dtype: Any) -> PyTree:
    """All-gather the weights along the FSDP axis and cast them to `dtype`. Vectors and routers are float32."""

    def gather_weight(weight: Array, declared: Param) -> Array:
        wanted = jnp.float32 if declared.role in ("gain", "bias", "router", "state") else dtype
        weight = lax.stop_gradient(weight) if declared.role == "state" else weight
        if "embed" not in declared.axes or lax.axis_size("fsdp") == 1:
            return weight.astype(wanted)
        # Count from the end, so that this also works for one layer of a stacked weight.
        return _gathered(weight, weight.ndim + declared.axes.index("embed") - len(declared.axes), wanted)

    return jax.tree.map(gather_weight, weights, params)


def _gathered(shard: Array, axis: int, dtype: Any) -> Array:
    """A weight travels in the type that it is used in, and its gradient is summed in float32.

    The shards travel along a new first axis. For any other, XLA on a GPU keeps a transposed copy of all layers.
    """
    shape, stored = shard.shape, shard.dtype

    def forward(shard: Array) -> Array:
        return lax.collapse(jnp.moveaxis(lax.all_gather(shard.astype(dtype), "fsdp"), 0, axis), axis, axis + 2)

    def backward(_: None, gradient: Array) -> tuple[Array]:
        shards = jnp.moveaxis(gradient.reshape(*shape[:axis], -1, *shape[axis:]), axis, 0)
        return (lax.psum_scatter(shards.astype(jnp.float32), "fsdp").astype(stored),)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda shard: (forward(shard), None), backward)
    return function(shard)


def sum_over(axes: str | tuple[str, ...], value: Any) -> Any:
    """Sum a value over the devices along these axes of the mesh, such as "tensor"."""
    split = tuple(axis for axis in ((axes,) if isinstance(axes, str) else axes) if lax.axis_size(axis) > 1)
    return lax.psum(value, split) if split else value


def sum_copies(gradients: PyTree, params: PyTree) -> PyTree:
    def sum_gradient(gradient: Array, declared: Param) -> Array:
        return sum_over(tuple(axis for axis in MESH_AXES if axis not in declared.spec), gradient)

    return jax.tree.map(sum_gradient, gradients, params)
