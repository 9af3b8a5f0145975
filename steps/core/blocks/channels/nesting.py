"""Notice a hook that is called inside a JAX transformation, from which no value can get out."""

from jax.extend.core import get_opaque_trace_state


class Level:
    """The level of tracing at which a part of the model is called."""

    def __init__(self) -> None:
        self._state = get_opaque_trace_state()

    @property
    def is_left(self) -> bool:
        return get_opaque_trace_state() != self._state


def why_not_inside(hook: str) -> str:
    return (
        f"context.{hook} cannot be called inside lax.scan, lax.cond, jax.vmap, jax.checkpoint or the like; "
        "use a Python loop, or return the value from there and call it outside"
    )
