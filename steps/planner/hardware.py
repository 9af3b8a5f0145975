"""How fast a device is in practice, and what connects it to others."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from infra import IdentityConfig, InputError, added_field, machine
from infra.errors import require_choice, require_format, require_int, require_number, require_type, suggest
from infra.hardware import ACCELERATORS, TPU_SLICES, Accelerator
from infra.text import read_text
from infra.typed_json import parse_object

FORMAT = 1
GIB = 2**30


class Link(NamedTuple):
    """The bandwidth and latency that a device gets in a collective among up to `devices` neighbours."""

    devices: int
    bytes_per_second: float
    seconds: float  # The latency of starting a collective.
    seconds_per_peer: float


@dataclass(frozen=True, kw_only=True)
class Hardware(IdentityConfig):
    """The memory, speeds and links of one kind of device.

    An efficiency is the share of `flops_per_second` that is reached under sustained load. Attention's efficiencies
    count only the FLOPs of its causal half.
    """

    name: str
    kind: str = "gpu"
    memory_bytes: int
    flops_per_second: float  # The peak rate with 16-bit floats.
    float32_slowdown: float = 1.0
    matmul_efficiency: float
    attention_forward_efficiency: float
    attention_backward_efficiency: float
    memory_bytes_per_second: float  # The bandwidth that a streaming kernel achieves.
    kernel_seconds: float  # The fixed cost of a kernel, however small.
    links: tuple[Link, ...]  # The nearest link comes first. The last spans a node, or a TPU slice.
    network_bytes_per_second: float  # Each device's share of its node's network bandwidth.
    torus_axes: int = added_field(0)  # For a TPU, whose link is then one ring of the torus.

    @property
    def devices_per_node(self) -> int:
        return self.links[-1].devices

    @property
    def multiplies_float8(self) -> bool:
        """Whether it has FP8 units, which are twice as fast. Of the GPUs, those from the H100 on have them."""
        return self.kind == "gpu" and self.flops_per_second > 2 * ACCELERATORS["A100"].flops_per_second

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT, **asdict(self), "links": [link._asdict() for link in self.links]}, indent=1
        )


# From the microbenchmarks of SimuMax 1.2 (Moore Threads, Apache-2.0). Each efficiency is that of the longest kernels:
# short ones run faster alone than in training, where the chip is at its power limit throughout.
_B200 = Hardware(
    name="b200",
    memory_bytes=ACCELERATORS["B200"].memory_bytes,
    flops_per_second=2250e12,
    float32_slowdown=15,
    matmul_efficiency=0.48,
    attention_forward_efficiency=0.5,
    attention_backward_efficiency=0.415,
    memory_bytes_per_second=0.666 * 8000 * GIB,
    kernel_seconds=30e-6,
    links=(Link(8, 0.673 * 900 * GIB, 24e-6, 8.6e-6),),
    network_bytes_per_second=200 * GIB / 8,
)
_A100_PCIE = Hardware(
    name="a100-pcie",
    memory_bytes=80 * GIB,
    flops_per_second=312e12,
    float32_slowdown=13,
    matmul_efficiency=0.75,
    attention_forward_efficiency=0.58,
    attention_backward_efficiency=0.5,
    memory_bytes_per_second=0.91 * 1600 * GIB,
    kernel_seconds=40e-6,
    links=(Link(4, 0.68 * 30 * GIB, 10e-6, 20e-6), Link(8, 0.41 * 30 * GIB, 10e-6, 10e-6)),
    network_bytes_per_second=0.6 * 25 * GIB / 8,
)
_ONE_SLICE = 2**20


# Each chip's share of its host's network, in bytes a second (Austin et al., How to Scale Your Model).
_BETWEEN_SLICES = {"v4": 6.25e9, "v5e": 3.125e9, "v5p": 6.25e9, "v6e": 12.5e9}


def _gpu(chip: Accelerator) -> Hardware:
    """Describe a GPU by its peak figures and the shares of them that training reaches.

    A Hopper runs at its power limit, and its attention is costed as FlashAttention-2.
    """
    is_hopper = chip.name.startswith("H")
    return Hardware(
        name=chip.name.lower(),
        memory_bytes=chip.memory_bytes,
        flops_per_second=chip.flops_per_second,
        float32_slowdown=13,
        matmul_efficiency=0.6 if is_hopper else 0.75,
        attention_forward_efficiency=0.33 if is_hopper else 0.55,
        attention_backward_efficiency=0.3 if is_hopper else 0.45,
        memory_bytes_per_second=(0.666 if is_hopper else 0.8) * chip.memory_bytes_per_second,
        kernel_seconds=30e-6,
        links=(Link(8, 0.72 * chip.link_bytes_per_second, 24e-6, 8.6e-6),),
        network_bytes_per_second=25e9,
    )


def _tpu(chip: Accelerator) -> Hardware:
    """Describe a TPU by its peak figures and the shares of them that MaxText reaches."""
    return Hardware(
        name=chip.name.lower(),
        kind="tpu",
        memory_bytes=chip.memory_bytes,
        flops_per_second=chip.flops_per_second,
        float32_slowdown=6,
        matmul_efficiency=0.88,
        attention_forward_efficiency=0.4,
        attention_backward_efficiency=0.3,
        memory_bytes_per_second=0.8 * chip.memory_bytes_per_second,
        kernel_seconds=2e-6,
        links=(Link(_ONE_SLICE, 0.8 * 2 * chip.link_bytes_per_second, 5e-6, 1e-6),),  # A ring runs both ways.
        network_bytes_per_second=0.5 * _BETWEEN_SLICES[chip.name],
        torus_axes=chip.links // 2,
    )


_FROM_PEAKS = [(_tpu if chip.kind == "tpu" else _gpu)(chip) for chip in ACCELERATORS.values()]
CATALOGUE = {each.name: each for each in (*_FROM_PEAKS, _B200, _A100_PCIE)}


def typical_cpu() -> Hardware:
    """Describe a CPU as two AVX2 cores, whatever this machine has, so that all hosts choose the same layout."""
    return Hardware(
        name="cpu",
        kind="cpu",
        memory_bytes=machine.memory_bytes(),
        flops_per_second=160e9,
        matmul_efficiency=1.0,
        attention_forward_efficiency=0.3,
        attention_backward_efficiency=0.35,
        memory_bytes_per_second=20e9,
        kernel_seconds=20e-6,
        links=(Link(_ONE_SLICE, 2e9, 50e-6, 20e-6),),
        network_bytes_per_second=1e9,
    )


def in_slices_of(hardware: Hardware, chips: int) -> Hardware:
    return replace(hardware, links=(hardware.links[-1]._replace(devices=chips),))


def find_hardware(name: str) -> Hardware:
    """Find hardware by its name in the catalogue, by a TPU slice's name, or in a file from `stepstone calibrate`."""
    if os.path.isfile(name) or name.lower().endswith(".json"):
        return _read(name)
    if shape := TPU_SLICES.get(name.lower()):
        return in_slices_of(CATALOGUE[shape.generation], shape.chips)
    if name.lower() not in (*CATALOGUE, "cpu"):
        raise InputError(f"there is no hardware {name!r}, and no such file; {suggest(name, [*CATALOGUE, 'cpu'])}")
    return CATALOGUE.get(name.lower()) or typical_cpu()


