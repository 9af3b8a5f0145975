"""Record how large each layer's values and gradients are when training starts."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, Hooks, IdentityConfig, InputError, runtime_field, this_output_path
from infra import ResourceConfig
from infra.storage import store_for
from infra.table import columns
from steps.config.loop_settings import EvalConfig
from steps.config.optimizer import AdamConfig
from steps.formats.summary_file import write_summary
from steps.shipped import shipped_step
from steps.training.chat_runs import training_version
from steps.training.config import TrainConfig, resolve
from steps.training.given_runs import after_mixtures, plain_config, require_plain_training
from steps.training.train_step import train_step

FORMAT = 1
_FLOAT16_LIMITS = {"float16: smallest normal": 2.0**-14, "float16: smallest": 2.0**-24}


@dataclass(frozen=True)
class ScalesConfig(IdentityConfig):
    configs: Mapping[str, TrainConfig]
    output_path: str = runtime_field(default=this_output_path())

    def check_config(self) -> None:
        for config in self.configs.values():
            config.check_config()


@after_mixtures
def scales_step(name: str, configs: Mapping[str, TrainConfig], **options: Any) -> ExecutorStep:
    """Make a step that measures each config's initial values and gradients, on a CPU and without training.

    The step writes `scales.json`, a summary, and a figure for the report.
    """
    if not isinstance(configs, Mapping) or not configs:
        raise InputError(f"scales_step takes configs by label, such as {{'unit': config}}, not {configs!r:.80}")

    def first_step_of(config: TrainConfig) -> TrainConfig:
        config = train_step(name, config, resources=ResourceConfig()).config
        require_plain_training(config, "scales_step")
        data = replace(config.data, validation={})
        return replace(config, data=data, steps=config.inherited_steps + 1, optimizer=AdamConfig(), eval=EvalConfig())

    work = ScalesConfig({label: first_step_of(each) for label, each in configs.items()})
    plain = [plain_config(each, "scales_step") for each in work.configs.values()]
    # Before version 3, the layers of a block of one's own were left out.
    version = max(3 if getattr(each.model, "has_own_block", False) else training_version(each) for each in plain)
    return shipped_step(
        name, _measure, work, options, version=version, hooks=Hooks(check_config=ScalesConfig.check_config)
    )


def _measure(config: ScalesConfig) -> None:
    from steps.core.mesh.hosts import start_jax

    start_jax(ResourceConfig())
    from steps.core.probe import measure_magnitudes

    runs = {label: resolve(each) for label, each in sorted(config.configs.items())}
    scales = {label: measure_magnitudes(run.update, run.data, run.start) for label, run in runs.items()}
    files = {
        "scales.json": json.dumps({"format": FORMAT, "scales": scales}, indent=1),
        "scales.plotly.json": json.dumps(_figure(scales)),
    }
    for name, text in files.items():
        store_for(config.output_path).write(f"{config.output_path}/{name}", text.encode())
    write_summary(config.output_path, _table(scales))


def _table(scales: dict[str, Any]) -> list[str]:
    rows = [("at the start", "", "RMS, least to most", "below float16's normal range")]
    for label, kinds in scales.items():
        for kind, places in kinds.items():
            sizes = [each["rms"] for each in places.values() if each["rms"]] or [0]
            share = math.fsum(each["subnormal"] for each in places.values()) / len(places)
            rows.append((label, kind, f"{min(sizes):.2g} to {max(sizes):.2g}", f"{share:.1%}"))
    return columns(rows)


def _figure(scales: dict[str, Any]) -> dict[str, Any]:
    traces = [
        {
            "name": f"{label}: {kind}",
            "x": list(kinds[kind]),
            "y": [each["rms"] for each in kinds[kind].values()],
            "mode": "lines+markers",
            "line": {"dash": dash},
        }
        for label, kinds in scales.items()
        for kind, dash in (("activations", "solid"), ("activation gradients", "dot"))
    ]
    limits = [
        {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": {"color": "gray", "width": 1}}
        | {"label": {"text": text, "textposition": "end", "yanchor": "bottom", "font": {"color": "gray"}}}
        for text, y in _FLOAT16_LIMITS.items()
    ]
    axis = {"type": "log", "title": {"text": "root mean square"}, "exponentformat": "power"}
    title = {"text": "Scale of each layer's output and of its gradient, at the start"}
    return {"data": traces, "layout": {"title": title, "xaxis": {"type": "category"}, "yaxis": axis, "shapes": limits}}
