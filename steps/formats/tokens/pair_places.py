"""Note where a run has found its Megatron pairs. Its record knows a local file only by its content."""

import json

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for
from steps.config.mixture import MegatronPair, Mixture, Portion

FORMAT = 1


def write_places(run: str, mixture: Mixture) -> None:
    places = {}
    for name, component in mixture.components.items():
        tokens = component.tokens.tokens if isinstance(component.tokens, Portion) else component.tokens
        if isinstance(tokens, MegatronPair):
            places[name] = {"bin": tokens.bin, "idx": tokens.idx}
    if places:
        store_for(run).write(f"{run}/pairs.json", json.dumps({"format": FORMAT, "pairs": places}).encode())


def read_place(run: str, component: str) -> dict[str, str]:
    """Return the paths of a component's `bin` and `idx`."""
    try:
        stored = json.loads(store_for(run).read(f"{run}/pairs.json") or b"")
        require_format(run, stored["format"], FORMAT)
        return stored["pairs"][component]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(
            f"{run} does not say where the Megatron pair of {component} is, as no run of an earlier release does; "
            "make a branch of it, and ask for that branch's batch"
        ) from None