def _read(file: str) -> Hardware:
    """Read a hardware file. With "like": NAME, it need only give what differs from that entry of the catalogue."""
    text = read_text(file)
    try:
        given = parse_object(text)
        require_int("format", found := given.pop("format", FORMAT))
        require_format("it", found, FORMAT)
        if like := given.pop("like", None):
            require_choice("like", str(like).lower(), CATALOGUE)
        for key in given:
            require_choice("a key", key, [field.name for field in fields(Hardware)])
        if "links" in given:
            require_type("links", given["links"], list)
            given["links"] = tuple(sorted(map(_link_of, given["links"])))
        given.setdefault("name", os.path.splitext(os.path.basename(file))[0])
        missing = [each.name for each in fields(Hardware) if each.default is MISSING and each.name not in given]
        if missing and not like:
            raise InputError(f'the key {missing[0]} is missing; add it, or take the rest from "like": NAME')
        hardware = replace(CATALOGUE[like.lower()], **given) if like else Hardware(**given)
        _check(hardware)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return hardware


def _link_of(given: Any) -> Link:
    require_type("each of the links", given, dict)
    for key in given:
        require_choice("a link's key", key, Link._fields)
    for key in Link._fields:
        if key not in given:
            raise InputError(f"a link lacks the key {key}; add it")
        require_number(f"a link's {key}", given[key])
    return Link(**given)


def _check(hardware: Hardware) -> None:
    require_type("name", hardware.name, str)
    require_choice("kind", hardware.kind, ["cpu", "gpu", "tpu"])
    require_int("the number of links", len(hardware.links))
    require_int("torus_axes", hardware.torus_axes, minimum=0)
    for link in hardware.links:
        require_int("a link's devices", link.devices)
    for part in (vars(hardware), *(link._asdict() for link in hardware.links)):
        for name, value in part.items():
            if name not in ("name", "kind", "links", "torus_axes"):
                require_number(
                    name, value, 0 if "seconds" in name else 1e-9, 1 if "efficiency" in name else float("inf")
                )
