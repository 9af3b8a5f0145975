"""How a training run is checked, and how it appears in a plan."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from executor import ExecutorStep, Hooks, InputError, InputName
from infra.storage import store_for
from infra.units import format_bytes, format_count, format_hours, format_seconds, plural
from steps.config.mixture import Portion, folder_of
from steps.config.model.settings import own_measures
from steps.config.resolved_run import ResolvedRun, UpdateRule
from steps.formats.checkpoint_files import check_location
from steps.formats.huggingface.model_families import check_weights_suit
from steps.formats.outdated_scores import only_touch_evaluation
from steps.formats.run_result import RunResult, read_result
from steps.formats.skipped_steps import SKIPPED
from steps.formats.tokens.cache_description import CacheDescription, check_separators, read_description
from steps.formats.tokens.run_conversations import (
    check_kinds,
    check_lengths,
    counts_of,
    trains_on_conversations,
    why_too_long,
)
from steps.formats.tokens.text_rules import check_vocabulary
from steps.planner import Estimate
from steps.planner.hardware import GIB
from steps.planner.run_layout import describe_layout, hardware_for, training_layout, try_layouts, why_no_estimate
from steps.training.checks.branch_starts import describe_replay, suggest_branch, why_it_cannot_start
from steps.training.checks.declared_inputs import DeclaredInputs
from steps.training.checks.earlier_runs import check_earlier_output
from steps.training.checks.encodings import check_encodings
from steps.training.checks.epochs import check_epochs, why_too_many_epochs
from steps.training.checks.useless_settings import useless_settings, why_router_is_untrained
from steps.training.checks.weight_groups import check_groups, describe_groups
from steps.training.compiling import compile_elsewhere, summarise_compiled
from steps.training.config import TrainConfig, origin_of, resolve

T = TypeVar("T")


def hooks_for(declared: DeclaredInputs) -> Hooks[TrainConfig]:
    """The config itself checks its values."""
    return Hooks(
        check_inputs=_on_resolved(check_inputs, declared=declared),
        describe_work=_on_resolved(describe_work, declared=declared),
        advise=_on_resolved(advise),
        compile_work=_on_resolved(compile_work, declared=declared),
        carries_on_despite=_carries_on_despite,
        starts_from=functools.partial(_starts_from, declared=declared),
        reads_checkpoints_of=_reads_checkpoints_of,
        check_earlier_output=_on_resolved(check_earlier_output),
    )


def _on_resolved(hook: Callable[..., T], **given: DeclaredInputs) -> Callable[..., T]:
    """Give a hook the `ResolvedRun` in place of the config. Unlike a closure, this can be pickled."""
    return functools.partial(_call_resolved, functools.partial(hook, **given))


def _call_resolved(hook: Callable[..., T], config: TrainConfig, *arguments: Any) -> T:
    return hook(resolve(config), *arguments)


def _starts_from(config: TrainConfig, declared: DeclaredInputs) -> dict[str, int]:
    """Ask to keep a branch's checkpoint, and the step that has the base of an adapter or the initial reference."""
    origin, given = origin_of(config), declared.origin
    is_needed = config.adapter or (config.branch and config.branch.origin)
    if not is_needed or not isinstance(given.step if isinstance(given, InputName) else given, ExecutorStep):
        return config.starts_from()
    folder = origin.weights.removesuffix(f"/{given.name}") if isinstance(given, InputName) else origin.weights
    return {folder: origin.step or 0} | config.starts_from()


def _reads_checkpoints_of(config: TrainConfig) -> list[str]:
    start = resolve(config).start
    further = [start.origin.weights if start.origin.step else None, start.frozen]
    return [*config.starts_from(), *filter(None, further)]


def check_inputs(run: ResolvedRun, declared: DeclaredInputs) -> None:
    """Check the run's folder, and its parent and token caches where those exist already.

    Only a run that is about to train is checked, so a finished one stays usable whatever its settings.
    """
    model = run.update.model
    problem = declared.leak or why_router_is_untrained(model) or own_measures(model).problem
    if problem := problem or next(iter(check_encodings(run, declared).errors), None):
        raise InputError(problem)
    check_location(run.folder)
    if (weights := run.start.initial_weights) and store_for(weights).read(f"{weights}/config.json"):
        check_weights_suit(weights, model)
    if problem := why_it_cannot_start(run):
        raise InputError(problem)
    for folder in (folder_of(component.tokens) for component in run.data.mixture.components.values()):
        if description := read_description(folder):
            check_vocabulary(folder, description.vocabulary.size, model.vocab_size)
            if model.mask_documents and not description.has_separators:
                check_separators(folder)
    check_kinds(run)
    check_lengths(run)
    check_epochs(run.data)


