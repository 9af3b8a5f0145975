"""Check that a ladder's arms can be compared, and that they still differ once they are scaled."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from executor import InputError, unwrap_versioned_value
from executor.identity.comparison import identity_digest
from steps.config.model.settings import ModelConfig, measures_of
from steps.studies.scaling.rules import ScalingRules, scalable
from steps.studies.scaling.size_search import Family
from steps.training.changes import value_of, with_changes
from steps.training.config import TrainConfig
from steps.training.given_runs import require_held_out
from steps.training.train_step import train_step

_SET_BY_THE_LADDER = {"steps", "run_id", "eval.eval_batch_size"}
_OPTIONS = [option.name for option in fields(ModelConfig)]


def families_of(folder: str, arms: Any, rules: ScalingRules, options: Mapping[str, Any]) -> dict[str, Family]:
    """Return the baseline's family and then the variants', by their labels."""
    if not isinstance(arms, Mapping) or len(arms) < 2:
        raise InputError(
            f"a ladder takes two configs or more, as in {{'baseline': old, 'variant': new}}, not {arms!r:.80}"
        )
    first = "baseline" if "baseline" in arms else next(iter(arms))
    configs = {}
    for label in sorted(arms, key=lambda label: (label != first, str(label))):  # Their order must not move a path.
        if not isinstance(label, str) or not re.fullmatch(r"\w[\w.,=+-]*", label):
            raise InputError(f"an arm's label is a part of its runs' names, and {label!r} cannot be; use a plain word")
        configs[label] = scalable(arms[label])
        require_held_out(configs[label], label)
    baseline, *_ = configs.values()
    families = {}
    for label, config in configs.items():
        # Both arms must be scored on the same text, also if their batches differ.
        settings = replace(config.eval, eval_batch_size=config.eval.eval_batch_size or baseline.batch_size)
        families[label] = Family(f"{folder}/{label}", replace(config, eval=settings), rules, options)
    return families


def differences(baseline: TrainConfig, variant: TrainConfig) -> set[str]:
    """Return the dotted names of the settings in which the arms differ."""
    return set(_differing("", baseline, variant)) - _SET_BY_THE_LADDER


def differ_beyond(baseline: TrainConfig, variant: TrainConfig, name: str) -> bool:
    """Whether the arms differ in anything that bears on what they learn, other than the setting `name`."""
    aligned = with_changes(variant, {each: value_of(baseline, each) for each in (name, "steps")})
    return len({identity_digest([train_step("arm", each)]) for each in (baseline, aligned)}) > 1


def remaining_differences(declared: list[TrainConfig], scaled: list[TrainConfig]) -> set[str]:
    """Return the differences between two scaled arms. Their own code counts only if scaling has left it an effect."""
    found = differences(*scaled)
    if (
        any(each.model.has_own_block for each in scaled)
        and _compute_the_same(scaled)
        and not _compute_the_same(declared)
    ):
        found -= {name for name in found if name.startswith("model.") and name.split(".")[1] not in _OPTIONS}
    return found


def _compute_the_same(configs: list[TrainConfig]) -> bool:
    first, second = (measures_of(each.model).digest for each in configs)
    return bool(first) and first == second


def _differing(name: str, one: Any, other: Any) -> Iterator[str]:
    one, other = unwrap_versioned_value(one), unwrap_versioned_value(other)
    if one is not other and is_dataclass(one) and type(one) is type(other):
        for field in fields(one):
            inner = f"{name}.{field.name}".removeprefix(".")
            yield from _differing(inner, getattr(one, field.name), getattr(other, field.name))
    elif isinstance(one, ModelConfig) and isinstance(other, ModelConfig) and one is not other:
        yield f"{name}.block"
        for option in _OPTIONS:
            yield from _differing(f"{name}.{option}", getattr(one, option), getattr(other, option))
    elif one != other:
        yield name
