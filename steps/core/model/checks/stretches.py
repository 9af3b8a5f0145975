"""Check that a user's own parts give the same results when the context axis gives each device a stretch of a row."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infra import InputError
from steps.core.batches.inputs import Batch
from steps.core.model.checks.noisy_models import TOLERANCE, model_to_try, placed, random_batch, scores_of, with_noise
from steps.core.model.loss import loss_and_gradients
from steps.core.model.sharded import ShardedModel

_REMEDY = (
    "mix tokens through context.attend, context.shift or context.whole_rows, take places from context.positions, and "
    "leave means over the sequence to the hooks; or train without mesh.context"
)


def check_stretches(trained: ShardedModel, step: int) -> None:
    """Raise an `InputError` if splitting rows changes a score, a loss or a report. All hosts call this together."""
    if trained.shape.context == 1 or not trained.config.has_own_block:
        return
    name, mesh = type(trained.config).__name__, f"mesh.context={trained.shape.context}"
    if not (noisy := model_to_try(trained.with_whole_rows(), step, trained.shape.context)):
        raise InputError(f"{name} cannot be checked for {mesh}, as noisy weights give no finite loss; drop that axis")
    split = with_noise(trained.in_float32(noisy.model.micro_batch_size * trained.shape.context), noisy.signed, step)
    of_whole, of_split = _Results(noisy.model), _Results(split)

    def differs(batch: Batch) -> bool:
        expected = of_whole(batch)
        try:
            found = of_split(batch)
        except InputError:
            raise
        except Exception as error:  # This is the user's code, which has just worked on whole rows.
            problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
            raise InputError(f"the parts of {name} fail on {mesh} ({problem}); {_REMEDY}") from None
        return not all(map(_are_close, found, expected))

    # Rounding can tip a close choice of experts, so a difference must show in each of several trials.
    if all(differs(random_batch(trained.config, noisy.seq, seed)) for seed in range(3)):
        raise InputError(f"the parts of {name} give other results on {mesh}, which splits each row; {_REMEDY}")


class _Results:
    """Gives a batch's scores, all that a training step reports of it, and the norms of its gradients."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        train = partial(loss_and_gradients, model.transformer, z_loss_weight=0, micro_batch_size=model.micro_batch_size)

        def report(weights: Any, batch: Batch, step: Any) -> Any:
            return train(weights, batch, jnp.float32(1), jax.random.key(0), None, step)

        whole, trained_specs = PartitionSpec(), model.weight_specs.adapter or model.weight_specs
        on_devices = model.on_devices(report, [model.batch_sharding.spec, whole], (whole, trained_specs))

        def summarise(*arguments: Any) -> Any:
            losses, gradients = on_devices(*arguments)
            return losses, jnp.stack([jnp.linalg.norm(each) for each in jax.tree.leaves(gradients)])

        self._report = model.jit(summarise, out_shardings=model.replicated)

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        reported = self._report(self._model.weights, placed(self._model, batch), self._model.step)
        return [scores_of(self._model, batch), *map(np.asarray, jax.tree.leaves(reported))]


def _are_close(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    return np.allclose(found, expected, rtol=0, atol=TOLERANCE * max(np.max(np.abs(expected), initial=0), 0.01))