def describe_work(run: ResolvedRun, declared: DeclaredInputs) -> dict[str, Any]:
    sources, padding, warnings = _describe_sources(run)
    encodings = check_encodings(run, declared)
    warnings += [*useless_settings(run.update, run.start.branch), *encodings.errors, *encodings.warnings]
    warnings += filter(None, [declared.leak, own_measures(run.update.model).problem, why_too_many_epochs(run.data)])
    if (span := run.timetable.profile_steps) and span[0] > run.timetable.steps:
        warnings.append(f"it ends before step {span[0]:,}, so it captures no profile; lower profile_steps")
    check_groups(run.update)
    result = _stored_result(run) if run.update.loss_scale else None
    if result and SKIPPED not in result.metrics and result.outcome == "diverged":  # Its record says that it succeeded.
        warnings.append("it has diverged, or has skipped too many steps to count as trained")
    unknown = why_no_estimate(run.resources)
    estimate = None if unknown else _planned_layout(run)
    warnings += _hardware_warnings(estimate) if estimate else ()
    figures = vars(run.update.size)
    work = {
        "training": figures | {"tokens": figures["tokens"] - padding},
        **({"estimate": _summarise_estimate(estimate)} if estimate else {"no estimate": {"summary": unknown}}),
        "sources": sources,
        **_describe_further_models(run.update),
        **describe_groups(run.update),
        "warnings": warnings,
    }
    if branch := run.start.branch:
        taken, parent = "the weights" if branch.weights_only else "all", branch.run.rpartition("/")[2]
        work["branch"] = {"step": branch.step, "summary": f"takes {taken} of step {branch.step:,} from {parent}"}
        if branch.skip:
            work["branch"]["summary"] += f", and skips {plural(len(branch.skip), 'step')}"
        warnings += filter(None, [*branch.warnings, why_it_cannot_start(run)])
    if replay := describe_replay(run, estimate):
        work["replay"] = replay
    if replay and estimate:
        work["estimate"] |= {name: work["estimate"][name] + replay[name] for name in ("run_seconds", "device_hours")}
    return work


def _hardware_warnings(estimate: Estimate) -> Iterator[str]:
    hardware = estimate.tightest.hardware
    if (over := -estimate.tightest.free_bytes) > 0:
        yield f"it is not expected to fit on {hardware.name}, by {over / GIB:.1f} GiB a device; ask for more"
    if estimate.job.has_float8 and hardware.kind != "cpu" and not hardware.multiplies_float8:
        yield f"{hardware.name} has no FP8 units, so matmul=float8 only slows it down"


def compile_work(run: ResolvedRun, declared: DeclaredInputs) -> dict[str, Any]:
    """Compile the layouts that the run would try, until one fits."""
    if unknown := why_no_estimate(run.resources):
        return {"compiled": {"summary": f"nothing, since {unknown}", "error": unknown}}
    has_conversations = declared.has_conversations or trains_on_conversations(run.data.mixture)

    def compile_for(estimate: Estimate) -> tuple[dict[str, Any], float]:
        found = compile_elsewhere(run.update, estimate, has_conversations=has_conversations)
        is_too_large = "RESOURCE_EXHAUSTED" in found.get("compiler_error", "")
        return found, math.inf if is_too_large else found.get("compiled_memory_gib", 0) * GIB

    *_, last = try_layouts(run.update.layout, _planned_layout(run), compile_for)
    summary = f"{describe_layout(last.estimate)}: {summarise_compiled(last.compiled, last.estimate)}"
    error = last.compiled.get("compiler_error")
    if last.needed_bytes > last.estimate.tightest.hardware.memory_bytes:
        error = error or "it does not fit, in any layout that its settings allow"
    figures = {name: value for name, value in last.compiled.items() if name != "compiler_error"}
    return {"compiled": figures | {"summary": summary} | ({"error": error} if error else {})}


