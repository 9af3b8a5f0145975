"""Read and write `common_scores.json`, which holds a run's scores on the text that it has in common with other runs."""

import json
from dataclasses import asdict, dataclass

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for

FORMAT = 1
_FILE = "common_scores.json"


@dataclass(frozen=True)
class CommonScores:
    passages: dict[str, list[list[float]]]  # For each set, the start and end of each passage as fractions of its cache.
    tokens: dict[str, int]  # How many tokens of each set were scored. A run that diverged has none.
    bytes: dict[str, float]
    bytes_at_ends: dict[str, float]  # The size of the tokens at the ends of the passages, where tokenizers differ.
    metrics: dict[str, float]


def write_common_scores(folder: str, scores: CommonScores) -> None:
    store_for(folder).write(f"{folder}/{_FILE}", json.dumps({"format": FORMAT, **asdict(scores)}).encode())


def read_common_scores(folder: str) -> CommonScores:
    try:
        stored = json.loads(store_for(folder).read(f"{folder}/{_FILE}") or b"")
        require_format(folder, stored.pop("format"), FORMAT)
        return CommonScores(**stored)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"the scores in {folder} are missing or damaged; redo that step with --force") from None
