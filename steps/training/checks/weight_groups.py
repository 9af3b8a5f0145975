"""Check the groups of a run's optimizer against its model's weights, and describe them for the plan."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from steps.config.model.settings import measures_of
from steps.config.optimizer_settings import OTHERS, WeightGroup, check_members, group_of
from steps.config.resolved_run import UpdateRule


def check_groups(rule: UpdateRule) -> None:
    if rule.optimizer.groups:
        check_members(rule.optimizer.groups, {name: role for name, role, _ in _trained_weights(rule)})


def _trained_weights(rule: UpdateRule) -> Sequence[tuple[str, str, int]]:
    return rule.adapter.weights_for(rule.model) if rule.adapter else measures_of(rule.model).weights


def describe_groups(update: UpdateRule) -> dict[str, Any]:
    """Return the plan's topics: one for each group that has weights."""
    if not (optimizer := update.optimizer).groups:
        return {}
    names, sizes = defaultdict[str, dict[str, None]](dict), Counter[str]()
    for name, role, size in _trained_weights(update):
        if role != "state":
            names[label := group_of(name, role, optimizer.groups)][name] = None
            sizes[label] += size
    topics = {}
    for label, group in {**optimizer.groups, OTHERS: WeightGroup()}.items():
        if label in names:
            rule = f"{type(group.rule or optimizer).__name__} at {group.rate_factor * optimizer.learning_rate:.3g}"
            summary = f"{rule} for {sizes[label]:,} weights in {', '.join(names[label])}"
            topics[f"group {label}"] = {"weights": list(names[label]), "parameters": sizes[label], "summary": summary}
    return topics
