"""How a training run is checked, and how it appears in a plan."""

import functools
import math
from collections.abc import Collection
from typing import Any

from executor import Hooks, InputError, unwrap_versioned_value
from infra.storage import store_for
from infra.units import format_bytes, format_hours, format_seconds
from steps.config.branch import Branch
from steps.config.mixture import Portion, folder_of
from steps.config.optimizer import OptimizerConfig
from steps.config.run import TrainConfig
from steps.formats.checkpoint_files import check_location
from steps.formats.huggingface.model_families import check_weights_suit
from steps.formats.outdated_scores import only_touch_evaluation
from steps.formats.run_result import RunResult, read_result
from steps.formats.skipped_steps import SKIPPED
from steps.formats.tokens.cache_description import CacheDescription, check_separators, read_description
from steps.formats.tokens.run_conversations import check_lengths, counts_of, trains_on_conversations, why_too_long
from steps.formats.tokens.text_rules import check_vocabulary
from steps.planner import Estimate
from steps.planner.hardware import GIB
from steps.planner.run_layout import describe_layout, hardware_for, has_room, leaner_layout, training_layout
from steps.training.chat_runs import declares_conversations
from steps.training.checks.encodings import check_encodings
from steps.training.checks.useless_settings import useless_settings, why_router_is_untrained
from steps.training.compiling import compile_elsewhere, summarise_compiled


def hooks_for(config: TrainConfig) -> Hooks[TrainConfig]:
    """Return a run's hooks. Where a subclass of `TrainConfig` defines a hook as a method, that method is used."""

    def unless_overridden(hook: Any, **given: Any) -> Any:
        is_stock = getattr(type(config), hook.__name__) is getattr(TrainConfig, hook.__name__)
        return functools.partial(hook, **given) if is_stock else None

    declared = unwrap_versioned_value(config)
    return Hooks(
        check_config=check_run,
        check_inputs=unless_overridden(check_inputs, declared=declared),
        describe_work=unless_overridden(describe_work, declared=declared),
        starts_from=unless_overridden(starts_from),
        advise=unless_overridden(advise),
        compile_work=functools.partial(compile_work, declared=declared),
        carries_on_despite=carries_on_despite,
        reads_checkpoints_of=starts_from,
        check_earlier_output=check_earlier_output,
    )


def check_run(config: TrainConfig) -> None:
    config.check_config()
    check_layout(config)


def check_layout(config: TrainConfig) -> None:
    """Check that the run can be laid over its accelerators. Only a worker knows how many CPU devices there are."""
    if config.resources.chips:
        training_layout(config, hardware_for(config.resources), config.resources.chips)


def check_inputs(config: TrainConfig, declared: TrainConfig | None = None) -> None:
    """Check the run's folder, and its parent and token caches where those exist already.

    Only a run that is about to train is checked, so a finished one stays usable whatever its settings.
    """
    if problem := why_router_is_untrained(config.model) or next(iter(check_encodings(config, declared).errors), None):
        raise InputError(problem)
    check_location(config.output_path or "")
    if (weights := config.initial_weights) and store_for(weights).read(f"{weights}/config.json"):
        check_weights_suit(weights, config.model)
    if config.branch and (problem := _missing_checkpoint(config.branch)):
        raise InputError(problem)
    for folder in (folder_of(component.tokens) for component in config.data.components.values()):
        if description := read_description(folder):
            check_vocabulary(folder, description.vocabulary.size, config.model.vocab_size)
            if config.model.mask_documents and not description.has_separators:
                check_separators(folder)
    check_lengths(config)


def describe_work(config: TrainConfig, declared: TrainConfig | None = None) -> dict[str, Any]:
    sources, padding, warnings = _describe_sources(config)
    encodings = check_encodings(config, declared)
    warnings += [*useless_settings(config), *encodings.errors, *encodings.warnings]
    result = _stored_result(config) if config.trainer.loss_scale else None
    if result and SKIPPED not in result.metrics and result.outcome == "diverged":  # Its record says that it succeeded.
        warnings.append("it has diverged, or has skipped too many steps to count as trained")
    estimate = _planned_layout(config)
    if (over := -estimate.tightest.free_bytes) > 0:
        hardware = estimate.tightest.hardware
        warnings.append(f"it is not expected to fit on {hardware.name}, by {over / GIB:.1f} GiB a device; ask for more")
    figures = config.figures
    work = {
        "training": figures | {"tokens": figures["tokens"] - padding},
        "estimate": _summarise_estimate(estimate),
        "sources": sources,
        "warnings": warnings,
    }
    if branch := config.branch:
        taken, parent = "the weights" if branch.weights_only else "all", branch.run.rpartition("/")[2]
        work["branch"] = {"step": branch.step, "summary": f"takes {taken} of step {branch.step:,} from {parent}"}
        warnings += filter(None, [*branch.warnings, _missing_checkpoint(branch)])
    return work


def compile_work(config: TrainConfig, declared: TrainConfig | None = None) -> dict[str, Any]:
    """Compile the layouts that the run would try, until one fits."""
    has_conversations = declares_conversations((declared or config).data) or trains_on_conversations(config.data)
    estimate = _planned_layout(config)
    while True:
        found = compile_elsewhere(config, estimate, has_conversations=has_conversations)
        is_too_large = "RESOURCE_EXHAUSTED" in (error := found.get("compiler_error", ""))
        needed = math.inf if is_too_large else found.get("compiled_memory_gib", 0) * GIB
        if has_room(estimate.tightest.hardware, needed) or not (leaner := leaner_layout(config, estimate, needed)):
            break
        estimate = leaner
    summary = f"{describe_layout(estimate)}: {summarise_compiled(found, estimate)}"
    if needed > estimate.tightest.hardware.memory_bytes:
        error = error or "it does not fit, in any layout that its settings allow"
    figures = {name: value for name, value in found.items() if name != "compiler_error"}
    return {"compiled": figures | {"summary": summary} | ({"error": error} if error else {})}


