"""Compare how a step's output was made with how it would be made now, and say what cannot be compared."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from executor.graph import Node
from executor.identity import observed
from executor.identity.texts import decode
from executor.masking import Mask
from executor.planning.changes import Change, changes, is_within, without_detail
from executor.planning.specs import Source, inputs_now
from executor.records.state import State, StepSpec
from infra.fields import RECORDED


@dataclass
class DriftChecker:
    source: Source
    mask: Mask
    _specs: dict[Node, StepSpec] = field(default_factory=dict, init=False)
    _corrected: dict[Node, list[Change]] = field(default_factory=dict, init=False)

    def spec(self, node: Node, states: Mapping[str, State | None]) -> StepSpec:
        """Return the spec that the step would be made from now. Inputs with no recorded output are left out."""
        spec = StepSpec(**vars(self.spec_without_inputs(node)))
        spec.inputs, spec.observed = inputs_now(node, states), {}
        return spec

    def spec_without_inputs(self, node: Node) -> StepSpec:
        if node not in self._specs:
            self._specs[node] = self.source.spec_of(node, self.mask)
        return self._specs[node]

    def with_observed(self, node: Node, state: State, now: StepSpec) -> StepSpec:
        """Add to `now` the present state of all that the step was seen to use. Packages count only until it ends."""
        specs = vouched_for(state)
        if not any(spec.observed for spec in specs):
            return now
        used = {key: text for spec in specs for key, text in spec.observed.items()}
        is_finished = state.result or state.removed
        compared = [key for key in used if not (is_finished and key.startswith(observed.PACKAGE))]
        return replace(now, observed={key: self.source.present_text(node, key, used) for key in compared})

    def drift(self, node: Node, state: State, now: StepSpec) -> list[Change]:
        """List the step's drift. There is none if `now` matches the spec of its files or one that a user accepted."""
        now = self.with_observed(node, state, now)
        specs = vouched_for(state)
        corrected = self._corrections(node) if specs and all(spec.omitted is None for spec in specs) else []
        found = [corrected + self.differences(node, spec, now) for spec in specs]
        if not found or not all(found):
            return []
        # List what has not been accepted, but with the values that the files were really made from.
        original = {(change.kind, change.field): change for change in found[0]}
        return without_detail([original.get((change.kind, change.field), change) for change in found[-1]])

    def _corrections(self, node: Node) -> list[Change]:
        """Only its data can tell whether a correction touches an older output, so that cannot enter its path."""
        if node not in self._corrected:
            why = node.hooks.check_earlier_output()
            self._corrected[node] = [Change("release", "", None, why)] if why else []
        return self._corrected[node]

    def differences(self, node: Node, old: StepSpec, now: StepSpec) -> list[Change]:
        # Identity values cannot change an overridden path, so a change to them counts as drift.
        fixed_path = node.step.override_output_path is not None
        found = changes(old, now, identity=fixed_path, unversioned=(*node.step.unversioned, *node.reach.unversioned))
        if old.stepstone != now.stepstone:
            for name in sorted(old.edits.keys() | now.edits.keys()):
                if old.edits.get(name) != (present := self.source.stepstone.digest_of(name)):
                    found.append(Change("stepstone", name, old.edits.get(name), present))
        return found

    def can_carry_on(self, node: Node, state: State | None, drift: list[Change]) -> list[str]:
        """Return the fields that have drifted, if a redo can carry on from the step's files in spite of them."""
        if not (drift and state and (state.result or state.checkpoint)):
            return []
        if state.spec and state.accepted:  # An accepted edit to its code would be at work on its earlier files too.
            accepted = changes(state.spec, state.accepted[-1], identity=False, unversioned=node.step.unversioned)
            drift = drift + [change for change in accepted if change.kind != "input"]
        if any(change.kind not in ("value", "input") for change in drift):
            return []
        fields = [name for change in drift for name in _fields_with(node, change)]
        return fields if node.hooks.carries_on_despite(fields) else []


def _fields_with(node: Node, change: Change) -> list[str]:
    if change.kind != "input" or any(other.key == change.field for other in node.keyed_on):
        return [change.field]
    decoded = {name: decode(text) for name, text in node.values.by_kind[RECORDED].items()}
    inputs = {name: f"{key}/" for name, (kind, key) in decoded.items() if kind == "input"}
    return [name for name, path in inputs.items() if path.startswith(f"{change.field}/")]


def vouched_for(state: State) -> list[StepSpec]:
    """Return the spec that a step's files were made from, followed by the specs that a user accepted for them."""
    if (made_from := state.spec or state.removed) is None:
        return []
    # An accepted spec omits inputs that had no record at the time. Those carry over from the spec before it.
    specs = [made_from]
    for accepted in state.accepted:
        specs.append(replace(accepted, inputs=specs[-1].inputs | accepted.inputs))
    return specs


def untracked(node: Node, state: State | None) -> list[str]:
    """Return a note for each thing that the step depends on but that cannot be recorded."""
    used = state.spec.observed if state and state.spec else {}
    if not used and not node.reach.untracked:
        return []
    reasons = dict(node.reach.untracked)
    for key, text in used.items():
        if text.endswith(observed.ELSEWHERE) and not key.startswith(observed.PACKAGE):
            reasons[observed.shown_name(key)] = "the step read it on a host whose disk the driver cannot see"
        elif text == observed.UNSURE:
            reasons[observed.shown_name(key)] = "it changed while the step ran; if the step reads it, redo the step"
    return [
        f"{name}: {reason}. If it has no bearing on the result, {_how_to_mark(node, name)}."
        for name, reason in sorted(reasons.items())
        if name in node.values.inexact or not is_unversioned(node, name)
    ]


def is_unversioned(node: Node, name: str) -> bool:
    return any(is_within(name, marked) for marked in (*node.step.unversioned, *node.reach.unversioned))


def _how_to_mark(node: Node, name: str) -> str:
    return "wrap it in unversioned()" if name in node.values.inexact else f"give the step unversioned=[{name!r}]"
