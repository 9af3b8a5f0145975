"""Plan an experiment again without its source, from a snapshot in the record of its latest run.

The snapshot has all that a plan takes from the source. So the report can judge the store as it is now, with the code
that judges it for a plan, and the two cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from executor.graph import Node
from executor.hooks import Hooks
from executor.identity.reach import Reach
from executor.identity.values import Values
from executor.masking import Mask
from executor.planning.drift import vouched_for
from executor.planning.plan import Plan
from executor.planning.selection import Selection
from executor.records.layout import path_of
from executor.records.runs import snapshot_in
from executor.records.state import State, StepSpec, build_part, read_state
from executor.search import Search
from executor.step import ExecutorStep
from infra import InputError, ResourceConfig

_LINKS = ("needs", "watches", "inputs", "keyed_on")
_HOOKS = Hooks[list[str]](reads_checkpoints_of=list)  # All that is kept of a config is the result of that hook.


def snapshot_of(plan: Plan) -> dict[str, Any]:
    own, numbers = plan.source.stepstone, {node: number for number, node in enumerate(plan.entries)}
    nodes: list[dict[str, Any]] = [
        {
            "digest": node.digest,
            "is_overridden": node.step.override_output_path is not None,
            "unversioned": [*node.step.unversioned, *sorted(node.reach.unversioned)],
            "spec": _present_spec(plan, node),
            **({"checkpoints_of": paths} if (paths := _checkpoint_inputs(node, numbers)) else {}),
            **{name: [numbers[other] for other in getattr(node, name)] for name in _LINKS},
        }
        for node in plan.entries
    ]
    stored = (spec for entry in plan.entries.values() if entry.stored for spec in vouched_for(entry.stored))
    edited = {name for spec in stored for name in spec.edits}.union(*(node["spec"].edits for node in nodes))
    return {
        "nodes": nodes,
        "wanted": sorted(numbers[node] for node in _wanted_by_whole_experiment(plan)),
        "stepstone": {"digest": own.digest, "definitions": {name: own.digest_of(name) for name in edited}},
    }


def _present_spec(plan: Plan, node: Node) -> StepSpec:
    spec, stored = plan.drift_checker.spec_without_inputs(node), plan.entries[node].stored
    return plan.drift_checker.with_observed(node, stored, spec) if stored else spec


def _checkpoint_inputs(node: Node, numbers: dict[Node, int]) -> list[int]:
    paths = node.hooks.reads_checkpoints_of() if node.inputs else ()
    return [numbers[other] for other in node.inputs if other.path in paths] if paths else []


def _wanted_by_whole_experiment(plan: Plan) -> set[Node]:
    """The report is about the whole experiment, also after a run with `--run-only`."""
    graph = plan.graph
    steps = [
        *graph.roots,
        *(trial for search in graph.searches.values() if not search.decision for trial in search.inputs),
    ]
    return plan.wanted | {node for step in steps if (node := graph.by_step.get(step)) and node in plan.entries}


class StoredPlan(Plan):
    """The plan that the latest run's source would give now.

    Attributes:
        unreadable: For each step whose state is damaged, by its path, the error.
    """

    def __init__(self, prefix: str, run: dict[str, Any]) -> None:
        self.unreadable: dict[str, str] = {}
        steps = [step for step in run["steps"] if "work" in step]
        snapshot = snapshot_in(run) or _snapshot_from_store(prefix, steps)
        graph = _RecordedGraph(prefix, steps, snapshot)
        specs = [build_part(StepSpec, each["spec"]) for each in snapshot["nodes"]]
        source = _RecordedSource(_RecordedDigests(**snapshot["stepstone"]), dict(zip(graph.nodes, specs, strict=True)))
        super().__init__(graph, source, Selection.of((), (), ()))

    def read(self, path: str) -> State | None:
        try:
            return super().read(path)
        except InputError as error:
            self.unreadable[path] = str(error)
            return None


class _RecordedGraph:
    """The `StepGraph` of a snapshot. Searches are not replayed, so it has none."""

    def __init__(self, prefix: str, steps: list[dict[str, Any]], snapshot: dict[str, Any]) -> None:
        self.prefix = prefix
        self.nodes: list[Node] = []
        for step, recorded in zip(steps, snapshot["nodes"], strict=True):
            self.nodes.append(self._node(step["name"], step["key"], recorded))
        self.by_step = {node.step: node for node in self.nodes}
        self.roots = [self.nodes[number].step for number in snapshot["wanted"]]
        self.searches: dict[ExecutorStep, Search] = {}
        self.unplaced: dict[ExecutorStep, list[ExecutorStep]] = {}

    def grow(self) -> None:
        """Every step of a snapshot has its path already."""

    def _node(self, name: str, key: str, recorded: dict[str, Any]) -> Node:
        override = key if recorded["is_overridden"] else None
        config = [self.nodes[number].path for number in recorded.get("checkpoints_of", ())]
        step = ExecutorStep(
            name, _cannot_run, config, None, override, unversioned=recorded["unversioned"], hooks=_HOOKS
        )
        return Node(
            step,
            recorded["digest"],
            key,
            path_of(self.prefix, key),
            config,
            values=Values(),
            code={},
            reach=Reach(),
            resources=ResourceConfig(),
            **{link: [self.nodes[number] for number in recorded[link]] for link in _LINKS},
        )


def _cannot_run(config: object) -> None:
    raise RuntimeError("the record of a run does not hold the functions of its steps")


@dataclass
class _RecordedDigests:
    digest: str
    definitions: dict[str, str]

    def digest_of(self, definition: str) -> str:
        return self.definitions.get(definition, "")


@dataclass
class _RecordedSource:
    """The `Source` of a snapshot."""

    stepstone: _RecordedDigests
    specs: dict[Node, StepSpec]

    def spec_of(self, node: Node, mask: Mask) -> StepSpec:
        return self.specs[node]

    def present_text(self, node: Node, key: str, used: Mapping[str, str]) -> str:
        return self.specs[node].observed.get(key, used[key])


def _snapshot_from_store(prefix: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Stand in for the snapshot of a record that has no `snapshot` field: each step is as it was last made."""
    numbers, nodes = {step["key"]: number for number, step in enumerate(steps)}, []
    for step in steps:
        try:
            state = read_state(path_of(prefix, step["key"]))
        except InputError:
            state = None
        spec = next(reversed(vouched_for(state)), None) if state else None
        links = [numbers[key] for key in step["inputs"] if key in numbers]
        about = {"digest": state.digest if state else "", "is_overridden": False, "unversioned": [], "watches": []}
        spec_fields = vars(spec or StepSpec(None, {}, {}, {}, {}, {})).copy()
        nodes.append(about | {"spec": spec_fields, "needs": links, "inputs": links, "keyed_on": links})
    wanted = [number for number, step in enumerate(steps) if step["state"] != "unneeded"]
    return {"nodes": nodes, "wanted": wanted, "stepstone": {"digest": "", "definitions": {}}}
