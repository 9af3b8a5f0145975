"""Each weight is declared once, by its shape and logical axes. Its sharding and initial values follow from that.

The model runs under `shard_map`, so layers see their device's share and call collectives themselves. The objective
is the sum of every device's loss. A gradient is then the sum over the devices that hold a copy of that weight.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
from steps.planner.kernel_sizes import exchanges_gradients

Role = Literal["matrix", "router", "output", "embedding", "positions", "filter", "gain", "bias", "state"]
Initializer = float | Callable[..., Array]

MESH_AXES = MeshShape._fields
BATCH_AXES = ("data", "fsdp", "expert")  # The rows of a batch are split along these,
ROW_AXES = ("context", "tensor")  # and the devices along these work on the same rows.
GATHERED_AXES = ("fsdp", "context")  # A layer's weights are gathered along these before it runs.

_FINAL_NORMS = ("final_norm.", "predictors.final_norm.")

MESH_AXIS_OF = {
    "embed": None,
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
    role: Role = "matrix"  # Or "router", "output", "embedding", "positions", "filter", "gain", "bias" or "state".
    residual: bool = False  # Whether the matrix's output is added to the residual stream.
    fused_out: int | None = None  # The output width of the fused matmul (such as QKV) that this matrix is a part of.
    is_looked_up: bool = False  # Such a table stays in float32, since a row's gradient is a sum over many tokens.
    # A stacked weight has a tuple, with one for each layer. Layers that differ only in this still run as one loop.
    initializer: Any = field(default=None, compare=False, repr=False)

    @property
    def decays(self) -> bool:
        """Whether weight decay applies by default. It does not apply to gains, biases, states or embeddings."""
        return self.role in ("matrix", "router", "output", "positions", "filter")

    @property
    def is_matrix(self) -> bool:
        """Whether this is a block's matrix, or a stack of them. A weight of one axis is not, whatever its role."""
        return self.role == "matrix" and sum(axis not in ("layers", "experts") for axis in self.axes) >= 2

    def stored_as(self, dtype: str) -> str:
        return "float32" if self.role == "state" else dtype

    def gathered_axis(self, mesh: Mapping[str, int]) -> int | None:
        """Return the axis that is split along `GATHERED_AXES`. Whole experts need no transpose after their gather."""
        ways = math.prod(mesh[axis] for axis in ("expert", *GATHERED_AXES))
        if "experts" in self.axes and self.shape[self.axes.index("experts")] % ways == 0:
            return self.axes.index("experts")
        return self.axes.index("embed") if "embed" in self.axes else None

    def split_along(self, mesh: Mapping[str, int]) -> list[tuple[str, ...]]:
        """Return for each of the weight's axes those of the mesh along which it is split."""
        own = [(split,) if (split := MESH_AXIS_OF[axis]) else () for axis in self.axes]
        return [(*each, *GATHERED_AXES) if at == self.gathered_axis(mesh) else each for at, each in enumerate(own)]

    def spec_on(self, mesh: Mapping[str, int]) -> PartitionSpec:
        return PartitionSpec(*(each or None for each in self.split_along(mesh)))

    @staticmethod
    def stack(layers: Sequence["Param"]) -> "Param":
        first, initializers = layers[0], tuple(each.initializer for each in layers)
        shape, axes = (len(layers), *first.shape), ("layers", *first.axes)
        return dataclasses.replace(first, shape=shape, axes=axes, initializer=initializers)

    def by_layer(self) -> list["Param"]:
        """Undo `stack`."""
        one = dataclasses.replace(self, shape=self.shape[1:], axes=self.axes[1:])
        return [dataclasses.replace(one, initializer=each) for each in self.initializer]

    def padding(self, padded_vocab: int) -> list[tuple[int, int]]:
        return [
            (0, padded_vocab - size if axis == "vocab" else 0) for size, axis in zip(self.shape, self.axes, strict=True)
        ]


def param(
    role: Any = "matrix",
    *,
    initializer: Initializer | None = None,
    residual: bool = False,
    fused_out: int | None = None,
    **sizes: int,
) -> Any:
    """Declare a weight, as in `param(embed=512, mlp=2048)`.

    `role` is "matrix", "gain", "bias" or "state". The axes `embed`, `heads`, `mlp`, `vocab` and `experts` are sharded,
    and an axis of any other name is not. `initializer` is a constant, or a function of a key and one layer's shape,
    such as those of `jax.nn.initializers`.
    """
    if not isinstance(role, str):
        raise InputError(f"a weight's sizes go by the names of their axes, as in param(embed=512), not {role!r}")
    require_choice("a weight's role", role, get_args(Role))
    axes = tuple(axis if axis in MESH_AXIS_OF else None for axis in sizes)
    if sum(MESH_AXIS_OF[axis] == "tensor" for axis in axes) > 1:
        raise InputError(
            f"a weight has at most one of the axes heads, mlp and vocab, not {', '.join(sizes)}; rename one"
        )
    if not (initializer is None or callable(initializer) or isinstance(initializer, int | float)):
        raise InputError(f"an initializer is a number, or a function of a key and a shape, not {initializer!r:.80}")
    return Param(tuple(sizes.values()), axes, cast(Role, role), residual, fused_out, initializer=initializer)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: PyTree) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def initialise(params: PyTree, key: Array, model: ModelConfig, padded_vocab: int, dtype: str) -> PyTree:
    """Draw initial weights. Each depends on the seed and its name, not on the mesh, the padding or other weights."""

    def draw(path: Any, declared: Param) -> Array:
        own_key = jax.random.fold_in(key, np.uint32(zlib.crc32(name_of(path).encode())))
        values = _usual_values(declared, own_key, model)
        if (widening := widening_of(name_of(path), declared, model)) != 1:
            stored_less = float(declared.role == "gain" and model.zero_centered_gains)
            values = (values + stored_less) / widening ** (0.5 if declared.is_matrix else 1) - stored_less
        values = with_own_initial_values(values, declared, own_key, model)
        return jnp.pad(values.astype(declared.stored_as(dtype)), declared.padding(padded_vocab))

    return jax.tree.map_with_path(draw, params)


