"""The step that judges the finished runs of a ladder."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, added_field, runtime_field, this_output_path
from infra.fields import ADDED
from infra.units import format_flops
from steps.analysis.common_text import ScoredAgain, scored_again
from steps.formats.tokens.tokenizer_files import read_json
from steps.shipped import shipped_step
from steps.studies.outputs import write_findings, write_for_people
from steps.studies.scaling.isoflop_step import optima_of
from steps.studies.scaling.looks import Look
from steps.studies.tuning.findings import tuning_figures
from steps.training.checks.leaks import refusing_leaks_of

Runs = Mapping[str, Mapping[str, list[Any]]]  # By arm, and then by budget.
# By budget, the run of each arm for each seed. Steps start in this order, so all arms meet the same load on a shared
# machine.
Rounds = Mapping[str, list[tuple[Any, ...]]]

_UNTUNED = "holds only at these settings, since the arms' learning rates were not tuned"
_REMEDY = "for a fair comparison, give the ladder tune=['optimizer.learning_rate']"


@dataclass(frozen=True)
class VerdictConfig(IdentityConfig):
    baseline: str
    variant: str
    runs: Rounds
    size_trials: Runs
    look: Look
    is_final: bool
    warnings: list[str] = runtime_field()
    output_path: str = runtime_field(default=this_output_path())
    scored_again: ScoredAgain = added_field(())
    trials_scored_again: Mapping[str, ScoredAgain] = added_field({})  # By arm.
    further_variants: tuple[str, ...] = added_field(())
    tuning: Mapping[str, Any] = added_field({})  # As `verdict.json` has it.
    # The variants that would need tuning to be judged fairly. The runs' configs and `tuning` determine them.
    untuned: tuple[str, ...] = runtime_field(default=(), metadata={ADDED: ()})


def verdict_step(name: str, config: VerdictConfig) -> ExecutorStep:
    seeded = [run for rounds in config.runs.values() for runs in rounds for run in runs]
    trials = {label: scored_again(itertools.chain(*arm.values())) for label, arm in config.size_trials.items()}
    config = replace(
        config,
        scored_again=scored_again(seeded),
        trials_scored_again={label: again for label, again in trials.items() if again},
    )
    return shipped_step(name, _judge, config, {}, hooks=replace(refusing_leaks_of(seeded), describe_work=_describe))


def _describe(config: VerdictConfig) -> dict[str, Any]:
    """An earlier release did not put the caveat into its verdicts, so the plan has to say it."""
    stored = read_json(f"{config.output_path}/verdict.json") if config.untuned and config.is_final else None
    return {"warnings": [f"its verdict {_UNTUNED}; {_REMEDY}"]} if stored and "caveat" not in stored else {}


def _judge(config: VerdictConfig) -> None:
    from steps.studies.scaling import plots
    from steps.studies.scaling.verdict import reach_verdicts
    from steps.studies.scaling.verdict_text import headline_of, summarise_verdicts

    runs = {
        label: {budget: [each[side] for each in rounds] for budget, rounds in config.runs.items()}
        for side, label in enumerate((config.baseline, config.variant, *config.further_variants))
    }
    tuned = config.tuning.get("arms", {})
    verdicts = reach_verdicts(runs, config.look, config.scored_again, config.tuning)
    optima = {
        label: optima_of(runs, config.trials_scored_again.get(label, ())) for label, runs in config.size_trials.items()
    }
    for verdict in verdicts:
        arms = verdict["baseline"], verdict["variant"]
        verdict["caveat"] = _caveat(config, arms)
        verdict["warnings"] += config.warnings
        verdict["warnings"] += [warning for label in arms for warning in _warnings_of(label, optima, tuned)]
        verdict["warnings"] += [f"the verdict is not that of tuned arms; {_REMEDY}"] * (verdict["caveat"] == _UNTUNED)

    ranked = sorted(verdicts, key=lambda each: -(each["speedup"] or 0))
    findings = ranked[0] | {"headline": [*map(headline_of, ranked)], "isoflop": optima, "tuning": config.tuning or None}
    findings["variants"] = {each["variant"]: each for each in verdicts}
    write_findings(config.output_path, "verdict.json", findings)
    if config.is_final:
        figures = {"isoflop": plots.isoflop_curves(optima)} if optima else {}
        if scored := [each for each in verdicts if each["speedup"] is not None]:
            figures |= {"loss": plots.loss_against_compute(scored), "speedup": plots.speedup_against_scale(scored)}
        for label, arm in tuned.items():
            series = {format_flops(each["flops"]): each for each in arm["budgets"]}
            figures |= {f"{name}-{label}": each for name, each in tuning_figures(series, f" for {label}").items()}
        write_for_people(config.output_path, summarise_verdicts(verdicts, dict(config.tuning)), figures)


def _caveat(config: VerdictConfig, arms: tuple[str, str]) -> str | None:
    if arms[1] in config.untuned:
        return _UNTUNED
    for label in arms if config.tuning else ():
        if not all(each["is_finished"] for each in config.tuning["arms"][label]["budgets"]):
            return f"holds only at these settings, since the tuning of {label} did not end within max_trials"
    return None


def _warnings_of(label: str, optima: dict[str, Any], tuned: dict[str, Any]) -> list[str]:
    sizes = [
        f"at {format_flops(each['flops'])} FLOPs the best size of {label} is the {each['at_edge']} tried"
        for each in optima.get(label, {}).get("budgets", ())
        if each["at_edge"]
    ]
    return sizes + [
        f"at {format_flops(each['flops'])} FLOPs the best {name} of {label} is the {side} that it can take"
        for each in tuned.get(label, {}).get("budgets", ())
        for name, side in each["at_limit"].items()
    ]
