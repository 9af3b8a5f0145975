"""Studies whose runs are not trained, but follow a known law."""

import json
import zlib
from pathlib import Path

import numpy as np

from executor import ExecutorStep, Finished, unwrap_versioned_value
from executor.graph import Graph
from executor.search import DeferredStep, Search, SearchStep
from executor.step import substitute
from steps import TrainConfig
from steps.formats.run_result import read_result
from steps.training.config import update_rule_of


def law(parameters, tokens):
    return 1.5 + 40 / parameters**0.3 + 60 / tokens**0.3


class Study:
    """Stands where the executor would. It runs every step but training, whose results it writes from `law`.

    `penalty` is a function of a run's step that adds to its loss, or returns None if the run diverges.
    """

    def __init__(self, folder, *, speedup=1.0, noise=0.0, changes=lambda name: {}, penalty=lambda step: 0):
        self.penalty = penalty
        self.folder, self.speedup, self.noise, self.changes, self.trained = folder, speedup, noise, changes, {}

    def finish(self, step):
        if isinstance(step, SearchStep):
            return self.finish(self.decision(step).step)
        folder = self.folder / Graph([step], "/prefix").by_step[step].key
        if not folder.exists():
            folder.mkdir(parents=True)
            if isinstance(step.config, TrainConfig):
                self._train(step, folder)
            else:
                step.fn(substitute(step.config, lambda marker: self._path_of(marker, folder)))
        result = read_result(str(folder))
        return Finished(step, str(folder), result.outcome if result else "success")

    def decision(self, step):
        search = Search(step)
        while not search.decision:
            search.resume((lambda each: self.finish(each).step) if isinstance(step, DeferredStep) else self.finish)
        return search.decision

    def last_file(self, name):
        return json.loads(max(self.folder.rglob(name), key=lambda path: path.stat().st_mtime_ns).read_text())

    def findings(self, step, name="verdict.json"):
        folder = Path(self.finish(step).path)
        return json.loads((folder / name).read_text()) | {"summary": (folder / "summary.txt").read_text()}

    def _path_of(self, marker, own_folder):
        return self.finish(marker).path if isinstance(marker, ExecutorStep) else str(own_folder)

    def _train(self, step, folder):
        self.trained[step.name] = config = unwrap_versioned_value(step.config)
        is_variant = "/variant/" in step.name
        size, factor = vars(update_rule_of(config).size), self.speedup**0.5 if is_variant else 1
        loss = law(size["parameters"] * factor, size["tokens"] * factor)
        loss += np.random.default_rng(zlib.crc32(step.name.encode())).normal(0, self.noise)
        loss += (penalty := self.penalty(step)) or 0
        result = {"format": 1, "checkpoint": None, "seed": config.seed, "training": size, "hardware": ["a CPU"]}
        result |= {"outcome": "diverged" if penalty is None else "success", "step": 1, "eval/held/loss": loss}
        result |= {"held_out": {"sequences": 4, "seq_len": 16, "overlap": 0}, "held_out_sets": {}}
        result |= {"eval/loss": loss, "eval/bpb": loss / 2} | self.changes(step.name)
        (folder / "result.json").write_text(json.dumps(result))
        (folder / "metrics.jsonl").write_text(json.dumps({"throughput/flops_per_second": 1e9 if is_variant else 4e9}))
