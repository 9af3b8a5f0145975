"""Share the reading that checksums take among the hosts of a gang, so that no host reads all the files."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from infra.storage import store_for

_WRITER = re.compile(r"\bocdbt\.process_(\d+)/")  # Orbax gives each host a folder of its own.
# A host that fails says so, and JAX notices one that dies. So this need only exceed the slowest reading.
_PATIENCE_MILLISECONDS = 24 * 3600 * 1000


def checksums_among(devices: Collection[Any], folder: str, names: Sequence[str]) -> dict[str, str]:
    """Like a store's `checksums`. All hosts of `devices` must call this together, in their main threads."""
    store = store_for(folder)
    if not names or len({device.process_index for device in devices}) == 1:
        return store.checksums(folder, names)
    ordered = sorted(names)
    own = store.checksums(folder, ordered[jax.process_index() :: jax.process_count()])
    numbers = np.array([(name in own, int(own.get(name, "0"), 16)) for name in ordered], np.uint32)
    found = np.asarray(multihost_utils.process_allgather(numbers)).max(axis=0)
    return {name: f"{number:08x}" for name, (exists, number) in zip(ordered, found.tolist(), strict=True) if exists}


def checksums_for_first_host(folder: str) -> dict[str, str]:
    """Let each host make a share of a new checkpoint's files durable, and send their checksums to the first host.

    The other hosts get nothing, and do not wait. The checksums travel through JAX's coordinator, since this runs in
    the background, where a collective on the devices would race with those of training.
    """
    client, host, hosts = distributed.global_state.client, jax.process_index(), jax.process_count()
    if host > 0:
        assert client
        report: dict[str, Any] = {}
        try:
            report["checksums"] = _checksums_of_share(folder, host, hosts)
        except Exception as error:
            report["error"] = str(error)
            raise
        finally:
            client.key_value_set(_key_for(folder, host), json.dumps(report))
        return {}
    found = _checksums_of_share(folder, host, hosts)
    for other in range(1, hosts):
        assert client
        report = json.loads(client.blocking_key_value_get(_key_for(folder, other), _PATIENCE_MILLISECONDS))
        client.key_value_delete(_key_for(folder, other))
        if "error" in report:
            raise OSError(f"host {other} cannot check its share of {folder}: {report['error']}")
        found |= report["checksums"]
    return found


def shares_of(sizes: Mapping[str, int], hosts: int) -> list[list[str]]:
    """Share files out evenly. A file goes to its writer, which may have it cached, until that host has enough."""
    shares: list[list[str]] = [[] for _ in range(hosts)]
    loads, enough = [0] * hosts, sum(sizes.values()) / hosts
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        host = int(writer[1]) if (writer := _WRITER.search(name)) else hosts
        if host >= hosts or loads[host] + sizes[name] / 2 > enough:
            host = loads.index(min(loads))
        shares[host].append(name)
        loads[host] += sizes[name]
    return shares


def _checksums_of_share(folder: str, host: int, hosts: int) -> dict[str, str]:
    store = store_for(folder)
    share = shares_of(store.sizes(folder), hosts)[host]
    store.flush(folder, share)
    return store.checksums(folder, share)


def _key_for(folder: str, host: int) -> str:
    return f"stepstone/checksums/{host}/{folder.encode().hex()}"
