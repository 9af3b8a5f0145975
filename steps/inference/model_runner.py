"""Find a stored model, and run it in this process. `load_model`, `stepstone eval` and `stepstone sample` share this."""

import math
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

from executor.step import substitute
from executor.upkeep.inventory import Inventory
from infra import InputError
from infra.errors import require_type
from infra.storage import normalise, store_for
from infra.storage.schemes import is_remote
from steps.config.sampling import Sampling
from steps.data.answers import Answers
from steps.data.tasks import Item, Task, as_stored, read_items
from steps.formats.huggingface.model_families import read_config
from steps.formats.run_result import read_result
from steps.formats.task_scores import TaskScores
from steps.formats.text_encoding import TextEncoder
from steps.inference.tasks.open_questions import are_open, score_answers
from steps.inference.tasks.scoring import encode_pairs, score_items
from steps.inference.writer import Prompt, Writer, Written
from steps.training.own_code.trained_model import RunModel
from steps.weights.fetch import download

if TYPE_CHECKING:
    from steps.core.inference.continuations import ContinuationScorer
    from steps.core.inference.sampling import Sampler
    from steps.core.model.sharded import ShardedModel


class ModelRunner:
    """A model in float32 on one device. JAX and the weights are loaded only once the input has been checked."""

    def __init__(self, folder: str, model: RunModel) -> None:
        if result := read_result(folder):
            result.require_success()
        elif "checkpoints" in store_for(folder).children(folder).folders:
            raise InputError(f"the run in {folder} has not finished, so it has no final weights; finish it first")
        else:
            read_config(folder)
        self.folder, self._encoder = folder, TextEncoder.of_model(folder)
        # A block's code is loaded at once, so that a refusal comes from the call that can be corrected.
        self._config = model.load(folder) if result and result.has_own_block else None

    def score_text(self, text: str) -> dict[str, Any]:
        ids = self._encoder.encode_document(text := _checked("the text", text))
        if len(ids) < 2:
            raise InputError(f"the text has {len(ids)} tokens, and scoring needs two; give it more text")
        from steps.core.inference.continuations import nats_of_text

        nats, scored, size = nats_of_text(self._model, ids), len(ids) - 1, len(text.encode())
        scores = {"loss": nats / scored, "tokens": scored, "bits_per_byte": nats / math.log(2) / size, "bytes": size}
        return scores | {"windows": math.ceil(scored / self._model.config.max_seq_len)}

    def log_probability(self, context: str, continuation: str) -> float:
        requests = encode_pairs([(_checked("context", context), _checked("continuation", continuation))], self._encoder)
        return self._scorer.score(requests)[0].log_probability

    def score_items(self, items: list[Item], answers: Answers) -> TaskScores:
        if are_open(items):
            return score_answers(items, answers.checked(), self._writer, self._sampler)
        longest = self._model.config.max_seq_len
        (scores,) = score_items({"the task": items}, self._encoder, self._scorer.score, longest).values()
        return scores

    def write(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Written]:
        encoded = [self._writer.encode(prompt) for prompt in prompts]
        return self._writer.write(self._sampler, encoded, sampling) if encoded else []

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.folder, self._encoder)

    @cached_property
    def _model(self) -> "ShardedModel":
        from steps.core.inference.finished_model import model_on_one_device

        return model_on_one_device(self.folder, config=self._config)

    @cached_property
    def _sampler(self) -> "Sampler":
        from steps.core.inference.sampling import Sampler

        return Sampler(self._model)

    @cached_property
    def _scorer(self) -> "ContinuationScorer":
        from steps.core.inference.continuations import ContinuationScorer

        return ContinuationScorer(self._model)


def find_model(wanted: str, prefix: str) -> str:
    """Return a model's folder. `wanted` is tried as a folder, then as a step's name, and then as a name on the hub."""
    if is_remote(wanted) or os.path.isdir(os.path.expanduser(wanted)):
        return normalise(wanted)
    if any(store_for(prefix).children(prefix)):
        inventory = Inventory(prefix)
        names = {step.state.name for step in inventory.steps} | {*inventory.recorded_names().values()}
        is_in_our_folders = "/" in wanted and any(name.startswith(wanted.rpartition("/")[0] + "/") for name in names)
        is_misspelt = is_in_our_folders and get_close_matches(wanted, names, cutoff=0.9)
        if inventory.matching(f"^{re.escape(wanted)}$") or inventory.chosen_by(wanted) or is_misspelt:
            return inventory.find(wanted, exactly=True).path
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", wanted):
        return download(wanted)
    raise InputError(f"there is no folder {wanted!r}; name a finished run, a model's folder, or a model on the hub")


def items_of(task: Task) -> list[Item]:
    """Read a task's items outside any experiment."""

    def path_of(marker: Any) -> str:
        if not isinstance(getattr(marker, "path", None), str):
            raise InputError("outside an experiment, a task's source cannot be a step; pass the path of its output")
        return marker.path

    return read_items(substitute(as_stored(task), path_of))


def _checked(name: str, text: str) -> str:
    """Return the text without half surrogate pairs, which a tokenizer refuses."""
    require_type(name, text, str)
    return text.encode(errors="replace").decode()
