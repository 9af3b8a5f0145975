"""Read a run's config back from the texts in its record."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from executor.identity.literals import tag_of
from executor.identity.texts import decode
from executor.identity.values import ROOT
from executor.records.layout import path_of
from executor.records.state import StepSpec
from infra import IdentityConfig
from infra.fields import ADDED
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig
from steps.config.optimizer import OptimizerConfig

PARENT_CONFIG = "branch.parent"  # A copy that only a replay needs.
_BASES_OF_OWN_CLASSES = {"model": ModelConfig, "optimizer": OptimizerConfig, "data": Mixture}
_SEQUENCES = {"list": list, "tuple": tuple}


class StoredConfig:
    """An input is given by its path under `prefix`, and a local file by the text that has its digest."""

    def __init__(self, spec: StepSpec, prefix: str) -> None:
        texts = spec.identity | spec.recorded | spec.runtime
        self._texts = {field: text for field, text in texts.items() if not field.startswith(PARENT_CONFIG)}
        self._prefix = prefix
        ours = (cls for cls in _subclasses(IdentityConfig) if cls.__module__.startswith("steps."))
        self._classes = {tag_of(cls): cls for cls in ours if dataclasses.is_dataclass(cls)}

    def by_field(self) -> dict[str, Any]:
        """Return every value by its dotted name. A dataclass gives its class's name."""
        values = {field: self._value_of(text) for field, text in self._texts.items() if text != "dict"}
        for field in sorted(self._texts, key=len, reverse=True):
            if sequence := _SEQUENCES.get(self._texts[field]):
                values[field] = sequence(values.pop(item, None) for item in self._items_of(field))
        values = dict(self._added_defaults()) | values
        return {field: values[field] for field in sorted(values) if field != ROOT}

    def rebuilt(self, field: str) -> Any:
        """Return a part of the config as it was declared, or None if it has none. A user's class gives its base."""
        if (text := self._texts.get(field)) is None:
            return None
        if sequence := _SEQUENCES.get(text):
            return sequence(map(self.rebuilt, self._items_of(field)))
        if text == "dict":
            inside = (name[len(field) + 1 :] for name in self._texts if name.startswith(f"{field}["))
            keys = {name[: json.JSONDecoder().raw_decode(name)[1]] for name in inside}
            return {json.loads(key): self.rebuilt(f"{field}[{key}]") for key in sorted(keys)}
        if cls := self._class_of(field):
            names = [each.name for each in dataclasses.fields(cls) if f"{field}.{each.name}" in self._texts]
            return cls(**{name: self.rebuilt(f"{field}.{name}") for name in names})
        return self._value_of(text)

    def has_own_class(self, field: str) -> bool:
        return self._texts[field] not in self._classes

    def _class_of(self, field: str) -> Any:
        return self._classes.get(self._texts[field]) or _BASES_OF_OWN_CLASSES.get(field)

    def _items_of(self, field: str) -> list[str]:
        count = next(index for index in range(len(self._texts)) if f"{field}[{index}]" not in self._texts)
        return [f"{field}[{index}]" for index in range(count)]

    def _value_of(self, text: str) -> Any:
        kind, value = decode(text)
        if kind == "input":
            return path_of(self._prefix, value)
        if text in ("inf", "-inf", "nan"):
            return float(text)
        return text if kind == "file" else value

    def _added_defaults(self) -> Iterator[tuple[str, Any]]:
        """A record leaves out each field that was added to its class later, as long as that field has its default."""
        for field in self._texts:
            for inner in dataclasses.fields(cls) if (cls := self._class_of(field)) else ():
                if ADDED in inner.metadata:
                    yield inner.name if field == ROOT else f"{field}.{inner.name}", inner.metadata[ADDED]


def _subclasses(cls: type[IdentityConfig]) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)
