"""The training runs of an experiment: their curves, how they differ, and the sweeps among them."""

import contextlib
import functools
import os
import re
from collections.abc import Collection
from typing import Any

from executor.identity.texts import decode
from executor.records.layout import path_of
from executor.records.state import StepSpec
from infra import InputError
from infra.storage import read_each
from steps.formats.metrics_file import read_lines
from steps.formats.run_result import read_result
from steps.formats.spikes_file import Spike, branch_around, describe_spikes, spikes_to_show
from steps.formats.tokens.cache_description import read_description
from steps.report.curves import thin, thin_layers

Arm = dict[str, Any]

_MOST_NUMBERS_ON_PAGE = 600_000
_MOST_NUMBERS_IN_HEAT_MAPS = 300_000
_MOST_HEAT_MAPS = 20  # Runs that have spiked come first.
_MOST_MARKS = 30  # Of spikes on one run's curves.
# The inputs of a step that is not a search count as a sweep only if a field has at least this many values.
_FEWEST_SWEEP_VALUES = 3


def read_arms(prefix: str, steps: list[dict[str, Any]], specs: dict[str, StepSpec]) -> list[Arm]:
    """Read the training runs that have begun.

    Runs that differ only in their seed share a `group`, and runs whose held-out scores compare share a `text`.
    """
    runs = [step for step in steps if step["key"] in specs and "flops" in step["work"].get("training", {})]
    folders = [path_of(prefix, step["key"]) for step in runs]
    spikes = read_each(spikes_to_show, folders)
    mapped = sorted(folders, key=lambda folder: not spikes[folder])[:_MOST_HEAT_MAPS]

    def read_curves(folder: str) -> dict[str, Any]:
        data, steps = read_lines(folder), [spike.step for spike in spikes[folder][-_MOST_MARKS:]]
        layers = thin_layers(data, _MOST_NUMBERS_IN_HEAT_MAPS // len(mapped), steps) if folder in mapped else {}
        return thin(data, _MOST_NUMBERS_ON_PAGE // len(runs)) | {"layers": layers}

    curves = read_each(read_curves, folders)
    configs = _differing_fields([specs[step["key"]].identity | specs[step["key"]].recorded for step in runs])
    groups: dict[Any, int] = {}
    texts: dict[Any, int] = {}
    arms, tokenizer_of = [], functools.cache(functools.partial(_tokenizer_of, prefix))
    for step, label, folder, config in zip(runs, _labels(runs), folders, configs, strict=True):
        group = groups.setdefault((re.sub(r"-seed\d+$", "", step["name"]), *_without_seed(config).items()), len(groups))
        about = {"key": step["key"], "label": label, "state": step["state"], "group": group, "config": config}
        about["is_stale"] = bool(step["drift"] or step["stale_input"])
        about["spikes"] = _describe_spikes(step, spikes[folder])
        tokenizer = next(filter(None, map(tokenizer_of, [step["key"], *_data_inputs(specs[step["key"]])])), None)
        arms.append(about | {"size": step["work"]["training"], "tokenizer": tokenizer} | curves[folder])
        arms[-1]["text"] = texts.setdefault(_held_out_text(specs[step["key"]]), len(texts))
    return arms


def _describe_spikes(step: dict[str, Any], spikes: list[Spike]) -> dict[str, Any] | None:
    if not spikes:
        return None
    return {
        "marks": [{"step": each.step, "layer": each.layer, "figure": each.figure} for each in spikes[-_MOST_MARKS:]],
        "lines": list(describe_spikes(spikes)),
        "branch": branch_around(step["name"], spikes, is_finished=step["state"] in ("done", "cached", "diverged")),
    }


def _held_out_text(spec: StepSpec) -> tuple[Any, ...]:
    """Return a value that is equal for runs that are scored on the same held-out tokens."""
    fields = spec.identity | spec.recorded
    sets = sorted((field, text) for field, text in fields.items() if field.startswith("data.validation"))
    batches, size = (fields.get(f"eval.{name}", "") for name in ("max_eval_batches", "eval_batch_size"))
    if not batches.isdigit():
        return (*sets,)
    sequences = int(batches) * int(size if size.isdigit() else fields.get("batch_size", 0))
    return *sets, sequences, fields.get("model.max_seq_len"), fields.get("overlap")


def _data_inputs(spec: StepSpec) -> list[str]:
    values = (decode(text) for field, text in spec.identity.items() if field.startswith("data."))
    return [value for kind, value in values if kind == "input"]


def _tokenizer_of(prefix: str, key: str) -> str | None:
    """Return the digest of the tokenizer of a finished run or a token cache."""
    with contextlib.suppress(InputError):
        if result := read_result(path_of(prefix, key)):
            return result.tokenizer_digest
        if description := read_description(path_of(prefix, key)):
            return description.vocabulary.tokenizer_digest
    return None


def find_sweeps(steps: list[dict[str, Any]], arms: list[Arm]) -> list[dict[str, Any]]:
    """Find the steps whose inputs are runs with different configs.

    Each sweep names the field with the most distinct values, and gives each run's value of that field.
    """
    by_key, sweeps = {arm["key"]: arm for arm in arms}, []
    inputs_of = {step["key"]: step["inputs"] for step in steps}
    for step in steps:
        keys = step["inputs"]
        if "scores" in step:  # The search may have been given the steps that scored the runs.
            keys = [run for key in keys for run in ([key] if key in by_key else inputs_of.get(key, []))]
        trials = [by_key[key] for key in dict.fromkeys(keys) if key in by_key]
        configs = _differing_fields([_without_seed(arm["config"]) for arm in trials])
        values = {field: {config[field] for config in configs} for field in (configs[0] if configs else ())}
        numeric = [field for field in values if all(map(_is_number, values[field]))]
        field = max(numeric or values, key=lambda field: (len(values[field]), field != "steps"), default=None)
        if field is None or ("search" not in step and (not numeric or len(values[field]) < _FEWEST_SWEEP_VALUES)):
            continue
        points = [
            {
                "key": arm["key"],
                "value": float(config[field]) if numeric else config[field],
                "series": ", ".join(
                    f"{name.rpartition('.')[2]}={text}" for name, text in config.items() if name != field
                ),
            }
            for arm, config in zip(trials, configs, strict=True)
        ]
        about = {"name": step["name"], "field": field, "winner": step.get("search", {}).get("winner")}
        is_scored = any(arm["key"] in step.get("scores", ()) for arm in trials)
        if not is_scored and len({arm["text"] for arm in trials}) > 1:
            continue  # The runs' own scores do not compare, and the step's summary has those that do.
        sweeps.append(
            about | {"points": points} | ({"metric": step["metric"], "scores": step["scores"]} if is_scored else {})
        )
    return sweeps


def _differing_fields(configs: list[dict[str, str]]) -> list[dict[str, str]]:
    fields = sorted({field for config in configs for field in config})
    kept = [field for field in fields if len({config.get(field) for config in configs}) > 1]
    return [{field: _readable(config.get(field, "–")) for field in kept} for config in configs]


def _readable(text: str) -> str:
    kind, value = decode(text)
    return value if kind in ("string", "input") else text


def _without_seed(config: dict[str, str]) -> dict[str, str]:
    return {field: text for field, text in config.items() if field != "seed"}


def _is_number(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return abs(float(text)) < float("inf")
    return False


def _labels(runs: Collection[dict[str, Any]]) -> list[str]:
    """Label the runs by name, without the folders that all share. If two runs have the same name, use their keys."""
    names = [step["name"] for step in runs]
    names = names if len(set(names)) == len(names) else [step["key"] for step in runs]
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (rfind cuts it back to a whole folder)
    return [name[shared:] for name in names]
