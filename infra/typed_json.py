"""Read a JSON file that a person may have typed, such as a model's config or a hardware file."""

import json
from typing import Any

from infra import InputError

MAX_NESTING = 32  # It holds for recipes too.


def parse_object(text: str) -> dict[str, Any]:
    """Return the JSON object in `text`. The caller adds the file's name to an error."""
    try:
        content = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise InputError(f"it cannot be read as JSON ({error}); fix it, or save it again") from None
    except RecursionError:
        raise too_deep() from None
    level = [content]
    for _ in range(MAX_NESTING):
        containers = [each.values() if isinstance(each, dict) else each for each in level if _is_container(each)]
        level = [inner for each in containers for inner in each]
    if any(map(_is_container, level)):
        raise too_deep()
    if not isinstance(content, dict):
        raise InputError(f"it must hold a JSON object, not {content!r:.60}; save it again")
    return content


def too_deep() -> InputError:
    return InputError(f"it is nested deeper than the limit of {MAX_NESTING} levels; flatten it")


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise InputError(f"the key {key} stands twice, as {found[key]!r:.40} and as {value!r:.40}; remove one")
        found[key] = value
    return found
