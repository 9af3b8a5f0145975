"""Before a fused kernel is used on a device, compare it with the portable path on a small input."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steps.core.kernels.attention import attention, attention_kernel
from steps.core.kernels.experts.dispatch import apply_experts, expert_kernel
from steps.core.kernels.kernel_set import KernelSet, why_unavailable, without_it
from steps.core.mesh.hosts import largest_among_hosts

_MOST_TOKENS = 4096  # Enough for several of any kernel's largest blocks, and for a window that uses those.
_BITING_CAP = 1.0  # A model's own cap would hardly change the scores of a trial.
_TOLERANCE = {2: 0.05, 4: 0.002}  # By the bytes of a number; relative to the norm of each result.

Trial = tuple[Callable[..., Any], list[np.ndarray]]  # A function of kernels and inputs, and those inputs.


class AttentionUse(NamedTuple):
    seq: int
    group: int  # The query heads for each key head.
    key_size: int
    value_size: int
    has_documents: bool
    window: int | None
    cap: float | None = None

    def kernel(self, kernels: KernelSet, dtype: str) -> str:
        key, value = (jax.ShapeDtypeStruct((1, self.seq, 1, size), dtype) for size in (self.key_size, self.value_size))
        return attention_kernel(kernels, key, value, masked=self.has_documents or self.window is not None, cap=self.cap)

    def trial(self, rng: np.random.Generator) -> Trial:
        seq = min(max(self.seq, 16), _MOST_TOKENS)
        segments: Any = np.searchsorted([seq // 5, seq * 3 // 5], np.arange(seq))[None] if self.has_documents else None
        window = self.window and max(min(self.window, seq * 3 // 4), 2)

        def attend(kernels: KernelSet, *inputs: Any) -> Any:
            return attention(*inputs, segments=segments, kernels=kernels, window=window, cap=self.cap and _BITING_CAP)

        shapes = (2 * self.group, self.key_size), (2, self.key_size), (2, self.value_size)
        return attend, [rng.standard_normal((1, seq, *shape)) for shape in shapes]


class ExpertUse(NamedTuple):
    embed: int
    width: int
    activation: str
    is_gated: bool

    def kernel(self, kernels: KernelSet, dtype: str) -> str:
        return expert_kernel(kernels, jnp.dtype(dtype))

    def trial(self, rng: np.random.Generator) -> Trial:
        """Of three experts one gets no token, and some tokens choose a fourth, which is on another device."""
        tokens = 300
        chosen = np.stack([np.zeros(tokens, np.int32), rng.integers(2, 4, tokens, np.int32)], axis=1)

        def route(kernels: KernelSet, x: Any, weights: Any, *experts: Any) -> Any:
            return apply_experts(x, jnp.asarray(chosen), weights, experts, kernels, activation=self.activation)

        shapes = [(self.embed, self.width)] * (1 + self.is_gated) + [(self.width, self.embed)]
        matrices = [rng.standard_normal((3, *shape), np.float32) / shape[0] ** 0.5 for shape in shapes]
        return route, [rng.standard_normal((tokens, self.embed)), rng.random((tokens, 2)), *matrices]


Use = AttentionUse | ExpertUse


def checked_kernels(uses: Iterable[Use], dtype: str, devices: list[Any], wanted: KernelSet | None = None) -> KernelSet:
    """Return the fused kernels that `uses` need and that work. All hosts of `devices` must call this together."""
    kernels, passed = wanted or KernelSet.all_for(devices[0].platform), set[str]()
    device = next(each for each in devices if each.process_index == jax.process_index())
    needs = list(dict.fromkeys(uses)) if kernels.fused else []
    while untried := sorted({use.kernel(kernels, dtype) for use in needs} & kernels.fused - passed):
        name, alone = untried[0], kernels._replace(fused=frozenset(untried[:1]))
        problems = (_problem(use, dtype, alone, device) for use in needs if use.kernel(kernels, dtype) == name)
        problem = why_unavailable(name, device) or next(filter(None, problems), None)
        if largest_among_hosts(bool(problem), devices):
            print(f"warning: {without_it(name, problem or 'fails on another host')}", flush=True)
            kernels, passed = kernels.without(name), set()  # The others may now have more to do.
        else:
            passed.add(name)
    return kernels._replace(fused=frozenset(passed))


def _problem(use: Use, dtype: str, kernels: KernelSet, device: Any) -> str | None:
    function, inputs = use.trial(np.random.default_rng(0))
    run = functools.partial(_with_gradients, function, [jax.device_put(x.astype(dtype), device) for x in inputs])
    expected = run(KernelSet(kernels.platform))
    try:
        found = run(kernels)
    except Exception as error:  # Compilers raise errors of many classes.
        return f"cannot run here ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300})"
    size = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)])
    return None if size <= _TOLERANCE[jnp.dtype(dtype).itemsize] else f"differs from the portable path by {size:.1%}"


def _with_gradients(function: Callable[..., Any], inputs: list[Any], kernels: KernelSet) -> list[np.ndarray]:
    def run(*inputs: Any) -> Any:
        out, pull = jax.vjp(functools.partial(function, kernels), *inputs)
        return out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    with jax.default_matmul_precision("highest" if inputs[0].dtype == jnp.float32 else "default"):
        return [np.asarray(result, np.float32) for result in jax.jit(run)(*inputs)]
