"""Search for the best weights of a config's mixture."""

import inspect
import math
import random
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from executor import Decision, ExecutorStep, InputError, search_step
from executor.search import Deciding
from infra.errors import require_choice, require_int, require_number, require_type
from steps.config.mixture import Mixture
from steps.shipped import shipped_step
from steps.studies.candidates import Metric, Reading, await_reading, check_metric, require_logged
from steps.studies.mixtures import stages
from steps.studies.outputs import read_findings
from steps.training.changes import with_changes
from steps.training.config import TrainConfig, length_of
from steps.training.given_runs import plain_config
from steps.training.train_step import train_step

Weights = dict[str, float]
ScoredBy = Callable[[str, ExecutorStep], ExecutorStep]

_USUAL_EPOCHS = 4.0  # Up to this, repeated text is nearly as good as new (Muennighoff et al., arXiv 2305.16264).
_CLEAR_GAIN = 2.0  # In units of the law's error, which is no less than the noise of one run.


def mixture_step(
    name: str,
    config: TrainConfig,
    *,
    tokens: float | None = None,
    max_epochs: float | Mapping[str, float] | None = None,
    runs: int | None = None,
    metric: Metric | None = None,
    maximize: bool = False,
    scored_by: ScoredBy | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a search for the best weights of `config.data`, which can stand as the `data` of a larger run.

    It trains `config` on sampled weights, fits a law, and confirms the law's best mixture with a further run, for which
    it stands elsewhere. The step `NAME/mixture` holds `mixture.json`.

    Args:
        tokens: How many tokens the larger run will read; by default those of `config`. If that is a branch's, they
            come on top of what its parent has read.
        max_epochs: How often that run may read a source. A dict gives it by source, and leaves the others free.
            By default it is what the mixture's own `max_epochs` says, or else 4.
        runs: The number of proxy runs; by default four for each source, and eight more.
        metric: As for `best_step`, with `maximize`. By default the mean of the held-out sets' losses.
        scored_by: A function of a name and a run, which returns the step that scores it, such as a `task_step`.
        options: Those of `train_step`, for the runs.
    """
    plain = plain_config(config, "mixture_step")
    given, windowing = _given_weights(plain.data), length_of(plain).windowing
    count = 4 * len(given) + 8 if runs is None else runs
    require_int(f"runs, for {len(given)} sources,", count, minimum=len(given) + 3)
    read_before = {source: read for source, read in length_of(plain).inherited.read if read and source in given}
    own_tokens = length_of(plain).sequences_between(plain.inherited_steps, plain.steps) * windowing.stride
    require_number("tokens, those of the larger run,", tokens := own_tokens if tokens is None else tokens, own_tokens)
    epochs = _epoch_limits(max_epochs, plain.data)
    target = "eval/loss" if scored_by else "eval/macro_loss"
    runner = _Runner(name, config, options, target if metric is None else metric, maximize, scored_by)
    first = runner.run("given", given, {})
    check_metric([runner.scoring(first)], runner.metric, maximize)
    if not scored_by:
        require_logged(first, runner.metric)

    def decide() -> Deciding:
        sources = {label: component.tokens for label, component in plain.data.components.items()}
        work = stages.LimitsConfig(sources, windowing, round(tokens), epochs, read_before)
        limits = read_findings(
            (yield shipped_step(f"{name}/limits", stages.find_limits, work, {})).path, stages.LIMITS_FILE
        )
        sampled = [_sampled_weights(given, number) for number in range(1, count + 1)]
        reading, scores = yield from runner.scores(
            [runner.run(f"proxy{n}", each, {}) for n, each in enumerate(sampled, 1)]
        )
        proxies = [(weights, score) for weights, score in zip(sampled, scores, strict=True) if score is not None]
        sign = reading.sign(maximize)
        fit = stages.ProposalConfig([each for each, _ in proxies], [each for _, each in proxies], sign, limits["most"])
        step = shipped_step(f"{name}/proposal", stages.propose_mixture, fit, {})
        proposal = read_findings((yield step).path, stages.PROPOSAL_FILE)

        is_allowed = all(share <= limits["most"][source] for source, share in given.items())
        finals = {
            "proposed": runner.run("proposed", proposal["weights"], epochs, is_new_seed=True),
            "given": runner.run("given", given, epochs if is_allowed else {}, is_new_seed=True),
        }
        _, (new, old) = yield from runner.scores(list(finals.values()))
        gain = -math.inf if new is None else math.inf if old is None else sign * (old - new)
        if new is None and (old is None or not is_allowed):
            raise InputError(f"the run of the proposed mixture, {name}/proposed, diverged; lower the learning rate")
        chosen = "proposed" if gain > 0 or not is_allowed else "given"
        found = {
            "metric": reading.metric,
            "chosen": chosen,
            "weights": proposal["weights"] if chosen == "proposed" else given,
            "is_confirmed": gain > _CLEAR_GAIN * proposal["fit"]["error"],
            "proposed": {"weights": proposal["weights"], "predicted": proposal["predicted"], "score": new},
            "given": {"weights": given, "score": old, "is_allowed": is_allowed},
            **_use_of_sources(proposal["weights"], limits, round(tokens)),
            "fit": proposal["fit"],
            "proxies": [
                {"weights": weights, "score": score, "predicted": predicted}
                for (weights, score), predicted in zip(proxies, proposal["left_out"], strict=True)
            ],
        }
        yield shipped_step(f"{name}/mixture", stages.write_mixture, stages.MixtureConfig(found), {})
        warnings = stages.fit_warnings(proposal["fit"])
        if len(proxies) < count:
            warnings.append(f"{count - len(proxies)} of the {count} proxy runs diverged, and are left out")
        return Decision(finals[chosen], "\n".join(stages.summarise_mixture(found)), warnings)

    return replace(search_step(name, decide), like=first)  # type: ignore[call-arg]


@dataclass(frozen=True)
class _Runner:
    name: str
    config: TrainConfig
    options: Mapping[str, Any]
    metric: Metric
    maximize: bool
    scored_by: ScoredBy | None

    def run(self, label: str, weights: Weights, epochs: Weights, *, is_new_seed: bool = False) -> ExecutorStep:
        """All proxies share a seed, so that only their weights differ. The seed that chose does not also confirm."""
        plain = plain_config(self.config, "mixture_step")
        components = {name: replace(each, weight=weights[name]) for name, each in plain.data.components.items()}
        changes = {
            "data": replace(plain.data, components=components, max_epochs=epochs),
            "seed": (plain.seed + is_new_seed) % 2**32,
            "run_id": plain.run_id and f"{plain.run_id}-{label}",
        }
        return train_step(f"{self.name}/{label}", with_changes(self.config, changes), **self.options)

    def scoring(self, run: ExecutorStep) -> ExecutorStep:
        if self.scored_by is None:
            return run
        try:
            inspect.signature(self.scored_by).bind("name", run)
        except TypeError:
            step = None
        else:
            step = self.scored_by(f"{run.name}-score", run)
        if not isinstance(step, ExecutorStep):
            raise InputError(
                "scored_by takes a name and a run, and returns a step, as partial(task_step, tasks=...) does"
            )
        return step

    def scores(self, runs: list[ExecutorStep]) -> Generator[Any, Any, tuple[Reading, list[float | None]]]:
        """A run that has diverged has no score, and is not given to `scored_by`."""
        finished = yield runs
        scoring = {each.step: self.scoring(each.step) for each in finished if each.outcome == "success"}
        if not scoring:
            raise InputError(f"{runs[0].name} and all runs beside it diverged; lower the learning rate")
        reading = yield from await_reading((yield list(scoring.values())), self.metric)
        return reading, [reading.scores.get(scoring[each.step]) if each.step in scoring else None for each in finished]


def _given_weights(data: Mixture) -> Weights:
    require_type("the data of mixture_step", data, Mixture)
    data.check_weights()
    if len(data.components) < 2 or data.changes:
        raise InputError("mixture_step takes a Mixture of two or more components, with no changes of their weights")
    return data.shares(1)


def _epoch_limits(max_epochs: Any, data: Mixture) -> Weights:
    sources = data.components
    if max_epochs is None:
        max_epochs = dict.fromkeys(sources, _USUAL_EPOCHS) | dict(data.max_epochs)
    limits = dict(max_epochs) if isinstance(max_epochs, Mapping) else dict.fromkeys(sources, max_epochs)
    for name, epochs in limits.items():
        require_choice("a source in max_epochs", name, sources)
        require_number("max_epochs, which is {} for no limit,", epochs)
    limits |= {name: min(own, limits.get(name, own)) for name, own in data.max_epochs.items()}
    return {name: float(epochs) for name, epochs in limits.items()}


def _sampled_weights(given: Weights, number: int) -> Weights:
    """Draw weights between the given ones and equal ones, some nearly even and some with one source far ahead.

    Each draw depends only on its number, so further runs leave the earlier ones as they are.
    """
    draw = random.Random(number).random  # Python promises the same numbers from this method in every version.
    unevenness = 0.5 + 1.5 * draw()
    drawn = {name: (share + 1 / len(given)) * (-math.log(1 - draw())) ** unevenness for name, share in given.items()}
    return {name: round(each / sum(drawn.values()), 4) for name, each in drawn.items()}


def _use_of_sources(weights: Weights, limits: dict[str, Any], tokens: int) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "epochs": {
            name: (limits["read_before"].get(name, 0) + share * tokens) / (limits["sizes"][name] or 1)
            for name, share in weights.items()
        },
        "at_limit": [name for name, most in limits["most"].items() if most < 1 and weights[name] > 0.99 * most],
    }
