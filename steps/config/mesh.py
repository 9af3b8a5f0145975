"""How a run's devices are arranged."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from infra import InputError, added_field
from infra.errors import require_int
from steps.config.model.settings import ModelConfig


class MeshShape(NamedTuple):
    data: int = 1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp * self.expert


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """The number of devices along each axis. If any axis is given, `expert`, `context` and `tensor` default to 1."""

    data: int | None = None
    fsdp: int | None = None
    expert: int | None = None
    tensor: int | None = None
    context: int | None = added_field(None)  # It splits each sequence, and shards the weights further, as `fsdp` does.
    vocab_multiple: int = 1  # Pad each device's share of the vocabulary to a multiple of this.

    @property
    def given(self) -> dict[str, int]:
        return {axis: size for axis in MeshShape._fields if (size := getattr(self, axis)) is not None}

    @property
    def devices_per_row(self) -> int:
        return (self.context or 1) * (self.tensor or 1)

    def fits(self, devices: int) -> bool:
        """Whether the unset axes can be sized so that the mesh has exactly this many devices."""
        taken = math.prod(self.given.values())
        return taken == devices if self.data and self.fsdp else devices % taken == 0

    def check_model(self, model: ModelConfig) -> None:
        for name, size in {**self.given, "vocab_multiple": self.vocab_multiple}.items():
            require_int(f"mesh.{name}", size)
        if (self.expert or 1) > 1 and not model.num_experts:
            raise InputError(f"mesh.expert is {self.expert}, but the model has no experts; use mesh.fsdp instead")
        for axes, name, size in (
            (["fsdp", "context"], "hidden_dim", model.hidden_dim),
            (["expert"], "num_experts", model.num_experts),
            (["tensor"], "num_kv_heads", model.kv_heads),
            (["tensor"], "delta_net.key_heads", model.delta_net.key_heads if model.delta_net else 0),
            (["tensor"], "intermediate_dim", model.intermediate_dim),
            (["tensor"], "expert_intermediate_dim", model.expert_size),
            (["tensor"], "shared_expert_intermediate_dim", model.shared_expert_intermediate_dim),
            (["context"], "max_seq_len", model.max_seq_len),
            (["context", "tensor"], "num_heads", model.num_heads),
            (["context", "tensor"], "delta_net.value_heads", model.delta_net.value_heads if model.delta_net else 0),
        ):
            split = {axis: self.given[axis] for axis in axes if self.given.get(axis, 1) > 1}
            if size % (ways := math.prod(split.values())):
                names = " × ".join(f"mesh.{axis}={each}" for axis, each in split.items())
                in_all = " in all" * (len(split) > 1)
                fewer = next(each for each in range(min(ways, size), 0, -1) if size % each == 0)
                raise InputError(f"{name} {size} does not divide over {names}; use {fewer}{in_all}")
