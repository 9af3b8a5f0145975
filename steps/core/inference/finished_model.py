"""Load the weights of a finished run or of a Hugging Face model."""

import jax

from steps.config.mesh import MeshConfig, MeshShape
from steps.config.model.settings import ModelConfig, model_from_json
from steps.config.precision import Precision
from steps.core.kernels.checks import checked_kernels
from steps.core.loop.stored_weights import load_stored
from steps.core.mesh.devices import hardware_of
from steps.core.model.parts import kernel_uses
from steps.core.model.sharded import ShardedModel
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.model_families import read_config
from steps.formats.run_result import read_result
from steps.planner.run_layout import scoring_layout


def model_on_one_device(
    folder: str, *, average: bool = False, config: ModelConfig | None = None, step: int | None = None
) -> ShardedModel:
    """Load a model onto one device, in float32.

    `average` takes the moving average of a run's weights, and `step` an earlier checkpoint. Without `config`, the one
    in the folder is used. A run with a block of its own needs `config`.
    """
    result = read_result(folder)
    assert config or not (result and result.has_own_block)
    config = config or (model_from_json(result.model_fields) if result else read_config(folder))
    return with_stored_weights(empty_on_one_device(config), folder, average=average, step=step)


def checkpoint_on_one_device(checkpoint: str, config: ModelConfig, step: int) -> ShardedModel:
    """Load a checkpoint of a run that has no adapter. The run need not have finished."""
    from steps.core.loop.checkpoints import load

    model = empty_on_one_device(config)
    return model.with_weights(load(checkpoint, {"weights": model.weights})["weights"], step)


def empty_on_one_device(config: ModelConfig) -> ShardedModel:
    """Lay a model out on one device, in float32. Its weights are not loaded yet."""
    device = jax.local_devices()[0]
    kernels = checked_kernels(kernel_uses(config), "float32", [device])
    transformer = Transformer(config, Precision.parse("float32"), kernels)
    return ShardedModel(transformer, MeshShape(1, 1, 1, 1), [device], config.vocab_size, micro_batch_size=1)


def model_for_scoring(config: ModelConfig, precision: Precision, preferred: MeshConfig) -> ShardedModel:
    """Lay a model out over all devices, whatever hardware it was trained on. Its weights are not loaded yet."""
    devices = jax.devices()
    estimate = scoring_layout(config, precision, hardware_of(devices), len(devices), preferred)
    kernels = checked_kernels(kernel_uses(config, estimate.layout.tp), precision.compute, devices)
    return ShardedModel.laid_out(Transformer(config, precision, kernels), estimate, devices)


def with_stored_weights(
    model: ShardedModel, folder: str, *, average: bool = False, step: int | None = None
) -> ShardedModel:
    """Load a Hugging Face model, or a run's checkpoint at `step`, onto any mesh. By default that is its last."""
    weights, result = load_stored(folder, model, average=average, step=step), read_result(folder)
    return model.with_weights(weights, 0 if result is None else result.step if step is None else step)
