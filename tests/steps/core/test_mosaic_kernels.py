"""The GPU's kernels give the plain reference's values and gradients: on a GPU, or else in JAX's interpreter."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steps.core.kernels.attention import attention
from steps.core.kernels.checks import AttentionUse, checked_kernels
from steps.core.kernels.experts.dispatch import apply_experts
from steps.core.kernels.kernel_set import KernelSet
from steps.core.update.cross_compile import posing_as
from tests.support import reference
from tests.support.reference import assert_close, normals, with_gradients
from tests.support.skips import needs_mosaic

pytestmark = [pytest.mark.slow, *needs_mosaic]

KERNELS = KernelSet.all_for("gpu").without("cudnn")


@pytest.fixture(autouse=True)
def strict_ranks():
    """tokamax's own code promotes ranks."""


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    if jax.default_backend() == "gpu":
        yield
        return
    import tokamax
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode
    from jax.experimental.pallas import mosaic_gpu

    # The interpreter lacks these two reductions, and must skip the barriers that tokamax writes by hand.
    monkeypatch.setattr(mosaic_gpu, "max", lambda x, axis, **_: jnp.max(x, axis), raising=False)
    monkeypatch.setattr(mosaic_gpu, "sum", lambda x, axis, **_: jnp.sum(x, axis), raising=False)
    h100 = SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100", core_count=2)
    interpreting = force_gpu_interpret_mode(InterpretGPUParams(inline_mgpu="ignore"))
    with interpreting, posing_as(h100), tokamax.config.cross_compile(True):
        yield


def in_bfloat16(*shapes):
    return [jnp.asarray(each, jnp.bfloat16) for each in normals(*shapes)]


def assert_agree(kernel, plain, *inputs):
    """The reference takes the same rounded inputs and output gradient, in float32."""
    found = with_gradients(lambda *each: kernel(*each).astype(jnp.float32), *inputs, precision="default")
    assert_close(found, with_gradients(plain, *(each.astype(jnp.float32) for each in inputs)), 0.02)


# Without tokamax's own barriers, its forward pass can be interpreted only for two blocks of keys.
@pytest.mark.parametrize(
    ("seq", "kv", "dim", "out", "starts", "window", "cap"),
    [
        (200, 1, 24, 16, [5, 128], None, None),
        (256, 2, 128, 64, [190], 70, 0.7),
        (128, 1, 192, 128, [90], 60, 0.7),  # A head of this size takes tokamax's backward pass.
    ],
)
def test_attention(seq, kv, dim, out, starts, window, cap):
    segments = np.searchsorted(starts, np.arange(seq), side="right")[None].astype(np.int32)
    settings = {"segments": segments, "window": window, "cap": cap}
    inputs = in_bfloat16((1, seq, 2, dim), (1, seq, kv, dim), (1, seq, kv, out))
    assert_agree(partial(attention, kernels=KERNELS, **settings), partial(reference.attention, **settings), *inputs)


def test_large_capped_scores_do_not_overflow_in_float16():
    query, key, value = (jnp.asarray(each, jnp.float16) for each in normals(*[(1, 128, 1, 64)] * 3))
    settings = {"segments": np.zeros((1, 128), np.int32), "cap": 50.0}
    expected = reference.attention(*(each.astype(jnp.float32) for each in (8 * query, key, value)), **settings)
    assert_close(attention(8 * query, key, value, kernels=KERNELS, **settings), expected, 0.01)


def test_the_backward_pass_never_reads_the_tiles_of_other_documents():
    from steps.core.kernels.flash import reach_of
    from steps.core.kernels.flash_gradients import Softmax, flash_gradients

    *inputs, d_out = in_bfloat16((2, 384, 2, 64), (2, 384, 1, 64), (2, 384, 1, 64), (2, 384, 2, 64))
    segments, wide = np.arange(384)[None] // np.array([[320], [128]]), [each.astype(jnp.float32) for each in inputs]
    out, pull = jax.vjp(partial(reference.attention, segments=segments), *wide)
    log_total = jax.nn.logsumexp(reference.scores(*wide[:2], segments), axis=-1)
    spoiled = tuple(each.at[1, 128:256].set(jnp.nan) for each in inputs)
    found = flash_gradients(Softmax(1 / 8, None), spoiled, reach_of(jnp.int32(segments), None), out, log_total, d_out)
    for one, expected in zip(found, pull(d_out.astype(jnp.float32)), strict=True):
        assert_close(*(each.at[1, 128:256].set(0) for each in (one, expected)), 0.02)


@pytest.mark.parametrize(("embed", "width"), [(40, 136), (1088, 64)])
def test_experts(embed, width):
    """One expert gets no token, and some tokens choose one that is elsewhere."""
    x, weights, *experts = in_bfloat16((150, embed), (150, 2), *[(3, embed, width)] * 2, (3, width, embed))
    chosen = np.stack([np.zeros(150, np.int32), np.random.default_rng(0).integers(2, 4, 150, np.int32)], axis=1)
    assert_agree(
        lambda x, w, *e: apply_experts(x, chosen, w, e, KERNELS),
        lambda x, w, *e: reference.experts(x, chosen, w, e),
        *(x, weights, *(each / each.shape[1] ** 0.5 for each in experts)),
    )


@pytest.mark.parametrize(("factor", "passed"), [(1, {"flash"}), (1.2, set())])
def test_the_check_before_a_run_finds_a_wrong_gradient(monkeypatch, capsys, factor, passed):
    from steps.core.kernels import flash

    jax.clear_caches()
    right = flash.flash_gradients
    monkeypatch.setattr(flash, "flash_gradients", lambda *given: [each * factor for each in right(*given)])
    uses = [AttentionUse(128, 1, 64, 64, has_documents=True, window=None)]
    assert checked_kernels(uses, "bfloat16", jax.local_devices()[:1], KERNELS).fused == passed
    assert ("the kernel flash differs from the portable path" in capsys.readouterr().out) == (not passed)
