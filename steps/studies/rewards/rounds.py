"""Build rounds of sampling, scoring and training, and the step that plots their rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, runtime_field, this_output_path
from infra.errors import require_choice, require_int, require_type
from infra.table import columns
from steps.config.mixture import Component, Mixture
from steps.config.model.settings import ModelConfig
from steps.config.model.structure import differences_in_structure
from steps.config.objectives import Advantages, Objective
from steps.config.optimizer import OptimizerConfig, rules_of
from steps.config.optimizer_settings import in_steps
from steps.config.sampling import SAMPLING_OPTIONS, take_sampling
from steps.data.sources.step_files import COUNTS_FILE
from steps.data.tokens.samples import Samples
from steps.data.tokens.tokenize import tokenize_step
from steps.formats.run_result import require_result
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.run_conversations import counts_of
from steps.inference.generate import generate_step
from steps.shipped import OPTIONS, shipped_step
from steps.studies.figures import figure_of, line
from steps.studies.outputs import read_findings, write_findings, write_for_people
from steps.studies.rewards.reward_step import Reward, reward_step
from steps.training.branch_step import branch_step
from steps.training.config import TrainConfig
from steps.training.given_runs import plain_config
from steps.training.model_source import model_source
from steps.training.train_step import train_step

_FEWEST_PASSES = 0.5
_OF_THE_START = ("branch", "initial_weights", "output_path", "run_id", "may_cut", "frozen_model")


@dataclass(frozen=True)
class Rounds:
    """What `reward_rounds` returns.

    Attributes:
        runs: The training step of each round. The last one has the final model.
        rewards: The `reward_step` of each round, whose records are the samples with their rewards.
        curve: A step that plots the reward by round. It needs all the others.
    """

    runs: list[ExecutorStep]
    rewards: list[ExecutorStep]
    curve: ExecutorStep


@dataclass(frozen=True)
class RewardCurveConfig(IdentityConfig):
    rewards: Sequence[Any]
    runs: Sequence[Any]
    tokens: Sequence[Any]
    sequences: int  # How many each round trains on.
    output_path: str = runtime_field(default=this_output_path())


def reward_rounds(
    name: str,
    start: Any,
    config: TrainConfig,
    prompts: Any,
    reward: Reward,
    *,
    rounds: int,
    samples: int = 8,
    prompts_per_round: int | None = None,
    chat: bool = False,
    **options: Any,
) -> Rounds:
    """Make the steps that train `start`, a run or a Hugging Face model, on `reward(record)` of its own samples.

    Each round draws `samples` texts for each of the next `prompts_per_round` prompts, and trains on them for
    `config.steps` steps. So it is off-policy within a round: only its first step trains the model that drew them.
    A round is a branch of the one before, so more `rounds` leave the earlier ones cached.

    Args:
        config: The training of one round, at a constant rate. Of its `data`, only `validation` is used. Its objective
            is `Advantages()`, unless it has another that reads samples.
        options: Those of `Sampling`, such as `tokens` and `temperature`, and those of `ExecutorStep`.
    """
    require_int("rounds", rounds)
    require_int("samples, which are compared with each other,", samples, minimum=2)
    require_int("prompts_per_round", 1 if prompts_per_round is None else prompts_per_round)
    for option in options:
        require_choice(
            "an option of reward_rounds", option, [*SAMPLING_OPTIONS, *set(OPTIONS) - {"override_output_path"}]
        )
    sampling = take_sampling(options)
    config = _of_one_round(plain_config(config, "reward_rounds"))
    config = replace(config, resources=options.pop("resources", None) or config.resources)
    if (first := model_source(start).config) and (differing := differences_in_structure(config.model, first.model)):
        raise InputError(
            f"the rounds train the model that draws their samples, {start.name}; set {', '.join(differing)}"
        )
    runs, rewards, caches = list[ExecutorStep](), list[ExecutorStep](), list[ExecutorStep]()
    for done in range(rounds):
        folder, model = f"{name}/round-{done + 1:02d}", runs[-1] if runs else start
        drawn = generate_step(
            f"{folder}/samples",
            model,
            prompts,
            samples=samples,
            chat=chat,
            first_prompt=done * (prompts_per_round or 0),
            max_prompts=prompts_per_round,
            resources=config.resources,
            **vars(replace(sampling, seed=sampling.seed * 2**32 + done)) | options,
        )
        rewards.append(reward_step(f"{folder}/rewards", drawn, reward, **options))
        tokens = tokenize_step(
            f"{folder}/tokens", rewards[-1], tokenizer=start, format=Samples(too_long="cut"), **options
        )
        caches.append(tokens)
        data = Mixture(components={"samples": Component(tokens=tokens)}, validation=config.data.validation)
        runs.append(_train(f"{folder}/train", model, replace(config, data=data), done, options))
    curve = shipped_step(
        f"{name}/curve", _plot, RewardCurveConfig(rewards, runs, caches, config.steps * config.batch_size), {}
    )
    return Rounds(runs, rewards, curve)


def _of_one_round(config: TrainConfig) -> TrainConfig:
    require_int("steps", config.steps)
    require_type("model", config.model, ModelConfig)
    require_type("data", config.data, Mixture)
    require_type("optimizer", optimizer := config.optimizer, OptimizerConfig)
    require_type("objective", objective := config.objective or Advantages(), Objective)
    optimizer.check_config()
    follows_length = optimizer.weight_decay_ramp or any(rule.ramps for rule in rules_of(optimizer))
    if optimizer.lr_schedule != "constant" or optimizer.schedule or follows_length or config.batch_ramp:
        raise InputError(
            "a round must not depend on how many follow it, so nothing may decay or ramp; "
            'set lr_schedule="constant", and drop any schedule or ramp'
        )
    if objective.reads != "samples":
        raise InputError(f"rounds train on samples, which {type(objective).__name__} does not read; set objective=None")
    warmup = in_steps(optimizer.warmup, config.steps)
    return replace(config, objective=objective, optimizer=replace(optimizer, warmup=warmup))


def _train(name: str, model: Any, config: TrainConfig, done: int, options: dict[str, Any]) -> ExecutorStep:
    if done:
        changes = {"data": config.data, "steps": (done + 1) * config.steps}
        return branch_step(name, model, changes, at=done * config.steps, **options)
    if model_source(model).kind not in ("run", "search"):
        return train_step(name, replace(config, initial_weights=model, branch=None), **options)
    changes = {
        field.name: getattr(config, field.name) for field in fields(TrainConfig) if field.name not in _OF_THE_START
    }
    return branch_step(name, model, changes, weights_only=True, **options)


def _figures_of_round(config: RewardCurveConfig, done: int) -> dict[str, Any]:
    result, tokens = require_result(config.runs[done]), config.tokens[done]
    description, counts = read_description(tokens), read_findings(config.rewards[done], COUNTS_FILE)
    assert description
    passes = config.sequences / counts_of(tokens, description, result.held_out.seq_len).sequences
    del counts["format"]
    return {"round": done + 1, **counts, "passes": passes, "outcome": result.outcome}


def _plot(config: RewardCurveConfig) -> None:
    rounds = [_figures_of_round(config, done) for done in range(len(config.runs))]
    rewards, margins = [each["reward"] for each in rounds], [1.96 * (each["reward_stderr"] or 0) for each in rounds]
    headline = [
        f"The mean reward went from {rewards[0]:.4g} in round 1 to {rewards[-1]:.4g} in round {len(rounds)}.",
        "A round's samples are of training prompts, and precede its training. Score the last run on held-out ones.",
    ]
    headline += [f"Round {each['round']} has {each['outcome']}." for each in rounds if each["outcome"] != "success"]
    if (fewest := min(each["passes"] for each in rounds)) < _FEWEST_PASSES:
        headline.append(
            f"A round trained on only {fewest:.0%} of its samples; raise steps, or lower prompts_per_round."
        )
    table = [("round", "reward", "95% margin", "prompts with equal rewards", "samples cut", "passes over them")]
    for each, margin in zip(rounds, margins, strict=True):
        shares = f"{each['equal'] / each['groups']:.0%}", f"{each['cut'] / each['samples']:.0%}"
        table.append((str(each["round"]), f"{each['reward']:.4g}", f"{margin:.2g}", *shares, f"{each['passes']:.2g}"))
    trace = line(
        range(1, len(rounds) + 1), rewards, 0, mode="lines+markers", error_y={"type": "data", "array": margins}
    )
    figure = figure_of("Reward by round", "round", "mean reward, with its 95% interval", [trace], "category")
    write_findings(config.output_path, "rewards.json", {"headline": headline, "rounds": rounds})
    write_for_people(config.output_path, [*headline, "", *columns(table)], {"rewards": figure})
