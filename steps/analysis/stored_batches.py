"""The batch that a stored run read in any of its steps, as tokens and as documents."""

import itertools
import math
import numbers
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from executor.flags import choose_prefix
from executor.records.state import read_state
from executor.upkeep.inventory import Inventory
from infra import InputError
from infra.errors import require_int
from infra.storage import normalise
from steps.analysis.stored_data import StoredData
from steps.formats.run_result import kept_checkpoints, latest_of, read_result
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.tokenizer_files import read_tokenizer
from steps.training.own_code.trained_model import RunModel

if TYPE_CHECKING:
    from steps.core.batches.inputs import Batch
    from steps.core.batches.reading import SequenceRead
    from steps.core.model.sharded import ShardedModel


@dataclass(init=False, repr=False, eq=False)
class Document(str):
    """The text of a document or a conversation, as far as it lies in one sequence of a batch. It is a `str`.

    Attributes:
        component: The name of the mixture's component that it comes from.
        cache: The folder of that component's token cache.
        start, end: Its range of tokens in that cache.
        row: The number of its sequence in the batch, from 0.
        is_rejected: Whether it is the rejected side of a pair. The chosen side comes just before it in its row.
        tokens: Its ids, as a list.
        scored: How many of those the step was asked to predict.
        loss: Their mean cross-entropy at the checkpoint that was asked for, or None.
    """

    component: str
    cache: str
    start: int
    end: int
    row: int
    is_rejected: bool
    tokens: list[int]
    scored: int
    loss: float | None


@dataclass(frozen=True, eq=False, repr=False)
class StoredBatch:
    """What `load_batch` returns.

    Attributes:
        step: The step that read it.
        texts: A `Document` for each piece of text, in the order of the rows or, with a checkpoint, worst loss first.
        tokens, targets: The model's input and the ids that follow it, as arrays with a row for each sequence.
        scored: An array that is True where a target counts towards the loss.
        is_skipped: Whether the run is a branch that passes over this batch.
    """

    step: int
    texts: list[Document]
    tokens: Any
    targets: Any
    scored: Any
    is_skipped: bool

    def __repr__(self) -> str:
        return f"<StoredBatch of step {self.step:,}: {len(self.tokens):,} sequences, {len(self.texts):,} documents>"


def load_batch(
    run: str | os.PathLike,
    step: int,
    *,
    checkpoint: int | None = None,
    prefix: str | os.PathLike | None = None,
    trust_code: bool = False,
) -> StoredBatch:
    """Return the batch that a run reads in `step`. The run need not have finished, or have reached that step.

    `run` is one of `load_runs`, a result of `run_steps`, a folder, or a name under `prefix`. With `checkpoint`, the
    step of one that the run has kept, each document gets its loss under those weights. `trust_code` is as for
    `load_model`.
    """
    stored = StoredData(_folder_of(run, prefix), prefix)
    require_int("step", step := _as_int(step))
    if step > stored.steps:
        raise InputError(f"{stored.folder} ends at step {stored.steps:,}, so it has no batch {step:,}; name another")
    model = None if checkpoint is None else _model_at(_as_int(checkpoint), stored, trust_code)
    trainer = stored.trainer_of(step)
    sequences, batch = trainer.loader.whole_batch(step, has_objective=bool(trainer.config.rebuilt("objective")))
    texts = list(_documents(sequences, batch, model and _token_losses(model, batch)))
    if model:
        texts.sort(key=_badness, reverse=True)
    is_skipped = bool(trainer.branch and step in trainer.branch.skip)
    return StoredBatch(step, texts, batch.tokens, batch.targets, batch.scored > 0, is_skipped)


def _folder_of(run: Any, prefix: str | os.PathLike | None) -> str:
    if not isinstance(run, str | os.PathLike) or not os.fspath(run):
        raise InputError(f"load_batch takes one run of load_runs, a folder or a name, not {run!r:.80}")
    if "/" in os.fspath(run) and read_state(folder := normalise(os.fspath(run))):
        return folder
    return Inventory(choose_prefix(prefix)).find(os.fspath(run)).path


def _as_int(step: Any) -> Any:
    """A step that was taken from a DataFrame is a NumPy number, and often a float."""
    is_whole = isinstance(step, numbers.Real) and not isinstance(step, bool) and float(step).is_integer()
    return int(step) if is_whole else step


def _model_at(step: int, stored: StoredData, trust_code: bool) -> "ShardedModel":
    require_int("checkpoint", step)
    if step not in (kept := stored.checkpoints()):
        remedy = f"use {latest_of(kept)}" if kept else "it has kept none"
        raise InputError(f"{stored.folder} has no checkpoint at step {step:,}; {remedy}")
    folder, maker = kept[step]
    is_finished = read_result(maker.folder) is not None
    if not is_finished and (maker.config.has_own_class("model") or maker.config.rebuilt("adapter")):
        raise InputError("a run with a model class of its own or an adapter can be loaded only once it has ended")
    from steps.core.inference.finished_model import checkpoint_on_one_device, model_on_one_device

    if is_finished:
        return model_on_one_device(folder, config=RunModel.of(None, trust_code).load(maker.folder), step=step)
    return checkpoint_on_one_device(kept_checkpoints(folder)[step], maker.config.rebuilt("model"), step)


def _token_losses(model: "ShardedModel", batch: "Batch") -> Any:
    import numpy as np

    rows = (type(batch)(*(part[row : row + 1] for part in batch[:4])) for row in range(len(batch.tokens)))
    return -np.concatenate([model.log_probabilities(model.place(row, 1)) for row in rows])


def _documents(sequences: list["SequenceRead"], batch: "Batch", losses: Any) -> Iterator[Document]:
    files = {path: read_tokenizer(path) for path in {sequence.cache.path for sequence in sequences}}
    encoders = {path: each and TextEncoder(each) for path, each in files.items()}
    for row, (component, cache, ranges) in enumerate(sequences):
        ids, encoder, first = [int(batch.tokens[row, 0]), *batch.targets[row].tolist()], encoders[cache.path], 0
        if not cache.conversations:
            (start, end), separator = ranges[0], cache.vocabulary.separator
            ends = [start + index + 1 for index, each in enumerate(ids[:-1]) if each == separator]
            ranges = list(itertools.pairwise([start, *ends, end]))
        for number, (start, end) in enumerate(ranges):
            own, targets = ids[first : first + end - start], slice(max(first - 1, 0), first + end - start - 1)
            text = encoder.decode(own, with_special=bool(cache.conversations)) if encoder else " ".join(map(str, own))
            document, is_scored = Document(text), batch.scored[row, targets] > 0
            document.component, document.cache, document.row, document.tokens = component, cache.path, row, own
            document.start, document.end = cache.first + start, cache.first + end
            document.is_rejected = cache.holds == "pairs" and number % 2 == 1
            document.scored = int(is_scored.sum())
            has_loss = losses is not None and document.scored
            document.loss = float(losses[row, targets][is_scored].mean()) if has_loss else None
            first += end - start
            yield document


def _badness(document: Document) -> float:
    """A loss that is NaN is the worst of all."""
    if document.loss is None:
        return -math.inf
    return math.inf if math.isnan(document.loss) else document.loss