def starts_from(config: TrainConfig) -> dict[str, int]:
    return {config.branch.run: config.branch.step} if config.branch else {}


def carries_on_despite(config: TrainConfig, fields: Collection[str]) -> bool:
    """A run whose evaluation has changed is scored again, and not trained again."""
    return only_touch_evaluation(fields)


def check_earlier_output(config: TrainConfig) -> str | None:
    """A cache that is given by its path shows only now that it holds conversations, so the run kept its version."""
    if (config.model.num_experts or not config.model.mask_documents) and trains_on_conversations(config.data):
        return "its padding counted, or its conversations saw each other"
    return None


def advise(config: TrainConfig, changed: Collection[str], earlier: str) -> list[str] | None:
    """Return advice on reusing the `earlier` run, given the fields that have `changed`.

    If only inputs differ, return None, so that the plan offers to declare the two runs equivalent. If only `steps`
    differs, suggest a branch.
    """
    if all(name.startswith(("data.", "initial_weights", "branch.run")) for name in changed):
        return None
    result = read_result(earlier) if set(changed) == {"steps"} else None
    return [_suggest_branch(result, config.optimizer, config.steps)] if result else []


def _planned_layout(config: TrainConfig) -> Estimate:
    devices = config.resources.chips or math.prod(config.trainer.mesh.given.values())
    return training_layout(config, hardware_for(config.resources), devices)


def _describe_sources(config: TrainConfig) -> tuple[dict[str, dict[str, float]], int, list[str]]:
    """Return how much is read from each source, the padding of all, and warnings of what is cut or repeated."""
    sources, warnings = dict[str, dict[str, float]](), list[str]()
    padding, seq_len = 0, config.model.max_seq_len
    for name, tokens in config.read_by(config.steps).items():
        component = config.data.components[name]
        description, portion = _stored_cache(folder_of(component.tokens)), component.tokens
        whole = description.tokens if description else component.cap or 0
        size = round(whole * (portion.end - portion.start)) if isinstance(portion, Portion) else whole
        sources[name] = {"tokens": tokens} | ({"epochs": tokens / size} if size else {})
        if description and description.too_long:
            counts = counts_of(component.tokens, description, seq_len)
            sequences = tokens / (seq_len - config.overlap)
            epochs = sequences / counts.sequences if counts.sequences else 0.0
            sources[name] = {"tokens": round(epochs * counts.tokens), "epochs": epochs}
            sources[name] |= {"conversations": counts.conversations, "cut": counts.cut, "dropped": counts.dropped}
            padding += round(sequences * seq_len - epochs * counts.tokens)
            if tokens and (shortened := counts.describe_shortened(name, seq_len)):
                warnings.append(why_too_long(name, component.tokens, description, seq_len, config.may_cut) or shortened)
        if 0 < size < tokens and whole == component.cap:
            warnings.append(f"{name} is read {tokens / size:.3g} times over, since it is capped; raise max_tokens")
    return sources, padding, warnings


_stored_caches: dict[str, CacheDescription] = {}  # These are remembered, since many runs share a token cache.


def _stored_cache(folder: str) -> CacheDescription | None:
    if folder not in _stored_caches and (description := read_description(folder)):
        _stored_caches[folder] = description
    return _stored_caches.get(folder)


def _stored_result(config: TrainConfig) -> RunResult | None:
    try:
        return read_result(config.output_path) if config.output_path else None
    except InputError:  # A step that reads the result reports the damage.
        return None


def _summarise_estimate(estimate: Estimate) -> dict[str, Any]:
    plan = estimate.as_json()
    figures = {name: plan[name] for name in ("peak_memory_gib", "step_seconds", "run_seconds", "device_hours")}
    amounts = f"{format_bytes(plan['peak_memory_gib'] * GIB)} a device, {format_seconds(plan['run_seconds'])}"
    hours = format_hours(plan["device_hours"])
    return figures | {"summary": f"{amounts}, {hours} device-hours, with {describe_layout(estimate)}"}


def _missing_checkpoint(branch: Branch) -> str | None:
    """Return an error message if the parent has ended without the checkpoint that the branch needs.

    A parent that has not finished yet will keep the checkpoint, unless it has already passed that step.
    """
    parent = read_result(branch.run)
    return parent.why_no_checkpoint_at(branch.step) if parent else None


def _suggest_branch(earlier: RunResult, optimizer: OptimizerConfig, steps: int) -> str:
    def rates_agree(step: int) -> bool:
        return optimizer.learning_rate_at(step, steps) == optimizer.learning_rate_at(step, earlier.size.steps)

    if not (shared := [step for step in earlier.checkpoints if step < steps and rates_agree(step)]):
        return "the earlier run kept no checkpoint on this schedule; with optimizer.decay set, a run can be extended"
    caveat = "" if rates_agree(1) else " (its warm-up, a fraction of the run, stays as it was)"
    return (
        f"to save {shared[-1]:,} steps, keep the earlier run in the source and branch from it{caveat}: "
        f'branch_step(NEW_NAME, EARLIER_RUN, {{"steps": {steps}}}, at={shared[-1]})'
    )
