"""The one place where a `Context` is made: for training, scoring, generation and tracing alike."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from steps.config.model.settings import ModelConfig
from steps.core.blocks.channels.measures import Meter
from steps.core.blocks.channels.memory import Kept, Memory
from steps.core.blocks.channels.reports import Reporter
from steps.core.blocks.channels.shared_values import SharedValues, Store, Wanted
from steps.core.blocks.context import Context, key_for, unwatched
from steps.core.blocks.place import Place
from steps.core.blocks.positions import rotation_at
from steps.core.kernels.attention import attention
from steps.core.kernels.dropout_attention import dropout_attention
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh.split_rows import by_heads, whole_rows


class Contexts:
    """Makes the context of each part in one pass. A trace passes `attend`, which stands in for attention.

    The shared values that the parts ask for are noted in `wanted`.
    """

    def __init__(
        self,
        place: Place,
        configs: Iterable[ModelConfig],
        kernels: KernelSet,
        wanted: Wanted,
        watch: Callable[..., Array] = unwatched,
        attend: Callable[..., Array] | None = None,
    ) -> None:
        self.place = place
        self._wanted = wanted
        self._kernels = kernels
        self._watch = watch
        self._attend = attend
        self._whole_segments = whole_rows(place.segments)
        # Each rotation is computed once, outside the loop over the layers.
        distinct = {_rotation_key(config): config for config in configs}
        self._rotations = {key: rotation_at(place.positions, config) for key, config in distinct.items()}

    def of(self, part: Any, config: ModelConfig, layer: Any, dtype: str, store: Store, past: Kept | None) -> Context:
        """Call this at the level of tracing at which `part` is called."""
        place, memory = self.place, Memory(self.place, past)
        attend = self._attend or self._attention(config, layer, memory)
        report = Reporter(part, place.measuring) if place.targets else None
        if report and place.measuring:
            attend = partial(_attend_and_measure, attend, report.meter, self._whole_segments)
        return Context(
            config=config,
            layer=layer,
            tokens=place.tokens,
            segments=place.segments,
            positions=place.positions,
            step=place.step,
            dtype=dtype,
            token_weights=place.token_weights,
            platform=self._kernels.platform,
            kernels=self._kernels,
            rotation=self._rotations[_rotation_key(config)],
            attend=partial(by_heads, attend, window=config.sliding_window, cap=config.attention_cap),
            watch=self._watch,
            shared_values=SharedValues(store, self._wanted),
            memory=memory,
            report=report,
            targets=place.targets,
            random_keys=place.random_keys,
        )

    def _attention(self, config: ModelConfig, layer: Any, memory: Memory) -> Callable[..., Array]:
        place = self.place
        if place.is_generating:
            return memory.attend
        segments = self._whole_segments if place.has_documents else None
        if place.random_keys is None or not config.attention_dropout:
            return partial(attention, segments=segments, kernels=self._kernels)
        keys = jax.vmap(lambda key: key_for(key, layer, "attention weights"))(place.random_keys)
        return partial(dropout_attention, segments=segments, random_keys=keys, rate=config.attention_dropout)


def _attend_and_measure(
    attend: Callable[..., Array], meter: Meter, segments: Array, query: Array, key: Array, value: Array, **limits: Any
) -> Array:
    meter.add_attention(query, key, segments, window=limits["window"], cap=limits["cap"])
    return attend(query, key, value, **limits)


def _rotation_key(config: ModelConfig) -> tuple[object, ...]:
    return config.rope_theta, config.rope_scaling, config.rope_size
