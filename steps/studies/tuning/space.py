"""The values that some settings of a `TrainConfig` can take, and the run that each choice of them gives."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from executor import ExecutorStep, InputError
from executor.identity.comparison import identity_digest
from steps.config.optimizer import rules_of
from steps.studies.sweep import grid
from steps.studies.tuning.settings import Setting, Values, moved, round_whole, scale_for
from steps.training.canonical import canonical
from steps.training.changes import value_of, with_changes
from steps.training.config import TrainConfig
from steps.training.given_runs import plain_config
from steps.training.train_step import train_step

_REACH = 12  # A setting is searched within this many doublings of its first value.
_FEWEST_STEPS = 10
_TOKENS_OFF = 0.01  # Whole steps of another batch size may miss the run's tokens by this share.
_NOT_TUNED = {"steps": "a longer run always wins", "seed": "the best seed is only luck"}


@dataclass(frozen=True)
class Space:
    config: TrainConfig
    settings: tuple[Setting, ...]  # By name, so that the order in which a user lists them changes nothing.
    start: Values
    options: Mapping[str, Any]

    @classmethod
    def of(cls, config: TrainConfig, names: Any, options: Mapping[str, Any]) -> Self:
        if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"the settings to tune are a list, such as ['optimizer.learning_rate'], not {names!r:.80}")
        if len(set(names)) < len(names):
            raise InputError(f"each setting is tuned once, and {list(names)} has one twice; drop it")
        if "seeds" in options:
            raise InputError("all trials have the config's seed; drop seeds=, and judge the winner with seeded_steps")
        plain = canonical(plain_config(config, "a tuning"))
        for part in (plain.model, plain.optimizer, plain.trainer):
            part.check_config()
        if "batch_size" in names:
            _require_scalable_steps(plain)
            # All trials are scored on the same text.
            config = with_changes(config, {"eval.eval_batch_size": plain.eval.eval_batch_size or plain.batch_size})
        starts = {name: _first_value(plain, name) for name in sorted(names)}
        settings = tuple(_setting(plain, name, start) for name, start in starts.items())
        for setting in settings:
            _require_bearing(config, setting, starts[setting.name])
        return cls(config, settings, tuple(starts.values()), options)

    def by_name(self, values: Values) -> dict[str, float]:
        return {setting.name: value for setting, value in zip(self.settings, values, strict=True)}

    def shifted(self, shifts: Mapping[str, float]) -> Values:
        """Return the values that lie so many doublings from the config's own."""
        strides = {axis: shifts.get(setting.name, 0) for axis, setting in enumerate(self.settings)}
        values = moved(self.settings, self.start, strides)
        return values if self.can_run(values) else moved(self.narrowed().settings, self.start, strides)

    def can_run(self, values: Values) -> bool:
        return self.by_name(values).get("batch_size", 0) % self._batch_shards == 0

    def narrowed(self) -> Self:
        """Keep only the batch sizes that divide over the devices.

        Hardware should move no path, so this is done only once a batch that is wanted does not divide.
        """

        def narrow(setting: Setting) -> Setting:
            choices = tuple(size for size in setting.choices if size % self._batch_shards == 0)
            return replace(setting, low=choices[0], high=choices[-1], choices=choices)

        return replace(
            self, settings=tuple(narrow(each) if each.name == "batch_size" else each for each in self.settings)
        )

    @cached_property
    def _batch_shards(self) -> int:
        config = plain_config(self.config, "a tuning")
        mesh, resources = config.trainer.mesh, self.options.get("resources") or config.resources
        devices = resources.chips or math.prod(mesh.given.values())
        return math.gcd(max(devices // mesh.devices_per_row, 1), config.batch_size)

    def shifts_to(self, values: Mapping[str, float]) -> dict[str, float]:
        pairs = zip(self.settings, self.start, strict=True)
        return {each.name: each.position_of(values[each.name]) - each.position_of(start) for each, start in pairs}

    def config_at(self, values: Values) -> TrainConfig:
        """With another batch size, the run, its warm-up and its decay keep their numbers of tokens."""
        changes: dict[str, Any] = self.by_name(values)
        if "batch_size" in changes:
            ratio = value_of(self.config, "batch_size") / changes["batch_size"]
            for name in ("steps", "optimizer.warmup", "optimizer.decay"):
                if isinstance(steps := changes.get(name, value_of(self.config, name)), int) and steps:
                    changes[name] = max(round(steps * ratio), 1)
            if micro := value_of(self.config, "trainer.micro_batch_size"):
                changes["trainer.micro_batch_size"] = math.gcd(micro, changes["batch_size"] // self._batch_shards)
        return with_changes(self.config, changes)

    def run_at(self, folder: str, values: Values) -> ExecutorStep:
        """A trial has the name that it would have in a grid, so that the two share their runs."""
        config, labels = self.config_at(values), self.by_name(values)
        axes = {name: {label: value_of(config, name)} for name, label in labels.items()}
        ((run,),) = grid(folder, config, axes, **self.options).values()
        return run


def _first_value(config: TrainConfig, name: str) -> float:
    if name in _NOT_TUNED:
        raise InputError(f"{name} cannot be tuned, since {_NOT_TUNED[name]}; drop it")
    if type(value := value_of(config, name)) in (int, float) and 0 < value < math.inf:
        return value
    raise InputError(
        f"tuning halves and doubles a setting, so {name} must start as a number above 0, not "
        f"{value!r:.60}; give it one, or compare its values with grid"
    )


def _setting(config: TrainConfig, name: str, start: float) -> Setting:
    """Find the setting's limits by asking the config's own checks."""
    if isinstance(start, int):
        near = {round_whole(start * 2 ** (quarter / 4)) for quarter in range(-4 * _REACH, 4 * _REACH + 1)} | {start}
        allowed = _batch_sizes(config, near) if name == "batch_size" else near
        choices = sorted({start, *(each for each in allowed if each and _is_allowed(config, name, each))})
        return Setting(name, low=choices[0], high=choices[-1], is_whole=True, choices=tuple(choices))
    free = Setting(name, scale_for(name, [start]))

    def limit(side: int) -> float:
        values = (free.value_at(free.position_of(start) + side * quarter / 4) for quarter in range(1, 4 * _REACH + 1))
        return [start, *itertools.takewhile(lambda value: _is_allowed(config, name, value), values)][-1]

    return replace(free, low=limit(-1), high=limit(1))


def _batch_sizes(config: TrainConfig, candidates: set[int]) -> Iterator[int]:
    own, sequences = config.batch_size, config.steps * config.batch_size
    multiples = {round(own * factor * 2**power) for factor in (1, 1.5) for power in range(-_REACH, _REACH)}
    for size in (candidates | multiples) - {0}:
        steps = round(sequences / size)
        is_long_enough = steps >= min(_FEWEST_STEPS, config.steps)
        if is_long_enough and abs(steps * size / sequences - 1) <= _TOKENS_OFF:
            yield size


def _is_allowed(config: TrainConfig, name: str, value: float) -> bool:
    try:
        part = getattr(with_changes(config, {name: value}), name.partition(".")[0])
        # A mixture's tokens are still steps here, so only its weights can be checked.
        getattr(part, "check_weights", getattr(part, "check_config", lambda: None))()
    except InputError:
        return False
    return True


def _require_bearing(config: TrainConfig, setting: Setting, start: float) -> None:
    """Refuse a setting that cannot move, that changes nothing, or that buys a lower loss with more compute."""
    name = setting.name
    if (other := setting.high if setting.high != start else setting.low) == start:
        raise InputError(f"the config allows {name} no value but {start:g}; drop it, or change what holds it there")
    changed = with_changes(config, {name: other})
    if identity_digest([train_step("trial", config)]) == identity_digest([train_step("trial", changed)]):
        raise InputError(f"{name} has no bearing on what a run learns, so it cannot be tuned; drop it")
    if name.startswith("model."):
        nearby = setting.value_at(setting.position_of(start) + (1 if other == setting.high else -1))
        models = [value_of(each, "model") for each in (config, with_changes(config, {name: nearby}))]
        if len({model.flops_per_token for model in models}) > 1:
            raise InputError(f"{name} changes what a run costs, so more would always win; use isoflop_step, or grid")


def _require_scalable_steps(config: TrainConfig) -> None:
    optimizer = config.optimizer
    ramps = [ramp for rule in rules_of(optimizer) for ramp in rule.ramps.values()]
    in_steps = {
        "a schedule": optimizer.schedule,
        "halve_every": optimizer.halve_every,
        "a batch_ramp": config.batch_ramp,
        "a mixture's changes": config.data.changes,
        "a branch": config.inherited_steps,
        "a ramp in steps": any(isinstance(each, int) and each for ramp in ramps for each in (ramp.after, ramp.over)),
    }
    if found := next((name for name, is_set in in_steps.items() if is_set), None):
        raise InputError(
            f"another batch_size changes the number of steps, which {found} counts on; drop one of the two"
        )
