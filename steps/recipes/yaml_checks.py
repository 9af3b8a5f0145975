"""Find the slips in a recipe's text that YAML would pass over."""

import itertools
import re

import yaml

from infra import InputError
from infra.typed_json import MAX_NESTING, too_deep

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_WITH_A_KEY = re.compile(r"\s*[\w-]+:(\s|$)")
# YAML 1.1 has whole numbers in these bases. Below 8, a leading zero changes nothing.
_OTHER_BASES = {8: re.compile(r"[-+]?0[0_]*[1-7]_*[0-7][0-7_]*"), 60: re.compile(r"[-+]?[1-9][\d_]*(:[0-5]?\d)+")}


def checked_yaml(text: str) -> str:
    """Return the text without the keys that merely repeat another, since OmegaConf refuses those."""
    _check_events(text)
    document = yaml.compose(text, _LOADER)
    return yaml.serialize(document) if document and _drop_repeated_keys(document, set()) else text


def check_number(text: str, place: str) -> None:
    """Refuse an unquoted value that YAML reads as another number than it seems to be."""
    for base, pattern in _OTHER_BASES.items():
        if pattern.fullmatch(text):
            raise InputError(
                f"{place}: YAML reads {text} in base {base}, as {yaml.safe_load(text)}; "
                "write a number without a leading zero or a colon, or a text in quotes"
            )


def _check_events(text: str) -> None:
    depth, lines = 0, text.split("\n")
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING or _depth_of_references(getattr(event, "value", "")) > MAX_NESTING:
            raise too_deep()
        if isinstance(event, yaml.ScalarEvent) and not event.style and event.start_mark:
            check_number(event.value, f"line {event.start_mark.line + 1}")
        if isinstance(event, yaml.ScalarEvent) and event.style in ("'", '"') and event.start_mark and event.end_mark:
            first, last = event.start_mark.line + 1, event.end_mark.line + 1
            if any(map(_LINE_WITH_A_KEY.match, lines[first:last])):
                raise InputError(f"the quote on line {first} takes in the keys up to line {last}; close it")


def _depth_of_references(value: str) -> int:
    return max(itertools.accumulate(-1 if mark == "}" else 1 for mark in re.findall(r"\$\{|\}", value)), default=0)


def _drop_repeated_keys(node: yaml.Node, visited: set[int]) -> bool:
    """Refuse a key that stands twice with different values. Return whether any key was dropped."""
    if not isinstance(node, yaml.MappingNode) or id(node) in visited:
        return False
    visited.add(id(node))
    kept: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        first, earlier = kept.setdefault(str(key.value), (key, value))
        if earlier is not value and yaml.serialize(earlier) != yaml.serialize(value):
            lines = f"lines {first.start_mark.line + 1} and {key.start_mark.line + 1}"
            raise InputError(f"{key.value} stands twice with different values, on {lines}; keep one")
    dropped, node.value = len(kept) < len(node.value), list(kept.values())
    inner = [_drop_repeated_keys(value, visited) for _, value in node.value]
    return dropped or any(inner)
