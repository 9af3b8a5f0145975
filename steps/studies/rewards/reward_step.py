"""Score samples with a user's function, and compare each with the other samples of its prompt."""

import copy
import itertools
import math
import numbers
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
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
    folder, files = config.output_path, list_files(config.source)
    progress, work = ShardMap(folder, files, config.workers), partial(_score_file, config.reward, folder)
    results = progress.run(
        "rewards", work, list(enumerate(files)), lambda each, sizes: each["sizes"].items() <= sizes.items()
    )
    if not (means := [mean for each in results for mean in each["means"]]):
        raise InputError(f"{files[0].url} holds no sample; give it some")
    counts = {name: sum(each["counts"].get(name, 0) for each in results) for name in ("samples", "cut", "equal")}
    error = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    write_findings(
        folder, COUNTS_FILE, {"groups": len(means), **counts, "reward": statistics.fmean(means), "reward_stderr": error}
    )
    write_dataset_card(folder)
    lines = [
        f"mean reward {statistics.fmean(means):.4g} over {plural(len(means), 'prompt')}",
        f"{counts['equal']:,} of them have equal rewards, and teach nothing",
        f"{counts['cut']:,} of {plural(counts['samples'], 'sample')} were cut at the limit of tokens",
    ]
    if counts["equal"] == len(means):
        lines.append("WARNING: no prompt has samples with different rewards, so there is nothing to learn from them.")
    print(lines[-1] if counts["equal"] == len(means) else lines[0])
    write_summary(folder, lines)
    progress.finish()


def _score_file(reward: Reward, folder: str, numbered: tuple[int, File]) -> dict[str, Any]:
    parts, means, counts = Parts(folder, numbered[0], is_one_file=True), list[float](), Counter[str]()
    for group in _scored_groups(reward, numbered[1]):
        rewards = [record["reward"] for record in group]
        for record, advantage in zip(group, advantages := advantages_of(rewards), strict=True):
            parts.add(as_line(record | {"advantage": advantage}))
        means.append(statistics.fmean(rewards))
        cut = sum(record.get("finish") == "length" for record in group)
        counts.update(samples=len(group), cut=cut, equal=int(not any(advantages)))
        current_attempt().progress(counts["samples"], note="samples")
    parts.save()
    return {"sizes": parts.sizes, "means": means, "counts": counts}


def _scored_groups(reward: Reward, listed: File) -> Iterator[list[Record]]:
    with RecordFile(listed) as file:
        scored, seen = (_with_reward(reward, record, file) for record in file.records()), set[str]()
        for group, records in itertools.groupby(scored, lambda record: repr(record["group"])):
            if group in seen:
                raise file.error(f"the samples of a group stand together, and those of {group} do not; sort them")
            seen.add(group)
            yield list(records)


def _with_reward(reward: Reward, record: Record, file: RecordFile) -> Record:
    if "group" not in record:
        raise file.error("a sample has the field 'group', which says whose prompt it is; pass a generate_step")
    try:
        value = reward(copy.deepcopy(record))
    except Exception as error:
        error.add_note(f"The record is in {file.place()}.")
        raise
    value = value.item() if hasattr(value, "item") and not getattr(value, "shape", ()) else value
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise file.error(
            f"a reward is a finite number, and the function returned {value!r:.60}; return one for any text"
        )
    return record | {"reward": float(value)}
