"""Work out the spec that a step would be made from now."""

import hashlib
import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from executor.graph import Node
from executor.identity import observed
from executor.identity.orders import orders_in_config
from executor.identity.own_source import OwnSource
from executor.masking import Mask, named_variables
from executor.planning.changes import UNDER_WAY
from executor.records import layout
from executor.records.state import State, StepSpec, consumed
from infra.fields import IDENTITY, RECORDED, RUNTIME


class Digests(Protocol):
    """The digests of Stepstone's own source: of all of it, and of single definitions."""

    digest: str

    def digest_of(self, definition: str) -> str: ...


class Source(Protocol):
    """Says how steps would be made now. That is read from the experiment's code, or from the record of its last run."""

    @property
    def stepstone(self) -> Digests: ...

    def spec_of(self, node: Node, mask: Mask) -> StepSpec:
        """Return the step's spec, without its inputs."""

    def present_text(self, node: Node, key: str, used: Mapping[str, str]) -> str:
        """Describe the present state of one of the files, variables and packages that the step has `used`."""


@dataclass
class LiveSource:
    """The code that this process has loaded, and the files and variables that it sees."""

    prefix: str
    stepstone: OwnSource

    def spec_of(self, node: Node, mask: Mask) -> StepSpec:
        return _spec_without_inputs(node, mask, self.stepstone)

    def present_text(self, node: Node, key: str, used: Mapping[str, str]) -> str:
        return observed.present_text(key, used, self.prefix, variables_of(node))


def _spec_without_inputs(node: Node, mask: Mask, own_source: OwnSource) -> StepSpec:
    reach, by_kind = node.reach, node.values.by_kind
    for entries in (*by_kind.values(), reach.reads):
        mask.learn(entries)
    in_config = orders_in_config(node.step.fn, node.step.config) if node.values.may_hold_dicts else {}
    return StepSpec(
        node.step.version,
        mask.values(by_kind[IDENTITY]),
        mask.values(by_kind[RECORDED]),
        mask.values(by_kind[RUNTIME]),
        code=mask.code(node.code),
        inputs={},
        details=mask.values(reach.details),
        reads=mask.values(reach.reads) | _variables_read(node),
        stepstone=own_source.digest,
        edits=own_source.edits_reached_from(reach.stepstone),
        orders=mask.values(reach.orders | in_config),
        omitted=sorted(reach.omitted),
    )


def inputs_now(node: Node, states: Mapping[str, State | None]) -> dict[str, str]:
    """Return the content id of each input, leaving out those with no recorded output."""
    inputs = {}
    for other in node.inputs:
        state = states[other.path]
        if state and state.checkpoints_id and other.path in node.hooks.reads_checkpoints_of():
            inputs[other.key] = state.checkpoints_id
        elif output := consumed(state) if other in node.watches else _latest_output(state):
            inputs[other.key] = output
    return inputs


def variables_of(node: Node) -> Mapping[str, str]:
    return ChainMap(named_variables(node.step), os.environ)


def _variables_read(node: Node) -> dict[str, str]:
    """Return a digest of each variable that the code reads by name, unless it holds a credential."""
    names = [
        name for name in node.reach.variables if name in node.step.env_vars or not observed.describes_machine(name)
    ]
    texts = {name: observed.variable_text(name, variables_of(node)) for name in names}
    return {name: text for name, text in texts.items() if text != observed.SECRET}


def _latest_output(state: State | None) -> str | None:
    if state is None:
        return None
    if state.result:
        return state.result.content_id
    if state.spec:
        begun = layout.encode(vars(replace(state.spec, runtime={}, observed={})))
        return f"{UNDER_WAY} {hashlib.sha256(begun).hexdigest()[:12]}"
    return state.removed_id
