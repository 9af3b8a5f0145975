"""Keep a run's secrets out of its records, its logs and the terminal."""

import json
import os
import re
from collections.abc import Mapping

from executor.secrets import (
    SHORTEST_SECRET,
    could_hold_secret,
    has_secret_name,
    is_credential,
    may_be_secret,
    placeholder,
    replacer,
    without_keys,
    without_secrets,
)
from executor.step import ExecutorStep

_LAST_NAME = re.compile(r"([\w-]+)\W*(?: \(.*\))?\Z")


def named_variables(step: ExecutorStep) -> dict[str, str]:
    """Return the environment variables that a step asks for, skipping those that are not set."""
    if isinstance(step.env_vars, Mapping):
        return {name: str(value) for name, value in step.env_vars.items()}
    names = [step.env_vars] if isinstance(step.env_vars, str) else step.env_vars
    return {name: os.environ[name] for name in names if name in os.environ}


def hidden_variables(step: ExecutorStep) -> dict[str, str]:
    """Return the step's variables to mask. A value written in the source is masked only if its name looks secret."""
    in_source = isinstance(step.env_vars, Mapping)
    return {name: value for name, value in named_variables(step).items() if not in_source or has_secret_name(name)}


class Mask:
    """Replaces secrets by placeholders.

    It knows the keys of well-known forms, the variables that are `named` or whose names look secret, and whatever it
    has learnt from the values that steps hold.
    """

    def __init__(self, named: Mapping[str, str], environment: Mapping[str, str] = os.environ) -> None:
        self._shown: dict[str, str] = {}  # By secret, what stands for it in a log.
        self._recorded: dict[str, str] = {}  # The same for a record.
        self._code: dict[int, tuple[object, dict[str, str]]] = {}
        self._in_shown = self._in_recorded = replacer({})
        suspect = {name: value for name, value in environment.items() if has_secret_name(name)}
        for name, value in (suspect | dict(named)).items():
            self._add(value, is_compared=not is_credential(name, value), variable=name)

    def __call__(self, text: str) -> str:
        return without_keys(self._in_shown(text))

    def learn(self, entries: Mapping[str, str]) -> None:
        """Note each text in a record's entries whose name says that it is a secret, to mask it wherever it appears."""
        for field in filter(has_secret_name, entries):
            name, value = _LAST_NAME.search(field), _string_in(entries[field])
            if name and value and value not in self._shown and may_be_secret(name[1], value):
                self._add(value, is_compared=not is_credential(name[1], value))

    def values(self, entries: dict[str, str]) -> dict[str, str]:
        """Mask the names and texts of a record's entries."""
        if not entries or not self._could_hold_secret("\n".join([*entries, *entries.values()])):
            return entries
        return {self._value(name) if "[" in name else name: self._value(text) for name, text in entries.items()}

    def code(self, entries: dict[str, str]) -> dict[str, str]:
        """Mask a step's source, which many steps may share."""
        if id(entries) not in self._code:
            self.learn(entries)
            masked = {name: without_secrets(text, is_compared=True) for name, text in self.values(entries).items()}
            self._code[id(entries)] = entries, masked
        return self._code[id(entries)][1]

    def _could_hold_secret(self, text: str) -> bool:
        return self._in_recorded(text) != text or could_hold_secret(text)

    def _value(self, text: str) -> str:
        text = self._in_recorded(text)
        if len(text) < SHORTEST_SECRET or (text.startswith('input("') and "://" not in text):
            return text
        return without_secrets(text, is_compared=True) if has_secret_name(text[:200]) else without_keys(text)

    def _add(self, value: str, *, is_compared: bool, variable: str | None = None) -> None:
        if is_compared and without_keys(value) != value:  # Its form shows which part of it is the secret.
            return
        for line in value.splitlines():
            escaped = json.dumps(line, ensure_ascii=False)[1:-1]
            for form in (line, escaped, json.dumps(escaped, ensure_ascii=False)[1:-1]):
                if len(form) >= SHORTEST_SECRET:
                    self._shown[form] = placeholder(line, is_compared=False, variable=variable)
                    self._recorded[form] = placeholder(line, is_compared=is_compared, variable=variable)
        self._in_shown, self._in_recorded = replacer(dict(self._shown)), replacer(dict(self._recorded))


def _string_in(text: str) -> str | None:
    """Return the string that a recorded text stands for. What a closure carries is quoted a second time."""
    try:
        value = json.loads(text.removeprefix("value = "))
        value = json.loads(value) if text.startswith("value = ") else value
    except (ValueError, TypeError, RecursionError):
        return None
    return value if isinstance(value, str) else None
