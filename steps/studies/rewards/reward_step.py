"""Score samples with a user's function, and compare each with the other samples of its prompt."""

import hashlib
import itertools
import math
import numbers
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from executor import ExecutorStep, InputError, current_attempt, recorded_field
from infra.units import plural
from steps.data.curation.config import CurationConfig, curation_step
from steps.data.record_parts import Parts, as_line, write_dataset_card
from steps.data.shard_map import ShardMap
from steps.data.sources.files import File, list_files
from steps.data.sources.records import Record, RecordFile
from steps.data.sources.source import as_corpus
from steps.data.sources.step_files import COUNTS_FILE
from steps.formats.summary_file import write_summary
from steps.formats.task_scores import standard_error
from steps.studies.outputs import write_findings

Reward = Callable[[Record], float]

_EQUAL_REWARDS = 1e-9  # Relative to their size. Rewards that differ by less differ only by rounding.


@dataclass(frozen=True, kw_only=True)
class RewardConfig(CurationConfig):
    reward: Reward = recorded_field()

    needs_text = False


def reward_step(name: str, samples: Any, reward: Reward, *, workers: int | None = None, **options: Any) -> ExecutorStep:
    """Make a step that gives each record of a `generate_step` its `reward(record)`, and its `advantage`.

    The advantage is the reward less the mean of its group, divided by the group's standard deviation. A group whose
    rewards are all equal has advantages of 0. An edit to the function is drift.
    """
    if not callable(reward):
        raise InputError(f"reward is a function from a sample's record to a number, not {reward!r:.80}")
    return curation_step(name, _score, RewardConfig(source=as_corpus(samples), reward=reward, workers=workers), options)


def advantages_of(rewards: list[float]) -> list[float]:
    if max(rewards) - min(rewards) <= _EQUAL_REWARDS * max(map(abs, rewards)):
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / spread for reward in rewards]


def _score(config: RewardConfig) -> None:
    """The samples of a group may lie in several files, so all are scored before any is written."""
    folder, files = config.output_path, list_files(config.source)
    progress = ShardMap(folder, files, config.workers)
    scored = progress.run("rewards", partial(_score_file, config.reward), files, lambda result, sizes: True)
    groups = defaultdict[str, list[float]](list)
    for group, reward, _ in itertools.chain(*scored):
        groups[group].append(reward)
    if not groups:
        raise InputError(f"{files[0].url} holds no sample; give it some")
    advantages = {group: iter(advantages_of(rewards)) for group, rewards in groups.items()}
    jobs = [
        (number, file, [(reward, next(advantages[group])) for group, reward, _ in samples])
        for number, (file, samples) in enumerate(zip(files, scored, strict=True))
    ]
    progress.run("write", partial(_write_file, folder), jobs, lambda result, sizes: result.items() <= sizes.items())
    _write_figures(folder, list(groups.values()), sum(is_cut for _, _, is_cut in itertools.chain(*scored)))
    progress.finish()


def _score_file(reward: Reward, listed: File) -> list[tuple[str, float, bool]]:
    """Return each sample's group and reward, and whether it was cut. Two steps may number their groups alike."""
    found = []
    with RecordFile(listed) as file:
        for record in file.records():
            if "group" not in record:
                raise file.error("a sample has the field 'group', which says whose prompt it is; pass a generate_step")
            group = hashlib.blake2b(repr([record["group"], record.get("prompt")]).encode(), digest_size=8).hexdigest()
            is_cut = record.get("finish") == "length"
            found.append((group, _reward_of(reward, record, file), is_cut))
            current_attempt().progress(len(found), note="samples")
    return found


def _write_file(folder: str, job: tuple[int, File, list[tuple[float, float]]]) -> dict[str, int]:
    parts = Parts(folder, job[0], is_one_file=True)
    with RecordFile(job[1]) as file:
        for record, (reward, advantage) in zip(file.records(), job[2], strict=True):
            parts.add(as_line(record | {"reward": reward, "advantage": advantage}))
    parts.save()
    return parts.sizes


def _write_figures(folder: str, groups: list[list[float]], cut: int) -> None:
    means, samples = list(map(statistics.fmean, groups)), sum(map(len, groups))
    equal = sum(not any(advantages_of(rewards)) for rewards in groups)
    figures = {"reward": statistics.fmean(means), "reward_stderr": standard_error(means)}
    write_findings(
        folder, COUNTS_FILE, {"groups": len(groups), "samples": samples, "cut": cut, "equal": equal, **figures}
    )
    write_dataset_card(folder)
    lines = [
        f"mean reward {figures['reward']:.4g} over {plural(len(groups), 'prompt')}",
        f"{equal:,} of them have equal rewards, and teach nothing",
        f"{cut:,} of {plural(samples, 'sample')} were cut at the limit of tokens",
    ]
    if equal == len(groups):
        lines.insert(
            0, "WARNING: no prompt has samples with different rewards, so there is nothing to learn from them."
        )
    print(lines[0])
    write_summary(folder, lines)


def _reward_of(reward: Reward, record: Record, file: RecordFile) -> float:
    try:
        value = reward(record)
    except Exception as error:
        error.add_note(f"The record is in {file.place()}.")
        raise
    value = value.item() if hasattr(value, "item") and not getattr(value, "shape", ()) else value
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise file.error(
            f"a reward is a finite number, and the function returned {value!r:.60}; return one for any text"
        )
    return float(value)
