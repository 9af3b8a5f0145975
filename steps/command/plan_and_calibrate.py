"""The subcommands of the planner: plan and calibrate."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executor.exits import FAILED, OK
from infra import InputError, ResourceConfig, machine
from infra.errors import require_number
from steps.analysis.layout_search import plans_table
from steps.command.base import Command, Report, show_lines
from steps.command.planned_job import job_to_plan, read_model, rule_to_compile
from steps.planner import find_hardware, rank_layouts
from steps.planner.hardware import GIB
from steps.planner.layout import RECOMPUTE, RUNTIMES, SHARDING
from steps.training.compiling import compile_elsewhere, summarise_compiled

_SEARCHED = ("tp", "pp", "ep", "cp", "fsdp", "micro_batch", "recompute", "sharding")
_ROWS_SHOWN = 10


def plan(arguments: argparse.Namespace, report: Report) -> int:
    require_number("--margin-gib", arguments.margin_gib)
    names = [arguments.hardware] if os.path.isfile(arguments.hardware) else arguments.hardware.split(",")
    kinds = [find_hardware(name.strip()) for name in names]
    described = read_model(arguments.model, arguments.overrides)
    job = job_to_plan(arguments, described, kinds)
    fixed = {name: values for name in _SEARCHED if (values := getattr(arguments, name))}
    fixed |= {"stage_layers": [tuple(arguments.stage_layers)]} if arguments.stage_layers else {}
    fixed |= {"sequence_parallel": [False]} if arguments.no_sequence_parallel else {}
    other_runtimes_fields = {"sharding", "sequence_parallel", "stage_layers"} if job.runtime == "jax" else {"fsdp"}
    if wrong := sorted(fixed.keys() & other_runtimes_fields):
        raise InputError(
            f"{wrong[0].replace('_', ' ')} is not a choice for --runtime {job.runtime}; drop it, or change the runtime"
        )
    hardware = kinds[0] if len(kinds) == 1 else kinds
    found = rank_layouts(job, hardware, arguments.devices, margin_bytes=arguments.margin_gib * GIB, **fixed)
    plans = [each.as_json() for each in (found if arguments.json else found[:_ROWS_SHOWN])]
    report |= {"runtime": job.runtime, "parameters": job.shape.parameters, "plans": plans}
    title = f"Estimates for {job.shape.parameters:,} parameters in {job.runtime}; {len(found):,} fit."
    if job.has_float8 and not kinds[0].multiplies_float8:
        title += f" {kinds[0].name} has no FP8 units, so FP8 only slows it down."
    show_lines(arguments, [title, "", *plans_table(plans)])
    if not arguments.compile:
        return OK
    show_lines(arguments, ["Compiling the first, which may take minutes."])
    plans[0] |= (compiled := compile_elsewhere(rule_to_compile(described, job, arguments.trust_code), found[0]))
    show_lines(arguments, [f"  compiled: {summarise_compiled(compiled, found[0])}"])
    return FAILED if "compiler_error" in compiled else OK


def calibrate(arguments: argparse.Namespace, report: Report) -> int:
    from steps.core.mesh.hosts import start_jax

    output = Path(arguments.output).expanduser()
    if output.exists():
        find_hardware(str(output.absolute()))  # Raises unless it is a hardware file: overwrite no other kind.
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent} for --output; make it first")
    if machine.gpus() or machine.tpu_chips():
        import jax

        jax.devices()
    else:
        start_jax(ResourceConfig())
    from steps.core.calibration import calibrate

    text = calibrate().to_json()
    output.write_text(f"{text}\n")
    report |= {"path": str(output), "hardware": json.loads(text)}
    show_lines(arguments, [*text.splitlines(), f"Written to {output}; pass that to `stepstone plan --hardware`."])
    return OK


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_list(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",")]

    comma_list.__name__ = "comma list"
    return comma_list


def _plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="of a recipe")
    add(
        "--model",
        required=True,
        metavar="FILE",
        help="a config.json, a recipe, a finished run, or module:NAME in Python",
    )
    add(
        "--hardware",
        required=True,
        metavar="NAME",
        help="from the catalogue, or a file; A,B for a pipeline over two kinds",
    )
    add("--devices", required=True, type=int, metavar="N")
    add("--seq-len", type=int, metavar="S")
    add("--global-batch", type=int, metavar="B")
    add("--layers", type=int, metavar="L", help="in place of the model's own number")
    add("--steps", type=int, metavar="N", help="to have the whole run's time and device-hours")
    add("--margin-gib", type=float, default=0, metavar="G", help="keep this much of each device unreserved")
    add("--runtime", choices=RUNTIMES, help="jax, unless a flag needs megatron, or a config.json is of DeepSeek's kind")
    add("--precision", choices=["bfloat16", "float32", "float8"], help="of matmuls; bfloat16, and on a CPU float32")
    add("--compile", action="store_true", help="also compile the first layout's step with the hardware's own compiler")
    add("--trust-code", action="store_true", help="let --compile run a block's code that somebody else's run stored")
    add = parser.add_argument_group("a value or a comma list is fixed, and the rest is searched").add_argument
    for name in ("micro-batch", "tp", "pp", "ep", "cp", "fsdp"):
        add(f"--{name}", type=_list_of(int), metavar="N")
    add("--recompute", type=_list_of(str), metavar="|".join(RECOMPUTE))
    add("--sharding", type=_list_of(str), metavar="|".join(SHARDING), help="for megatron; optimizer unless given")
    add("--stage-layers", type=_list_of(int), metavar="N,N", help="an uneven pipeline's layers, stage by stage")
    add("--no-sequence-parallel", action="store_true")


def _calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="hardware.json", metavar="FILE", help="default hardware.json")


COMMANDS = [
    Command("plan", "which layouts fit, and which is fastest", _plan_arguments, plan),
    Command("calibrate", "measure this machine for the planner", _calibrate_arguments, calibrate),
]
