"""Score and sample a trained model from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from executor import ExecutorStep, InputError
from executor.flags import choose_prefix
from executor.graph import Graph, Node
from executor.planning.plan import Plan
from executor.planning.selection import Selection
from infra.errors import require_choice, require_type
from steps.config.sampling import SAMPLING_OPTIONS, Sampling
from steps.data.tasks import Task
from steps.inference.model_runner import ModelRunner, find_model, items_of
from steps.inference.writer import Prompt, as_prompt
from steps.training.model_source import model_source
from steps.training.own_code.trained_model import RunModel


class LoadedModel:
    """A model in float32 on one device of this process, as `load_model` returns it. Its first use loads the weights."""

    def __init__(self, folder: str, model: RunModel | None = None) -> None:
        self._runner = ModelRunner(folder, model or RunModel())

    def __repr__(self) -> str:
        return f"<LoadedModel {self._runner.folder}>"

    def score(self, text: str) -> dict[str, Any]:
        """Score a text as one document. Return its `loss`, `bits_per_byte`, `tokens`, `bytes` and `windows`."""
        return self._runner.score_text(text)

    def log_probability(self, context: str, continuation: str) -> float:
        """Return the log-probability, in nats, that `continuation` follows `context`. No space is put between them."""
        return self._runner.log_probability(context, continuation)

    def score_task(self, task: Task) -> dict[str, Any]:
        """Score a downstream task. Return each metric with its standard error, and the scores of all `items`."""
        require_type("the task", task, Task)
        scores = self._runner.score_items(items_of(task), task.answers)
        return scores.as_json() | {"items": scores.items}

    def generate(
        self,
        prompt: str | Sequence[Prompt],
        *,
        tokens: int = 64,
        temperature: float = 0.8,
        seed: int = 0,
        **sampling: Any,
    ) -> Any:
        """Return the text that follows a prompt, or for a list of prompts the list of their texts.

        Each has at most `tokens` tokens. A temperature of 0 takes the likeliest. The further options are those of
        `Sampling`: `top_k`, `top_p`, `stop` and `stop_tokens`.
        """
        is_one = isinstance(prompt, str)
        return self._write(
            prompt, is_one, False, {"tokens": tokens, "temperature": temperature, "seed": seed} | sampling
        )

    def chat(
        self,
        messages: Prompt | Sequence[Prompt],
        *,
        tokens: int = 64,
        temperature: float = 0.8,
        seed: int = 0,
        **sampling: Any,
    ) -> Any:
        """Return the reply to a user's message, or to a list of messages, each with its `role` and `content`.

        For a list of either, return the list of replies. The options are those of `generate`.
        """
        is_one = not isinstance(messages, list | tuple) or any(isinstance(each, Mapping) for each in messages)
        return self._write(
            messages, is_one, True, {"tokens": tokens, "temperature": temperature, "seed": seed} | sampling
        )

    def _write(self, given: Any, is_one: bool, chat: bool, options: dict[str, Any]) -> str | list[str]:
        for name in options:
            require_choice("an option of sampling", name, SAMPLING_OPTIONS)
        if not is_one and (isinstance(given, Mapping | bytes) or not isinstance(given, Iterable)):
            raise InputError(f"generate takes a prompt or a list of prompts, not {given!r:.80}")
        prompts = [as_prompt(each, chat=chat) for each in ([given] if is_one else given)]
        texts = [each.text for each in self._runner.write(prompts, Sampling(**options).checked())]
        return texts[0] if is_one else texts


def load_model(
    run: ExecutorStep | str | os.PathLike, prefix: str | os.PathLike | None = None, *, trust_code: bool = False
) -> LoadedModel:
    """Load the final weights of a run, or a Hugging Face model.

    `run` is one of `load_runs`, a result of `run_steps`, a folder, a step or its name under `prefix`, or a name on the
    Hugging Face hub. A run with a block of its own brings its code along. Unless one of your own runs stored that
    code, it runs only with `trust_code`.
    """
    place = choose_prefix(prefix)
    if isinstance(run, ExecutorStep):
        node = _finished_node(run, place)
        declared = node.config.model if model_source(node.step).kind == "run" else None
        return LoadedModel(node.path, RunModel.of(declared, trust_code))
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"load_model takes one run, step, folder or name, not {run!r:.80}")
    return LoadedModel(find_model(os.fspath(run), place), RunModel.of(None, trust_code))


def _finished_node(step: ExecutorStep, prefix: str) -> Node:
    plan = Plan.of(Graph([step], prefix), Selection.of((), (), ()))
    node = plan.graph.by_step.get(step)
    entry = plan.entries[node] if node else None
    if entry and (entry.state == "blocked" or (entry.state == "cached" and entry.drift)):
        why = entry.reason if entry.state == "blocked" else "; ".join(map(str, entry.drift))
        raise InputError(
            f"{step.name} would now be made differently ({why}); "
            "redo what has drifted with --force, or keep it with --accept"
        )
    if not node or not entry or entry.state != "cached":
        raise InputError(f"{step.name} has not finished under {prefix}; run it first, or pass its prefix=")
    return node
