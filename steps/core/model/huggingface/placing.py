"""Put a weight on its devices, so that each host reads only as much of it as its devices hold.

A file stores a matrix row by row, so a shard that is a set of columns would take one request for each row. The devices
that split the columns therefore read a share of whole rows each, and then exchange their columns.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

Box = tuple[range, ...]  # A part of an array: its indices along each axis.
Read = Callable[[Box], np.ndarray]

_BLOCK_BYTES = 2**26


def place_weight(like: jax.ShapeDtypeStruct, read: Read, columns: int | None) -> jax.Array:
    """Make an array with the shape and sharding of `like`. All hosts of that sharding must call this together.

    `read` is asked only for boxes that have all of the axis `columns`, which is not the first. A large weight goes a
    few layers at a time, so that neither a host nor a device needs room for a second copy of a shard.
    """
    length, *rest = like.sharding.shard_shape(like.shape)
    step = max(_BLOCK_BYTES // (math.prod(rest) * like.dtype.itemsize), 1)
    if step >= length:
        return _place_block(like, read, columns)
    whole = jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)()
    for start in range(0, length, step):
        own = range(start, min(start + step, length))
        block = like.update(shape=(like.shape[0] // length * len(own), *like.shape[1:]))
        values = _place_block(block, _of_each_shard(read, 0, length, own, like.dtype), columns)
        whole = _updater(like.sharding)(whole, values, np.int32(start)).block_until_ready()
    return whole


def _of_each_shard(read: Read, axis: int, length: int, own: range, dtype: Any) -> Read:
    """Read an array that has the indices `own` of each shard along `axis`. Those past a shard's `length` are zero."""

    def read_part(box: Box) -> np.ndarray:
        number, offset = divmod(box[axis].start, len(own))
        wanted = range(number * length, (number + 1) * length)[own.start + offset :][: len(box[axis])]
        if not wanted:
            return np.zeros([*map(len, box)], dtype)
        values = read((*box[:axis], wanted, *box[axis + 1 :]))
        padding = [(0, len(indices) - size) for indices, size in zip(box, values.shape, strict=True)]
        return np.pad(values, padding) if len(wanted) < len(box[axis]) else values

    return read_part


def _place_block(like: jax.ShapeDtypeStruct, read: Read, columns: int | None) -> jax.Array:
    shard = like.sharding.shard_shape(like.shape)
    if columns is None or shard[columns] == like.shape[columns]:
        return _from_shards(like.shape, like.sharding, read)
    readers = like.shape[columns] // shard[columns]
    # Share out the axis that needs least padding. Among equals, the first gives the fewest and longest reads.
    others = [axis for axis in range(like.ndim) if axis != columns]
    rows = min(others, key=lambda axis: -shard[axis] % readers / shard[axis])
    length = shard[rows]
    padded = length + -length % readers
    shape = *like.shape[:rows], like.shape[rows] // length * padded, *like.shape[rows + 1 :]
    by_rows, exchange = _exchange(like.sharding, like.ndim, rows, columns, length)
    shares = _from_shards(shape, by_rows, _of_each_shard(read, rows, length, range(padded), like.dtype))
    return exchange(shares).block_until_ready()


@functools.lru_cache(maxsize=64)
def _updater(sharding: NamedSharding) -> Callable[..., jax.Array]:
    """Return a function that writes a block into each shard of an array in place, from an index of the first axis."""
    update, spec = functools.partial(lax.dynamic_update_slice_in_dim, axis=0), sharding.spec
    mapped = jax.shard_map(
        update, mesh=sharding.mesh, in_specs=(spec, spec, PartitionSpec()), out_specs=spec, check_vma=False
    )
    return jax.jit(mapped, out_shardings=sharding, donate_argnums=0)


@functools.lru_cache(maxsize=64)
def _exchange(
    sharding: NamedSharding, ndim: int, rows: int, columns: int, length: int
) -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """Return a sharding that splits `rows` in place of `columns`, and a function that leads from it to `sharding`.

    The all-to-all is written out, since XLA may change a sharding by putting the whole array on each device.
    """
    spec = [(each,) if isinstance(each, str) else tuple(each or ()) for each in sharding.spec]
    spec += [()] * (ndim - len(spec))
    among = spec[columns]
    spec[rows] += among
    spec[columns] = ()
    by_rows = PartitionSpec(*(each or None for each in spec))

    def exchange(share: jax.Array) -> jax.Array:
        return lax.slice_in_dim(lax.all_to_all(share, among, columns, rows, tiled=True), 0, length, axis=rows)

    mapped = jax.shard_map(exchange, mesh=sharding.mesh, in_specs=by_rows, out_specs=sharding.spec, check_vma=False)
    return NamedSharding(sharding.mesh, by_rows), jax.jit(mapped, out_shardings=sharding)


def _from_shards(shape: tuple[int, ...], sharding: Any, read: Read) -> jax.Array:
    """Read each shard of this host once, and wait until it is on its devices before reading the next."""
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders[tuple(range(size)[each] for size, each in zip(shape, index, strict=True))].append(device)
    shards = []
    for box, devices in holders.items():
        shards += jax.block_until_ready(jax.device_put([read(box)] * len(devices), devices))
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)
