"""What the statistics of the layers add to a step's time.

The cost is smaller than the noise between processes, so steps with and without them take turns in one.
"""

import json
import math
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np

from benchmarks.training.with_stepstone import model_of
from infra import ResourceConfig
from steps import Mixture, TrainConfig, TrainerConfig
from steps.core.mesh.hosts import start_jax
from steps.training.config import update_rule_of


def main() -> None:
    shape = SimpleNamespace(**json.loads(sys.argv[1]))
    start_jax(ResourceConfig())
    import jax

    from steps.core.batches.inputs import to_batch
    from steps.core.loop.layer_figures import LayerFigures
    from steps.core.update.trainer import Trainer

    def trainer_with(settings: TrainerConfig) -> Trainer:
        sizes = {"steps": 10_000, "batch_size": shape.batch}
        config = TrainConfig(model=model_of(shape), data=Mixture(components={}), trainer=settings, **sizes)
        return Trainer(update_rule_of(config))

    plain, usual = trainer_with(TrainerConfig(layer_statistics=False)), trainer_with(TrainerConfig())
    kinds = {"without": (plain, []), "between": (usual, []), "measured": (usual, [1])}
    rows = np.random.default_rng(0).integers(1, shape.vocab, (shape.batch, shape.seq + 1))
    batch = plain.model.place(to_batch(list(rows), shape.seq, [0] * shape.batch), shape.batch)
    state, layers, rng = plain.initial_state(), LayerFigures(usual.model.transformer), np.random.default_rng(0)
    seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
    for _ in range(shape.warmup + shape.steps):
        for kind in rng.permutation(list(kinds)):
            (trainer, measured), began = kinds[kind], time.perf_counter()
            state, metrics = jax.block_until_ready(trainer.dispatch(state, batch, range(1, 2), measured))
            layers.of(jax.device_get(metrics), is_measured=bool(measured))
            seconds[kind].append(time.perf_counter() - began)
    without, between, measured_steps = (np.array(each[shape.warmup :]) for each in seconds.values())
    interval = TrainerConfig().steps_per_measurement(10_000) or 1
    found = {"between measurements": _mean_ratio(between / without), "measured": _mean_ratio(measured_steps / without)}
    (usual_ratio, usual_error), (rare_ratio, rare_error) = found.values()
    share = 1 / interval
    error = math.hypot((1 - share) * usual_error, share * rare_error)
    print(json.dumps(found | {"at the default cadence": ((1 - share) * usual_ratio + share * rare_ratio, error)}))


def _mean_ratio(ratios: np.ndarray) -> tuple[float, float]:
    """Return the geometric mean, and its standard error."""
    mean = statistics.geometric_mean(ratios)
    return mean, mean * statistics.stdev(np.log(ratios)) / math.sqrt(len(ratios))


if __name__ == "__main__":
    main()
