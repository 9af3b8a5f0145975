"""Work out the state of the steps that have no folder: searches, and steps whose paths depend on a search."""

from dataclasses import dataclass

from executor.graph import Node
from executor.planning.entry import Entry, StepState
from executor.planning.plan import Plan
from executor.search import Decision, DeferredStep, Search, SearchStep
from executor.step import ExecutorStep
from infra.units import plural


@dataclass
class Placeholder:
    name: str
    description: str | None
    key: str
    inputs: list[str]  # The keys of nodes and of other placeholders.
    state: StepState
    reason: str
    is_search: bool
    decision: Decision | None = None
    winner: Node | None = None


def placeholders(plan: Plan) -> list[Placeholder]:
    graph, found = plan.graph, dict[ExecutorStep, Placeholder]()
    for step in dict.fromkeys([*(step for step in graph.searches if step in graph.by_step), *graph.unplaced]):
        search, winner = graph.searches.get(step), graph.by_step.get(step)
        if winner and winner.name == step.name:  # The search only delayed building a step of the same name.
            continue
        if search and search.decision and _is_search_called(inner := search.decision.step, step.name):
            found |= {step: found[inner]} if inner in found else {}
            continue
        if search and winner and winner in plan.entries:
            state, reason = _decided(plan, search, winner)
        else:
            state, reason = _undecided(plan, step, found)
        inputs = [_key(plan, other) for other in (search.trials if search else graph.unplaced[step])]
        key, decision = _own_key(plan, step), search.decision if search else None
        found[step] = Placeholder(
            step.name, step.description, key, inputs, state, reason, bool(search), decision, winner
        )
    return list({id(each): each for each in found.values()}.values())


def _is_search_called(step: ExecutorStep, name: str) -> bool:
    return isinstance(step, SearchStep) and step.name == name


def _own_key(plan: Plan, step: ExecutorStep) -> str:
    return step.name if step in plan.graph.searches else f"{step.name}-?"


def _key(plan: Plan, step: ExecutorStep) -> str:
    return node.key if (node := plan.graph.by_step.get(step)) else _own_key(plan, step)


def _decided(plan: Plan, search: Search, winner: Node) -> tuple[StepState, str]:
    state = plan.entries[winner].state
    trials = (plan.entries.get(plan.graph.by_step[trial]) for trial in search.trials)
    if source := next(filter(None, (each and each.stale_source for each in trials)), None):
        return "blocked", f"it depends on {source.node.name}, which has drifted"
    if state == "cached" and any(plan.entries[plan.graph.by_step[trial]].state == "done" for trial in search.trials):
        state = "done"
    return state, f"chose {winner.name}"


def _undecided(plan: Plan, step: ExecutorStep, others: dict[ExecutorStep, Placeholder]) -> tuple[StepState, str]:
    if (search := plan.graph.searches.get(step)) and search.failure:
        return "failed", search.failure
    if plan.halted:
        return "blocked", plan.halted
    if step not in plan.awaited:
        return "unneeded", "nothing that has to run needs it"
    unfinished = []
    for other in plan.graph.unplaced[step]:
        each = others.get(other) or plan.entries[plan.graph.by_step[other]]
        if each.state in ("failed", "blocked"):
            return "blocked", each.reason if each.state == "blocked" else f"{other.name} failed"
        if isinstance(each, Entry) and (source := each.stale_source):
            return "blocked", f"it depends on {source.node.name}, which has drifted"
        if each.state not in ("cached", "done") or (isinstance(each, Entry) and each.awaits_inputs):
            unfinished.append(other)
    if search and not isinstance(step, DeferredStep):
        return (
            "todo",
            f"will be decided after {unfinished[0].name if len(unfinished) == 1 else plural(len(unfinished), 'step')}",
        )
    return "todo", f"its path waits for {next(other.name for other in unfinished if other in others)}"
