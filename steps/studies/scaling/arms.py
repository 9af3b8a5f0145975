"""Check that a ladder's two arms can be compared, and that they still differ once they are scaled."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from executor import InputError, unwrap_versioned_value
from steps.studies.scaling.rules import ScalingRules, scalable
from steps.studies.scaling.size_search import Family
from steps.training.config import TrainConfig
from steps.training.given_runs import require_held_out

_SET_BY_THE_LADDER = {"steps", "run_id", "eval.eval_batch_size"}


def families_of(folder: str, arms: Any, rules: ScalingRules, options: Mapping[str, Any]) -> dict[str, Family]:
    """Return the baseline's family and then the variant's, by their labels."""
    if not isinstance(arms, Mapping) or len(arms) != 2:
        raise InputError(
            f"a ladder takes two configs, as in {{'baseline': old, 'variant': new}}, not {arms!r:.80}; "
            "for more variants, make a ladder for each, with the same runs_in="
        )
    configs = {}
    for label in sorted(arms, key=lambda label: label != "baseline"):
        if not isinstance(label, str) or not re.fullmatch(r"\w[\w.,=+-]*", label):
            raise InputError(f"an arm's label is a part of its runs' names, and {label!r} cannot be; use a plain word")
        configs[label] = scalable(arms[label])
        require_held_out(configs[label], label)
    baseline, _ = configs.values()
    families = {}
    for label, config in configs.items():
        # Both arms must be scored on the same text, also if their batches differ.
        settings = replace(config.eval, eval_batch_size=config.eval.eval_batch_size or baseline.batch_size)
        families[label] = Family(f"{folder}/{label}", replace(config, eval=settings), rules, options)
    return families


def differences(baseline: TrainConfig, variant: TrainConfig) -> set[str]:
    """Return the dotted names of the settings in which the arms differ."""
    return set(_differing("", baseline, variant)) - _SET_BY_THE_LADDER


def _differing(name: str, one: Any, other: Any) -> Iterator[str]:
    one, other = unwrap_versioned_value(one), unwrap_versioned_value(other)
    if one is not other and is_dataclass(one) and type(one) is type(other):
        for field in fields(one):
            inner = f"{name}.{field.name}".removeprefix(".")
            yield from _differing(inner, getattr(one, field.name), getattr(other, field.name))
    elif one != other:
        yield name
