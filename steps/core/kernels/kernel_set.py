"""Which fused kernels a model may use. Each has a portable path that gives the same result."""

import importlib.util
from typing import Any, NamedTuple

FUSED = {"tpu": ("splash", "megablox"), "gpu": ("cudnn", "flash", "grouped")}
# What a run does without each of these kernels.
_ATTENTION, _EXPERTS = "attention runs block by block in plain JAX", "the experts run one after another"
_FALLBACKS = {"splash": _ATTENTION, "flash": _ATTENTION, "grouped": _EXPERTS}


class KernelSet(NamedTuple):
    platform: str
    fused: frozenset[str] = frozenset()
    interpret: bool = False  # Run a TPU's kernels in their interpreter, which works on any platform.

    @classmethod
    def all_for(cls, platform: str) -> "KernelSet":
        return cls(platform, frozenset(FUSED.get(platform, ())))

    def without(self, *names: str) -> "KernelSet":
        return self._replace(fused=self.fused.difference(names))


def why_unavailable(kernel: str, device: Any) -> str | None:
    """Return what keeps a kernel from even being tried on a device."""
    if kernel == "grouped" and not getattr(device, "compute_capability", "").startswith("9."):
        return "needs a Hopper GPU, such as an H100"
    if kernel in ("flash", "grouped") and not importlib.util.find_spec("tokamax"):
        return "needs the extra cuda on Python 3.12 or later"
    return None


def without_it(kernel: str, reason: str) -> str:
    return f"the kernel {kernel} {reason}, so {_FALLBACKS.get(kernel, 'another kernel is used')}, which is slower"
