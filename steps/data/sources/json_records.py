"""Parse the records of JSON Lines, or of one JSON array, in constant memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

Record = dict[str, Any]

LONGEST_RECORD = 2**26  # In characters.
DEEPEST_RECORD = 128  # In levels of lists and objects.
SURROGATE = re.compile("[\ud800-\udfff]")

_READ_CHARACTERS = 2**16
_LONGEST_TOKEN = 16  # Text that ends inside `-Infinity` or an escape gives an error this far before its end, at most.
_BLANK = re.compile(r"[ \t\r\n]*")
_ARRAY_IN_OBJECT = re.compile(r'\s*\{[^\[]*?"(\w+)"\s*:\s*\[\s*\{')
_LINE_RULE, _ARRAY_RULE = "each line must be one JSON object", "a JSON array must hold one object for each record"


class BadRecord(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class _RepeatedKey(Exception):
    pass


def wrapping_of(record: Record, *fields: str) -> str | None:
    """Return an error's message if the record is a wrapper around an array of records with one of the `fields`."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & fields:
            return _wrapped(key)
    return None


def _wrapped(key: str) -> str:
    return (
        f"records must be JSON Lines or one bare array, and this is an object with an array under {key!r}; "
        f"if that holds the records, take them out, as with jq -c '.{key}[]'"
    )


def numbered_records(file: IO[str], *, may_be_array: bool) -> Iterator[tuple[int, Record]]:
    """Yield each record with the number of the line on which it begins."""
    number = 1
    while line := file.readline(_READ_CHARACTERS if may_be_array else LONGEST_RECORD + 1):
        if may_be_array and (start := line.lstrip("\ufeff").lstrip()):
            if start.startswith("["):
                yield from _Array(file, start[1:], number).records()
                return
            may_be_array = False
            line += "" if line.endswith("\n") else file.readline(LONGEST_RECORD + 1)
        if number == 1:
            _check_not_wrapped(line, file)
        _check_text(line, number)
        if text := line.lstrip("\ufeff").strip():
            try:
                record, end = _decode(text, 0, number)
            except json.JSONDecodeError as error:
                raise BadRecord(number, f"{_LINE_RULE} ({error.msg}, column {error.colno}); fix it") from None
            if end < len(text):
                raise BadRecord(number, f"{_LINE_RULE} (more follows it, column {end + 1}); fix it")
            yield number, _checked(record, number, _LINE_RULE)
        number += line.endswith("\n")


class _Array:
    """The rest of a file, after the bracket that opens its array."""

    def __init__(self, file: IO[str], text: str, line: int) -> None:
        self._file, self._text, self._at, self._line = file, text, 0, line

    def records(self) -> Iterator[tuple[int, Record]]:
        has_more = self._next_sign() != "]"
        while has_more:
            self._next_sign()
            yield self._line, self._record()
            if (sign := self._next_sign()) not in (",", "]"):
                problem = "a comma is missing" if sign else "the file ends before its closing bracket"
                raise BadRecord(self._line, f"{_ARRAY_RULE} ({problem}); fix it")
            if has_more := sign == ",":
                self._at += 1
        self._at += 1
        if self._next_sign():
            raise BadRecord(self._line, "a file may hold one JSON array, and more follows it; join or split them")

    def _record(self) -> Record:
        while True:
            try:
                record, end = _decode(self._text, self._at, self._line)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                line = self._line + self._text.count("\n", self._at, error.pos)
                if may_go_on:
                    _check_text(self._text[self._at :], self._line)
                if not (may_go_on and self._read_more()):
                    raise BadRecord(line, f"{_ARRAY_RULE} ({error.msg.removesuffix(' at')}); fix it") from None
        _check_text(self._text[self._at : end], self._line)
        checked = _checked(record, self._line, _ARRAY_RULE)
        self._advance(end)
        return checked

    def _next_sign(self) -> str:
        """Go to the next character that is not blank, and return it. At the file's end, return ""."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._advance(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """At least double the unread text, so that parsing a long record again and again takes linear time."""
        rest = self._text[self._at :]
        more = self._file.read(max(len(rest), _READ_CHARACTERS))
        self._text, self._at = rest + more, 0
        return bool(more)


def _check_not_wrapped(line: str, file: IO[str]) -> None:
    """Name an array inside an object. This reads on only after a first line that is refused in any case."""
    is_too_long = len(line) > LONGEST_RECORD
    if is_too_long or line.rstrip().endswith(("{", "[")):
        start = line[:_READ_CHARACTERS] + file.read(_READ_CHARACTERS)
        if found := _ARRAY_IN_OBJECT.match(start.lstrip("\ufeff")):
            rule = f"a record may have {LONGEST_RECORD:,} characters" if is_too_long else _LINE_RULE
            raise BadRecord(1, f"{rule}; {_wrapped(found[1])}")


def _object(pairs: list[tuple[str, Any]]) -> Record:
    if len(result := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and value != result[key]:
                raise _RepeatedKey(f"the key {key!r:.60} stands twice with different values; keep one")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(text: str, start: int, line: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except _RepeatedKey as error:
        raise BadRecord(line, str(error)) from None
    except RecursionError:
        raise _too_deep(line) from None
    except ValueError as error:  # Python limits the digits of a whole number.
        raise BadRecord(line, f"a number is too long ({str(error).partition(';')[0]}); put it in quotes") from None


def _check_text(text: str, line: int) -> None:
    if len(text) > LONGEST_RECORD:
        raise BadRecord(line, f"a record may have {LONGEST_RECORD:,} characters; split it, or save it as .txt")
    if not text.isascii() and (bad := SURROGATE.search(text)):
        raise BadRecord(line + text.count("\n", 0, bad.start()), "this is not UTF-8 text; save it as UTF-8")


def _checked(record: object, line: int, rule: str) -> Record:
    if not isinstance(record, dict):
        raise BadRecord(line, f'{rule}, such as {{"text": "..."}}; fix it')
    level: list[Any] = [record]
    for _ in range(DEEPEST_RECORD):
        inside = (each.values() if type(each) is dict else each for each in level)
        if not (level := [value for values in inside for value in values if type(value) in (dict, list)]):
            return record
    raise _too_deep(line)


def _too_deep(line: int) -> BadRecord:
    return BadRecord(line, f"a record may have {DEEPEST_RECORD} levels of lists and objects; flatten it")
