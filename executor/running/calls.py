"""Pickle what a worker needs to run a step: its function, its config, and the driver's values of its globals."""

from dataclasses import dataclass

from executor.graph import Node
from executor.identity.reach import ReachReader
from executor.planning.changes import value_changes
from executor.planning.drift import is_unversioned
from executor.process.messages import Setup
from executor.process.pickling import dumps
from executor.process.user_globals import Collector
from infra import InputError


@dataclass(frozen=True)
class Call:
    pickled: bytes
    setup: Setup


class Packer:
    """Packs steps, sharing pickles among those that read the same globals. Use a new packer if values may change."""

    def __init__(self) -> None:
        self._collectors: dict[object, Collector] = {}
        self._reader = ReachReader()

    def pack(self, node: Node) -> Call:
        places = {place: name for place, name in node.reach.places.items() if not is_unversioned(node, name)}
        if (key := (frozenset(places), frozenset(node.reach.modules))) not in self._collectors:
            self._collectors[key] = Collector(places, node.reach.modules)
        collector = self._collectors[key]
        try:
            return Call(collector.dumps((node.step.fn, node.config)), collector.setup)
        except Exception as error:
            raise InputError(
                f"step {node.name!r}: {_unpicklable_part(node)} cannot be pickled ({error}); "
                "make things like locks, open files and clients inside the function"
            ) from None

    def check_unchanged(self, node: Node) -> None:
        """Fail if a global that the step reads changed after planning. A search runs user code, which can do that."""
        then, now = node.reach.reads, self._reader.read(node.step.fn, node.values).reads
        for change in value_changes(then, now, then.keys() & now.keys()):
            if not is_unversioned(node, change.field):
                raise InputError(
                    f"step {node.name!r}: a search changed a global after the step was planned ({change}); "
                    "pass that value in the config"
                )


def _unpicklable_part(node: Node) -> str:
    try:
        dumps(node.step.fn)
    except Exception:
        return "its fn, or something that the fn refers to,"
    return "its config"
