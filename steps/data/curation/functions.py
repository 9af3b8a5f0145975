"""Steps that apply a user's function to each record."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, InputError, recorded_field
from steps.data.curation.config import CurationConfig, curation_step
from steps.data.curation.passes import Dropped
from steps.data.sources.documents import Documents
from steps.data.sources.records import Record
from steps.data.sources.source import as_corpus


@dataclass(frozen=True, kw_only=True)
class FilterConfig(CurationConfig):
    keep: tuple[Any, ...] = recorded_field()

    needs_text = False


@dataclass(frozen=True, kw_only=True)
class MapConfig(CurationConfig):
    fn: Callable[[Record], Record | None] = recorded_field()

    needs_text = False
    may_move_text = True


def filter_step(name: str, source: Any, *, keep: Any, workers: int | None = None, **options: Any) -> ExecutorStep:
    """Make a step that keeps the records, which are dicts, for which `keep(record)` is true.

    `keep` may also return `(False, reason)`. It may be one of datatrove's filters, or a list of functions and filters,
    which a record must pass in turn. An edit to any of them is drift.
    """
    tests = tuple(keep) if isinstance(keep, list | tuple) else (keep,)
    if not tests or any(isinstance(each, type) or not (callable(each) or _is_datatroves(each)) for each in tests):
        raise InputError(
            f"keep takes a function of a record, a filter such as GopherQualityFilter(), or a list, not {keep!r:.80}"
        )
    tests = tuple(_as_recorded(each) if _is_datatroves(each) else each for each in tests)
    return curation_step(name, _filter, FilterConfig(source=as_corpus(source), keep=tests, workers=workers), options)


def map_step(
    name: str, source: Any, fn: Callable[[Record], Record | None], *, workers: int | None = None, **options: Any
) -> ExecutorStep:
    """Make a step that replaces each record, a dict, by `fn(record)`, or drops it if that is None.

    An edit to the function is drift.
    """
    if not callable(fn):
        raise InputError(f"map_step takes a function of a record, not {fn!r:.80}")
    corpus = replace(as_corpus(source), is_field_assumed=False)  # A map gets whole records, whichever field is meant.
    return curation_step(name, _map, MapConfig(source=corpus, fn=fn, workers=workers), options)


def _filter(config: FilterConfig) -> None:
    tests, field = config.keep, config.source.text_field

    def judge(documents: Documents, record: Record, number: int) -> Record | Dropped:
        for position, test in enumerate(tests, 1):
            if _is_datatroves(test):
                result = _ask_datatrove(test, documents, record, field)
            else:
                result = _call(test, documents, record)
            if isinstance(result, tuple | list) and result and result[0] is False:
                result = tuple(result[:2]) if len(result) > 1 else False
            is_kept, reason = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
            if not is_kept:
                return Dropped(str(reason or _name_of(test, position)))
        return record

    config.open().write(lambda shard: judge, tests)


def _map(config: MapConfig) -> None:
    fn, field = config.fn, config.source.text_field

    def judge(documents: Documents, record: Record, number: int) -> Record | Dropped:
        if (result := _call(fn, documents, record)) is None:
            return Dropped("the function returned None")
        if not isinstance(result, dict):
            raise documents.error(
                f"the function must return a dict or None, not {result!r:.60}; return record | {{{field!r}: ...}}"
            )
        return result

    config.open().write(lambda shard: judge, [fn])


def _call(fn: Callable[[Any], Any], documents: Documents, argument: Any) -> Any:
    try:
        return fn(argument)
    except Exception as error:
        error.add_note(f"The record is in {documents.place()}.")
        raise


def _is_datatroves(test: Any) -> bool:
    return any(cls.__name__ == "BaseFilter" and cls.__module__.startswith("datatrove.") for cls in type(test).__mro__)


def _as_recorded(test: Any) -> Any:
    """Return a copy of one of datatrove's filters that is equal in every process, so that it shows no false drift."""
    test = copy.copy(test)
    test.stats = type(test.stats)(str(test))  # These count what it has seen so far.
    if isinstance(getattr(test, "stop_chars", None), tuple):  # FineWeb's filter has these in the order of a set.
        test.stop_chars = tuple(sorted(test.stop_chars))
    return test


def _ask_datatrove(test: Any, documents: Documents, record: Record, text_field: str) -> Any:
    """Such a filter may edit the text, as C4's does, or add metadata. The record gets both."""
    from datatrove.data import Document

    others = {name: value for name, value in record.items() if name != text_field}
    metadata = others | (others["metadata"] if isinstance(others.get("metadata"), dict) else {})
    document = Document(documents.text_of(record, text_field), str(record.get("id", "")), metadata=dict(metadata))
    if not document.text.strip():  # datatrove's readers skip these, so its filters do not expect them.
        return False, "empty"
    if (result := _call(test.filter, documents, document)) is True or (isinstance(result, tuple) and result[0]):
        added = {name: value for name, value in document.metadata.items() if metadata.get(name) is not value}
        record |= {text_field: document.text, **added}
    return result


def _name_of(test: Any, position: int) -> str:
    name = getattr(getattr(test, "func", test), "__name__", type(test).__name__)
    return f"function {position}" if name == "<lambda>" else name