def _carries_on_despite(_: TrainConfig, fields: Collection[str]) -> bool:
    """A run whose evaluation has changed is scored again, and not trained again."""
    return only_touch_evaluation(fields)


def advise(run: ResolvedRun, changed: Collection[str], earlier: str) -> list[str] | None:
    """Return advice on reusing the `earlier` run, given the fields that have `changed`.

    If only inputs differ, return None, so that the plan offers to declare the two runs equivalent. If only `steps`
    differs, suggest a branch.
    """
    if all(name.startswith(("data.", "initial_weights", "branch.run")) for name in changed):
        return None
    result = read_result(earlier) if set(changed) == {"steps"} else None
    return [suggest_branch(result, run.update.optimizer, run.update.length.steps)] if result else []


def _describe_further_models(rule: UpdateRule) -> dict[str, Any]:
    topics = {}
    if rule.adapter:
        count = rule.adapter.parameters_for(rule.model)
        topics["adapter"] = {"parameters": count, "summary": f"trains {count:,} weights, at rank {rule.adapter.rank}"}
    if rule.frozen:
        count, share = rule.frozen.model.parameters, rule.length.frozen_flops / rule.length.flops_for(1, rule.model)
        summary = (
            f"{'its initial' if rule.frozen.is_initial else format_count(count)} weights, {share:.0%} of the FLOPs"
        )
        topics["frozen model"] = {"parameters": count, "flops_per_token": rule.length.frozen_flops, "summary": summary}
    return topics


def _planned_layout(run: ResolvedRun) -> Estimate:
    devices = run.resources.chips or math.prod(run.update.layout.mesh.given.values())
    return training_layout(run.update, hardware_for(run.resources), devices)


def _describe_sources(run: ResolvedRun) -> tuple[dict[str, dict[str, float]], int, list[str]]:
    """Return how much is read from each source, the padding of all, and warnings of what is cut or repeated."""
    sources, warnings = dict[str, dict[str, float]](), list[str]()
    mixture, length = run.data.mixture, run.data.length
    padding, seq_len = 0, length.windowing.seq_len
    for name, tokens in length.read_by(length.steps, mixture).items():
        component = mixture.components[name]
        description, portion = _stored_cache(folder_of(component.tokens)), component.tokens
        whole = description.tokens if description else component.cap or 0
        size = round(whole * (portion.end - portion.start)) if isinstance(portion, Portion) else whole
        sources[name] = {"tokens": tokens} | ({"epochs": tokens / size} if size else {})
        if description and description.too_long:
            counts = counts_of(component.tokens, description, seq_len)
            sequences = tokens / length.windowing.stride
            epochs = sequences / counts.sequences if counts.sequences else 0.0
            sources[name] = {"tokens": round(epochs * counts.tokens), "epochs": epochs}
            sources[name] |= {"conversations": counts.conversations, "cut": counts.cut, "dropped": counts.dropped}
            padding += round(sequences * seq_len - epochs * counts.tokens)
            if tokens and (shortened := counts.describe_shortened(name, seq_len)):
                warnings.append(why_too_long(name, component.tokens, description, seq_len, run.may_cut) or shortened)
        if 0 < size < tokens and whole == component.cap:
            warnings.append(f"{name} is read {tokens / size:.3g} times over, since it is capped; raise max_tokens")
    return sources, padding, warnings


_stored_caches: dict[str, CacheDescription] = {}  # These are remembered, since many runs share a token cache.


def _stored_cache(folder: str) -> CacheDescription | None:
    if folder not in _stored_caches and (description := read_description(folder)):
        _stored_caches[folder] = description
    return _stored_caches.get(folder)


def _stored_result(run: ResolvedRun) -> RunResult | None:
    try:
        return read_result(run.folder)
    except InputError:  # A step that reads the result reports the damage.
        return None


def _summarise_estimate(estimate: Estimate) -> dict[str, Any]:
    plan = estimate.as_json()
    figures = {name: plan[name] for name in ("peak_memory_gib", "step_seconds", "run_seconds", "device_hours")}
    amounts = f"{format_bytes(plan['peak_memory_gib'] * GIB)} a device, {format_seconds(plan['run_seconds'])}"
    hours = format_hours(plan["device_hours"])
    return figures | {"summary": f"{amounts}, {hours} device-hours, with {describe_layout(estimate)}"}