def widening_of(name: str, declared: Param, model: ModelConfig) -> float:
    """Under μP, return the ratio of widths if that scales this weight, and otherwise 1.

    It scales a matrix whose input grows with the model, and what makes logits of the last hidden state. A tied table
    is an embedding too, so the final norm is scaled in its place.
    """
    if model.mup is None:
        return 1
    is_wide = declared.is_matrix and declared.axes[-2] in ("embed", "heads", "mlp")
    makes_logits = declared.role in ("output", "router") or (model.tie_embeddings and name.startswith(_FINAL_NORMS))
    return model.hidden_dim / model.mup.width if is_wide or makes_logits else 1


def _usual_values(declared: Param, key: Array, model: ModelConfig) -> Array:
    if declared.role in ("gain", "bias", "state"):
        return jnp.full(declared.shape, float(declared.role == "gain" and not model.zero_centered_gains))
    if model.unit_scale:
        return jax.random.normal(key, declared.shape)
    if model.initializer == "megatron":
        values = jax.random.normal(key, declared.shape) / (2 * model.num_layers) ** (declared.residual / 2)
        return values * model.initializer_std
    return jax.random.truncated_normal(key, -3, 3, declared.shape) * model.initializer_std


def with_own_initial_values(values: Array, declared: Param, key: Array, model: ModelConfig) -> Array:
    """Replace a weight's values by those of its initializer, in the layers in which it has one."""
    if isinstance(given := declared.initializer, tuple):
        if all(each is None for each in given):
            return values
        keys = jax.random.split(key, len(given))
        return jnp.stack(
            [with_own_initial_values(*each, model) for each in zip(values, declared.by_layer(), keys, strict=True)]
        )
    if given is None:
        return values
    own = jnp.asarray(given(key, declared.shape) if callable(given) else jnp.full(declared.shape, given), jnp.float32)
    if own.shape != declared.shape:
        raise InputError(f"an initializer must return the shape that it is given, {declared.shape}, not {own.shape}")
    return own - 1 if declared.role == "gain" and model.zero_centered_gains else own


def build_mesh(shape: MeshShape, devices: list[Any]) -> Mesh:
    slices = count_slices(devices)
    if slices > 1:
        within = (shape.data // slices, *shape[1:])
        grid = mesh_utils.create_hybrid_device_mesh(within, MeshShape(slices), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES)


def count_slices(devices: list[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def gather(weights: PyTree, params: PyTree, dtype: Any, platform: str) -> PyTree:
    """All-gather the weights and cast them to `dtype`. Vectors and routers are float32."""

    def gather_weight(weight: Array, declared: Param) -> Array:
        is_wide = declared.is_looked_up or declared.role in ("gain", "bias", "router", "filter", "state")
        wanted = jnp.float32 if is_wide else dtype
        weight = lax.stop_gradient(weight) if declared.role == "state" else weight
        if (axis := declared.gathered_axis(_mesh_sizes())) is None or lax.axis_size(GATHERED_AXES) == 1:
            return weight.astype(wanted)
        # Count from the end, so that this also works for one layer of a stacked weight.
        return _gathered(weight, weight.ndim + axis - len(declared.axes), wanted, platform)

    return jax.tree.map(gather_weight, weights, params)


def _gathered(shard: Array, axis: int, dtype: Any, platform: str) -> Array:
    """A weight travels in the type that it is used in, and its gradient is summed in float32.

    The shards travel along a new first axis. For any other, XLA on a GPU keeps a transposed copy of all layers.
    """
    shape, stored = shard.shape, shard.dtype

    def forward(shard: Array) -> Array:
        return lax.collapse(jnp.moveaxis(lax.all_gather(shard.astype(dtype), GATHERED_AXES), 0, axis), axis, axis + 2)

    def backward(_: None, gradient: Array) -> tuple[Array]:
        shards = jnp.moveaxis(gradient.reshape(*shape[:axis], -1, *shape[axis:]), axis, 0)
        if gradient.dtype.itemsize < 4 and exchanges_gradients(platform, len(shards)):
            return (jnp.sum(lax.all_to_all(shards, GATHERED_AXES, 0, 0), axis=0, dtype=jnp.float32).astype(stored),)
        return (lax.psum_scatter(shards.astype(jnp.float32), GATHERED_AXES).astype(stored),)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda shard: (forward(shard), None), backward)
    return function(shard)


def sum_over(axes: str | tuple[str, ...], value: Any) -> Any:
    """Sum a value over the devices along these axes of the mesh, such as "tensor"."""
    split = tuple(axis for axis in ((axes,) if isinstance(axes, str) else axes) if lax.axis_size(axis) > 1)
    return lax.psum(value, split) if split else value


def sum_copies(gradients: PyTree, params: PyTree) -> PyTree:
    def sum_gradient(gradient: Array, declared: Param) -> Array:
        split = {axis for each in declared.split_along(_mesh_sizes()) for axis in each}
        return sum_over(tuple(axis for axis in MESH_AXES if axis not in split), gradient)

    return jax.tree.map(sum_gradient, gradients, params)


def _mesh_sizes() -> dict[str, int]:
    return {axis: lax.axis_size(axis) for axis in MESH_AXES}
