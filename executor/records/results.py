"""A copy of what each step's latest result was made from, kept outside the step's folder.

People delete folders by hand. Without this copy, nothing could tell afterwards that the steps which were made from
that folder are out of date.
"""

import hashlib

from executor.records import layout
from executor.records.content import former_of
from executor.records.state import State, encode_state, parse_state
from infra.storage import store_for


def remember(prefix: str, key: str, state: State) -> None:
    """Back up a state, as it would be after a clean-up. The step must have a result, or have had one."""
    copy = State(state.name, state.digest, accepted=state.accepted, checkpoints_id=state.checkpoints_id)
    if result := state.result:
        copy.removed, copy.removed_id, copy.former = state.spec, result.content_id, former_of(result, state.spec)
    else:
        copy.removed, copy.removed_id, copy.former = state.removed, state.removed_id, state.former
    store_for(prefix).write(_url(prefix, key), encode_state(copy))


def recall(prefix: str, key: str) -> State | None:
    data = store_for(prefix).read(url := _url(prefix, key))
    return None if data is None else parse_state(data, url)


def _url(prefix: str, key: str) -> str:
    name = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:24]
    return f"{layout.shared_folder(prefix, 'results')}/{name}"
