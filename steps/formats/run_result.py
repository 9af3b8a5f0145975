"""Read and write `result.json`, which a run saves beside its checkpoints when it ends."""

import dataclasses
import json
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for
from steps.config.run_length import TrainingSize
from steps.formats.checkpoint_files import sealed_checkpoints, step_of
from steps.formats.skipped_steps import SKIPPED, logged_too_many_skips
from steps.formats.stored_adapter import StoredAdapter

FORMAT = 1
ADAPTER_FORMAT = 2  # A reader of format 1 would look for the whole model in the checkpoints.

Outcome = Literal["success", "diverged"]


@dataclass(frozen=True)
class HeldOutText:
    """The text on which a run was evaluated. Scores compare only between runs for which this is equal."""

    sets: dict[str, str]  # A label for the tokens of each set, by the set's name.
    sequences: int | None  # The most sequences that were taken from each set.
    seq_len: int
    overlap: int


@dataclass(frozen=True)
class RunResult:
    folder: str
    outcome: Outcome
    step: int
    metrics: dict[str, float | None]  # The last row of `metrics.jsonl` but for its layers. What was not finite is None.
    size: TrainingSize
    seed: int
    held_out: HeldOutText
    tokenizer_digest: str | None
    checkpoint_names: list[str]  # Oldest first.
    model_fields: dict[str, Any]
    has_own_block: bool
    begin: tuple[int, ...] = ()  # The ids with which each training document began.
    hardware: tuple[str, ...] = ()  # Each kind on which it trained. Earlier releases did not record this.
    adapter: StoredAdapter | None = None

    @property
    def checkpoints(self) -> dict[int, str]:
        """The folder of each checkpoint by its step, oldest first."""
        return {step_of(name): f"{self.folder}/checkpoints/{name}" for name in self.checkpoint_names}

    def require_success(self) -> None:
        if self.outcome != "success":
            raise InputError(
                f"the run in {self.folder} has {self.outcome}, so it has no final weights; use another run"
            )

    @property
    def final_checkpoint(self) -> str:
        self.require_success()
        return f"{self.folder}/checkpoints/{self.checkpoint_names[-1]}"

    @property
    def judged_by(self) -> str:
        """The prefix of the scores by which the run is judged: those of its weights, or else those of their average."""
        return "eval_ema" if "eval_ema/loss" in self.metrics and "eval/loss" not in self.metrics else "eval"

    def held_out_score(self, measure: str) -> float | None:
        """Return the last "loss" or "bpb" by which the run is judged."""
        return self.metrics.get(f"{self.judged_by}/{measure}") if self.outcome == "success" else None

    def with_scores(self, scores: dict[str, float], held_out: HeldOutText) -> "RunResult":
        """Return this result with the held-out scores of another evaluation in place of its own."""
        kept = {name: value for name, value in self.metrics.items() if not name.startswith("eval")}
        return dataclasses.replace(self, metrics=kept | scores, held_out=held_out)

    def require_score(self, measure: str) -> float:
        if (score := self.held_out_score(measure)) is None:
            raise InputError(f"the run in {self.folder} has no held-out {measure}; use one that was evaluated")
        return score

    def why_no_checkpoint_at(self, step: int) -> str | None:
        """Return an error message for a step that needs the checkpoint at `step`, or None if the run kept it."""
        if step in self.checkpoints:
            return None
        lacking = f"{self.folder.rpartition('/')[2]} has no checkpoint at step {step:,}"
        remedies = [f"use at={latest_of(self.checkpoints)}"] if self.checkpoints else []
        if self.outcome != "success" and step >= self.step:
            return f"{lacking}, since it {self.outcome}; {remedies[0] if remedies else 'use another run'}"
        return f"{lacking}; {', or '.join([*remedies, 'train it again with --force'])}"


def latest_of(steps: Iterable[int]) -> str:
    """Offer the last few of a run's checkpoints as a remedy."""
    return " or ".join(map(str, list(steps)[-8:]))


def means_over_sets(metrics: Mapping[str, float | None], prefix: str) -> dict[str, float]:
    """Return `macro_loss` and `macro_bpb`, in which each held-out set counts equally, whatever its size."""
    sets = [name.removesuffix("loss") for name in metrics if re.fullmatch(f"{prefix}/.+/loss", name)]
    scores: dict[str, list[Any]] = {kind: [metrics.get(each + kind) for each in sets] for kind in ("loss", "bpb")}
    return {
        f"{prefix}/macro_{kind}": statistics.fmean(each) for kind, each in scores.items() if each and None not in each
    }


def write_result(result: RunResult) -> None:
    held_out = dataclasses.asdict(result.held_out)
    stored = {
        "format": FORMAT,
        "outcome": result.outcome,
        "step": result.step,
        **result.metrics,
        "training": result.size,
        "seed": result.seed,
        "tokenizer_digest": result.tokenizer_digest,
        "begin": result.begin,
        "hardware": result.hardware,
        "held_out_sets": held_out.pop("sets"),
        "held_out": held_out,
        "checkpoint": f"checkpoints/{result.checkpoint_names[-1]}" if result.checkpoint_names else None,
        "checkpoints": result.checkpoint_names,
        "model": result.model_fields,
        "own_block": result.has_own_block,
    }
    if result.adapter:
        stored |= {"format": ADAPTER_FORMAT, "adapter": result.adapter}
    store_for(result.folder).write(f"{result.folder}/result.json", json.dumps(stored, indent=1, default=vars).encode())


def read_result(folder: str) -> RunResult | None:
    """Read `result.json`. Return None if it is missing, or was written by a step that is not a training run."""
    if (data := store_for(folder).read(url := f"{folder}/result.json")) is None:
        return None
    try:
        stored = json.loads(data)
        if not isinstance(stored, dict) or "checkpoint" not in stored:
            return None
        require_format(folder, stored["format"], ADAPTER_FORMAT)
        if "optim/loss_scale" in stored and SKIPPED not in stored and logged_too_many_skips(folder):
            stored["outcome"] = "diverged"
        return RunResult(
            folder=folder,
            outcome=stored["outcome"],
            step=stored.get("step", 0),
            metrics={name: value for name, value in stored.items() if "/" in name},
            size=TrainingSize(*(stored["training"][field.name] for field in dataclasses.fields(TrainingSize))),
            seed=stored["seed"],
            held_out=HeldOutText(
                stored["held_out_sets"], *(stored["held_out"][name] for name in ("sequences", "seq_len", "overlap"))
            ),
            tokenizer_digest=stored.get("tokenizer_digest"),
            checkpoint_names=stored.get("checkpoints", []),
            model_fields=stored.get("model", {}),
            has_own_block=stored.get("own_block", False),
            begin=tuple(stored.get("begin", ())),
            hardware=tuple(stored.get("hardware", ())),
            adapter=StoredAdapter.from_json(stored["adapter"]) if "adapter" in stored else None,
        )
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{url} is damaged; restore it, or redo that run with --force") from None


def kept_checkpoints(folder: str) -> dict[int, str]:
    """Return the folder of each checkpoint of a run by its step, whether or not the run has finished."""
    if result := read_result(folder):
        return result.checkpoints
    return {step_of(name): f"{folder}/checkpoints/{name}" for name in sealed_checkpoints(folder)}


def require_result(folder: str) -> RunResult:
    if (result := read_result(folder)) is None:
        raise InputError(f"{folder} has no result.json of a finished run; restore it, or redo that run with --force")
    return result
