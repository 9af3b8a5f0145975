"""The subcommands that use a model: eval and sample."""

import argparse
import json
import os

from executor.exits import OK
from executor.flags import choose_prefix
from infra import InputError
from infra.errors import require_int, require_number
from infra.table import columns
from infra.text import read_text
from steps.command.base import Command, Report, show_lines
from steps.config.sampling import Sampling
from steps.data.standard_tasks import STANDARD_TASKS, standard_task
from steps.data.tasks import Task
from steps.inference.model_runner import ModelRunner, find_model, items_of
from steps.inference.tasks.scoring import scores_table
from steps.inference.writer import as_prompt
from steps.training.own_code.trained_model import RunModel

_MODEL_HELP = "a name on the Hugging Face hub, a folder with such a model, or a finished run by path or name"


def evaluate(arguments: argparse.Namespace, report: Report) -> int:
    if (arguments.file is None) == (arguments.task is None):
        raise InputError("eval takes either a FILE of text or --task FILE; pass one")
    if arguments.task is None and (arguments.items or arguments.shots or arguments.chat):
        raise InputError("--items, --shots and --chat are for a task; pass --task FILE in place of the text")
    return _evaluate_text(arguments, report) if arguments.task is None else _evaluate_task(arguments, report)


def _evaluate_task(arguments: argparse.Namespace, report: Report) -> int:
    given, options = arguments.task, {"shots": arguments.shots, "chat": arguments.chat}
    is_standard = given in STANDARD_TASKS and not os.path.isfile(given)
    task = standard_task(given, **options) if is_standard else Task(given, **options)
    items = items_of(task)
    model = _load(arguments)
    from steps.core.mesh.hosts import keep_freed_memory

    keep_freed_memory()
    scores = model.score_items(items, task.answers)
    report |= scores.as_json()
    show_lines(arguments, scores_table({given: scores}))
    if arguments.items:
        report["items"] = scores.items
        show_lines(arguments, ["", *map(json.dumps, scores.items)])
    return OK


def _evaluate_text(arguments: argparse.Namespace, report: Report) -> int:
    text = read_text(arguments.file)
    report |= _load(arguments).score_text(text)
    show_lines(arguments, columns([(name.replace("_", " "), f"{value:,.7g}") for name, value in report.items()]))
    return OK


def sample(arguments: argparse.Namespace, report: Report) -> int:
    require_int("--tokens", arguments.tokens)
    require_int("--seed", arguments.seed, minimum=0)
    require_number("--temperature", arguments.temperature)
    require_number("--top-p", arguments.top_p, 0, 1)
    options = {name: getattr(arguments, name) for name in ("tokens", "temperature", "top_k", "top_p", "stop", "seed")}
    sampling = Sampling(**options).checked()
    [(completion, count, _)] = _load(arguments).write([as_prompt(arguments.prompt, chat=arguments.chat)], sampling)
    report |= {"prompt": arguments.prompt, "completion": completion, "tokens": count}
    show_lines(arguments, (completion if arguments.chat else arguments.prompt + completion).split("\n"))
    return OK


def _load(arguments: argparse.Namespace) -> ModelRunner:
    folder = find_model(arguments.model, choose_prefix(arguments.prefix))
    return ModelRunner(folder, RunModel.of(None, arguments.trust_code))


def _model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--trust-code", action="store_true", help="run a block's code that somebody else's run stored")


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    _model_arguments(parser)
    # With nargs="?", argparse would refuse a FILE that follows a flag.
    parser.add_argument("file", metavar="FILE", help="text, taken as one document; not with --task").required = False
    parser.add_argument("--task", metavar="FILE", help=f"a task's items, or one of {', '.join(STANDARD_TASKS)}")
    parser.add_argument("--shots", type=int, default=0, metavar="N", help="solved examples before each item")
    parser.add_argument("--chat", action="store_true", help="ask the task through the model's chat template")
    parser.add_argument("--items", action="store_true", help="also give the scores of each item")


def _sample_arguments(parser: argparse.ArgumentParser) -> None:
    _model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--chat", action="store_true", help="take the prompt as a user's message, and give the reply")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="at most this many (default 64)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default 0.8)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among only the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw among the likeliest that add up to P"
    )
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    parser.add_argument("--seed", type=int, default=0)


COMMANDS = [
    Command("eval", "a model's loss on a text file, or its scores on a task", _eval_arguments, evaluate),
    Command("sample", "continue a prompt", _sample_arguments, sample),
]
