"""Remove the held-out scores that a change to a run's evaluation has outdated from its metrics."""

import json
from collections.abc import Iterable, Mapping

_SETS = "data.validation"
_PREFIXES = ("eval", "eval_ema")


def only_touch_evaluation(fields: Iterable[str]) -> bool:
    """Whether a change to these fields of a `TrainConfig` leaves its weights as they are."""
    return all(field.startswith(("eval.", _SETS)) for field in fields)


def without_outdated_scores(metrics: bytes, changed: Mapping[str, int]) -> bytes:
    """`changed` has each field that changed, with the last step that was scored before it did."""
    lines = []
    for line in metrics.splitlines(keepends=True):
        if b'"eval' in line:
            row = json.loads(line)
            fields = [field for field, step in changed.items() if row["step"] <= step]
            kept = {name: value for name, value in row.items() if not any(_outdates(each, name) for each in fields)}
            line = json.dumps(kept).encode() + b"\n"
        lines.append(line)
    return b"".join(lines)


def _outdates(field: str, metric: str) -> bool:
    prefix, _, rest = metric.partition("/")
    if prefix not in _PREFIXES or field in ("eval.steps_per_eval", "eval.eval_current", "eval.eval_ema"):
        return False
    name, _, _ = rest.rpartition("/")  # The metrics of all sets together have none.
    return not (name and field.startswith(f"{_SETS}[")) or field.startswith(
        f"{_SETS}[{json.dumps(name, ensure_ascii=False)}]"
    )
