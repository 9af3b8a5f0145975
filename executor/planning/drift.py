"""Compare how a step's output was made with how it would be made now, and say what cannot be compared."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from executor.graph import Node
from executor.identity.own_source import OwnSource
from executor.identity.texts import digest_text
from executor.masking import Mask, named_variables
from executor.planning.changes import UNDER_WAY, Change, changes, is_within, without_detail
from executor.records import layout
from executor.records.state import State, StepSpec, consumed
from executor.secrets import has_secret_name as is_secret
from infra.fields import IDENTITY, RECORDED, RUNTIME


@dataclass
class DriftChecker:
    mask: Mask
    own_source: OwnSource

    def spec(self, node: Node, states: Mapping[str, State | None]) -> StepSpec:
        """Return the spec that the step would be made from now. Inputs with no recorded output are left out."""
        spec = self.spec_without_inputs(node)
        spec.inputs = inputs_now(node, states)
        return spec

    def spec_without_inputs(self, node: Node) -> StepSpec:
        mask, reach = self.mask.values, node.reach
        identity, recorded, runtime = (mask(node.values.by_kind[kind]) for kind in (IDENTITY, RECORDED, RUNTIME))
        return StepSpec(
            node.step.version,
            identity,
            recorded,
            runtime,
            code=mask(node.code),
            inputs={},
            details=mask(reach.details),
            reads=mask(reach.reads) | _variables_read(node),
            stepstone=self.own_source.digest,
            edits=self.own_source.edits_reached_from(reach.stepstone),
        )

    def drift(self, node: Node, state: State, now: StepSpec) -> list[Change]:
        """List the step's drift. There is none if `now` matches the spec of its files or one that a user accepted."""
        found = [self.differences(node, spec, now) for spec in vouched_for(state)]
        if not found or not all(found):
            return []
        # List what has not been accepted, but with the values that the files were really made from.
        original = {(change.kind, change.field): change for change in found[0]}
        return without_detail([original.get((change.kind, change.field), change) for change in found[-1]])

    def differences(self, node: Node, old: StepSpec, now: StepSpec) -> list[Change]:
        # Identity values cannot change an overridden path, so a change to them counts as drift.
        fixed_path = node.step.override_output_path is not None
        found = changes(old, now, identity=fixed_path, unversioned=(*node.step.unversioned, *node.reach.unversioned))
        if old.stepstone != now.stepstone:
            for name in sorted(old.edits.keys() | now.edits.keys()):
                if old.edits.get(name) != (present := self.own_source.digest_of(name)):
                    found.append(Change("stepstone", name, old.edits.get(name), present))
        return found


def inputs_now(node: Node, states: Mapping[str, State | None]) -> dict[str, str]:
    inputs = {
        other.key: consumed(states[other.path]) if other in node.watches else _latest_output(states[other.path])
        for other in node.inputs
    }
    return {key: output for key, output in inputs.items() if output}


def vouched_for(state: State) -> list[StepSpec]:
    """Return the spec that a step's files were made from, followed by the specs that a user accepted for them."""
    if (made_from := state.spec or state.removed) is None:
        return []
    # An accepted spec omits inputs that had no record at the time. Those carry over from the spec before it.
    specs = [made_from]
    for accepted in state.accepted:
        specs.append(replace(accepted, inputs=specs[-1].inputs | accepted.inputs))
    return specs


def untracked(node: Node) -> list[str]:
    """Return a note for each thing that the step depends on but that cannot be recorded."""
    if not node.reach.untracked and not node.reach.variables:
        return []
    reasons = dict(node.reach.untracked)
    for name in sorted(node.reach.variables):
        if not is_secret(name) and name not in node.step.env_vars:
            reasons[name] = f"the step reads this environment variable; to track it, pass env_vars=[{name!r}]"
    return [
        f"{name}: {reason}. If it has no bearing on the result, {_how_to_mark(node, name)}."
        for name, reason in sorted(reasons.items())
        if name in node.values.inexact or not is_unversioned(node, name)
    ]


def is_unversioned(node: Node, name: str) -> bool:
    return any(is_within(name, marked) for marked in (*node.step.unversioned, *node.reach.unversioned))


def _how_to_mark(node: Node, name: str) -> str:
    return "wrap it in unversioned()" if name in node.values.inexact else f"give the step unversioned=[{name!r}]"


def _variables_read(node: Node) -> dict[str, str]:
    """Return a digest of each variable in `env_vars` that the code reads. The values themselves may be secret."""
    names = [name for name in node.reach.variables if name in node.step.env_vars and not is_secret(name)]
    values = named_variables(node.step) if names else {}
    return {name: digest_text("variable", _digest(values[name])) if name in values else "(not set)" for name in names}


def _latest_output(state: State | None) -> str | None:
    if state is None:
        return None
    if state.result:
        return state.result.id
    if state.spec:
        return f"{UNDER_WAY} {_digest(layout.encode(vars(replace(state.spec, runtime={}))).decode())}"
    return state.removed_id


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]
