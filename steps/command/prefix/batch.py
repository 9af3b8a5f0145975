"""The subcommand that prints the batch of one step of a run."""

import argparse
import json

from executor.exits import OK
from infra.table import columns
from infra.units import plural
from steps.analysis.stored_batches import Document, load_batch
from steps.analysis.stored_data import StoredData
from steps.command.base import STEP_HELP, Command, Report, open_inventory, show_lines

_SHOWN_CHARACTERS = 80


def batch(arguments: argparse.Namespace, report: Report) -> int:
    run = open_inventory(arguments).find(arguments.step, prefers_running=True)
    options = {name: getattr(arguments, name) for name in ("checkpoint", "prefix", "trust_code")}
    found = load_batch(run.path, arguments.number, **options)
    report |= {"output_path": run.path, "step": found.step, "is_skipped": found.is_skipped}
    report["documents"] = [{"text": str(document), **vars(document)} for document in found.texts]

    sizes = f"{plural(len(found.tokens), 'sequence')} with {plural(len(found.texts), 'document')}"
    lines = [f"Step {found.step:,} of {run.key} {'skips' if found.is_skipped else 'reads'} {sizes}."]
    caches = sorted({(document.component, document.cache) for document in found.texts})
    lines += [f"The tokens of {component} are in {cache}." for component, cache in caches]
    headings = ("ROW", "COMPONENT", "TOKENS", "SCORED", "LOSS", "TEXT")
    rows = [headings, *(_cells_of(document, is_whole=arguments.full) for document in found.texts)]
    lines += ["", *columns(rows if arguments.checkpoint else [(*row[:4], row[5]) for row in rows])]
    if not arguments.checkpoint and (kept := StoredData(run.path, arguments.prefix).checkpoints()):
        nearest = max((step for step in kept if step < found.step), default=min(kept))
        lines += ["", f"To rank them by their loss, add --checkpoint {nearest}."]
    show_lines(arguments, lines)
    return OK


def _cells_of(document: Document, *, is_whole: bool) -> tuple[str, ...]:
    is_cut = not is_whole and len(document) > _SHOWN_CHARACTERS
    text = json.dumps(document[:_SHOWN_CHARACTERS] if is_cut else document, ensure_ascii=False) + "…" * is_cut
    loss = "" if document.loss is None else f"{document.loss:.3f}"
    component = document.component + " (rejected)" * document.is_rejected
    return str(document.row), component, f"{document.start}:{document.end}", str(document.scored), loss, text


def _arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("step", metavar="STEP", help=STEP_HELP)
    add("number", type=int, metavar="N", help="the training step, from 1")
    add("--checkpoint", type=int, metavar="M", help="rank the documents by their loss under the weights of step M")
    add("--full", action="store_true", help="print each document whole")
    add("--trust-code", action="store_true", help="run a block's code that somebody else's run stored")


COMMANDS = [Command("batch", "the documents that a run read in one of its steps", _arguments, batch)]
