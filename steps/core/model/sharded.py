"""A model on a mesh of devices, which scores tokens. Training, evaluation and sampling all build on it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from infra import InputError
from steps.config.mesh import MeshShape
from steps.config.precision import Precision
from steps.core import axes
from steps.core.axes import Param
from steps.core.batches.inputs import FIRST_CONVERSATION, Batch
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh.overlap import overlap_options
from steps.core.model import loss
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.planner.estimate import Estimate
from steps.planner.run_layout import mesh_of, padded_vocab_of


class ShardedModel:
    """A transformer and its weights, sharded over a mesh.

    The weights are abstract at first, and give only shapes, types and shardings. `with_weights` supplies real ones.

    Attributes:
        micro_batch_size: How many sequences one device takes at once.
        step: The training step that made the weights, which a user's own parts can read.
        padded_vocab: The number of rows in the embedding and output tables, padded to divide over the tensor axis.
    """

    def __init__(
        self, transformer: Transformer, shape: MeshShape, devices: list[Any], padded_vocab: int, micro_batch_size: int
    ) -> None:
        self.transformer, self.config = transformer, transformer.config
        self.shape, self.mesh = shape, axes.build_mesh(shape, devices)
        self.padded_vocab, self.micro_batch_size = padded_vocab, micro_batch_size
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(axes.BATCH_AXES))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.weight_specs: Weights = jax.tree.map(lambda each: self.sharding_of(each).spec, transformer.params)
        self.weights: Weights = jax.tree.map(self._abstract_weight, transformer.params)
        if transformer.adapter:  # It is small, so it is always float32.
            wide = jax.tree.map(lambda each: each.update(dtype=jnp.float32), self.weights.adapter)
            self.weights = replace(self.weights, adapter=wide)
        self._devices = devices
        self.step = np.int32(0)
        self._log_probabilities = self._scorer(transformer)
        self._log_probabilities_apart = self._scorer(transformer.with_changes(has_conversations=True))
        self._has_conversations = jax.jit(
            lambda segments: jnp.any(segments >= FIRST_CONVERSATION), out_shardings=self.replicated
        )
        self._weighted_sum = jax.jit(lambda values, weights: jnp.sum(values * weights), out_shardings=self.replicated)

    @classmethod
    def laid_out(cls, transformer: Transformer, estimate: Estimate, devices: list[Any]) -> Self:
        """Place a model as the planner has chosen."""
        return cls(transformer, mesh_of(estimate), devices, padded_vocab_of(estimate), estimate.layout.micro_batch)

    @property
    def sequences_at_once(self) -> int:
        """The size of a batch that is known to fit, and to divide over the mesh."""
        return self.micro_batch_size * self.shape.batch_shards

    def sharding_of(self, declared: Param) -> NamedSharding:
        return NamedSharding(self.mesh, declared.spec_on(self.mesh.shape))

    def with_weights(self, weights: Weights, step: int = 0) -> Self:
        """Return a copy of the model with these weights. The copy shares the compiled functions."""
        model = copy.copy(self)
        model.weights, model.step = weights, np.int32(step)
        return model

    def beside(self, transformer: Transformer, vocab_multiple: int) -> Self:
        """Lay another model out on the same mesh."""
        unit = vocab_multiple * self.shape.tensor
        padded_vocab = -(-transformer.config.vocab_size // unit) * unit
        return type(self)(transformer, self.shape, self._devices, padded_vocab, self.micro_batch_size)

    def in_float32(self, micro_batch_size: int, **changes: Any) -> Self:
        """Return the same weights on the same mesh, computing in float32 with the portable kernels."""
        exact: dict[str, Any] = {
            "precision": Precision.parse("float32"),
            "kernels": KernelSet(self.transformer.platform),
        }
        transformer = self.transformer.with_changes(recompute="none", **exact, **changes)
        model = type(self)(transformer, self.shape, self._devices, self.padded_vocab, micro_batch_size)
        return model.with_weights(self.weights, int(self.step))

    def with_whole_rows(self) -> Self:
        """Lay the model out on the same devices with no context axis. The result has no weights."""
        shape = self.shape._replace(fsdp=self.shape.fsdp * self.shape.context, context=1)
        return type(self)(self.transformer, shape, self._devices, self.padded_vocab, self.micro_batch_size)

    def log_probabilities(self, batch: Batch) -> Float[Array, "batch seq"]:
        """The log-probability of each target, sharded like the batch. It is compiled once for each shape of batch."""
        is_masked = self.config.mask_documents or self.transformer.has_conversations
        if not is_masked and self._has_conversations(batch.segments):
            return self._log_probabilities_apart(self.weights, self.step, batch)
        return self._log_probabilities(self.weights, self.step, batch)

    def nats(self, batch: Batch) -> float:
        """The cross-entropy of a batch, summed over its scored tokens. Every host gets the same number."""
        return -float(self._weighted_sum(self.log_probabilities(batch), batch.scored))

    def check_ids(self, ids: Sequence[int]) -> None:
        if max(ids) >= (vocab_size := self.config.vocab_size):
            raise InputError(
                f"the model has {vocab_size:,} token ids, and the tokenizer gave {max(ids):,}; use its own"
            )

    def padded_length(self, tokens: int, shortest: int) -> int:
        """Round up to a power of two within the context, so that texts of all lengths need only a few compilations."""
        return min(max(1 << (tokens - 1).bit_length(), shortest), self.config.max_seq_len)

    def local_rows(self, batch_size: int) -> list[int]:
        """The rows of a batch that this host's devices hold."""
        slices = self.batch_sharding.addressable_devices_indices_map((batch_size, 1)).values()
        return sorted({row for index in slices if index for row in range(*index[0].indices(batch_size))})

    def place(self, local: Batch, batch_size: int) -> Batch:
        """Put this host's `local_rows` of a batch on its devices."""
        shape = batch_size, local.tokens.shape[1]
        return jax.tree.map(
            lambda part: jax.make_array_from_process_local_data(self.batch_sharding, part, shape), local
        )

    def on_devices(
        self, function: Callable[..., Any], in_specs: list[Any], out_specs: Any, weight_specs: Any = None
    ) -> Callable[..., Any]:
        """Wrap `function(weights, ...)` to run on each device's shard. `in_specs` are for the other arguments."""
        # An accelerator would otherwise multiply float32 in fewer bits.
        matmul_precision = "highest" if self.transformer.precision.compute == "float32" else "default"

        def local(*arguments: Any) -> Any:
            with jax.default_matmul_precision(matmul_precision):
                return function(*arguments)

        all_specs = weight_specs or self.weight_specs, *in_specs
        return jax.shard_map(local, mesh=self.mesh, in_specs=all_specs, out_specs=out_specs, check_vma=False)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Compile with all float16 rounding kept. XLA would skip some, and float16 would seem to have more range."""
        exact = {"xla_allow_excess_precision": False} if "float16" in self.transformer.precision else {}
        return jax.jit(function, compiler_options=overlap_options(self.mesh) | exact, **options)

    def _scorer(self, transformer: Transformer) -> Any:
        by_row = self.batch_sharding.spec
        return self.jit(
            self.on_devices(partial(loss.log_probabilities, transformer), [PartitionSpec(), by_row], by_row)
        )

    def _abstract_weight(self, declared: Param) -> jax.ShapeDtypeStruct:
        padding = declared.padding(self.padded_vocab)
        shape = tuple(size + extra for size, (_, extra) in zip(declared.shape, padding, strict=True))
        sharding = self.sharding_of(declared)
        return jax.ShapeDtypeStruct(shape, declared.stored_as(self.transformer.precision.params), sharding=sharding)


def random_weights(model: ShardedModel, seed: Any) -> Weights:
    """Draw the weights of a model, without any adapter. The seed is an argument, so that trials share the program."""
    transformer = model.transformer

    def draw(seed: Any) -> Weights:
        key, dtype = jax.random.key(seed), transformer.precision.params
        return axes.initialise(transformer.parts.params, key, model.config, model.padded_vocab, dtype)

    shardings = jax.tree.map(lambda weight: weight.sharding, replace(model.weights, adapter=None))
    return jax.jit(draw, out_shardings=shardings)(np.uint32(seed))
