"""Each tuned path gives the values and gradients of the plain one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from steps.config.mesh import MeshShape
from steps.core.axes import build_mesh
from steps.core.kernels.attention import attention, attention_kernel, splash_attention
from steps.core.kernels.blockwise import blockwise_attention
from steps.core.kernels.cross_entropy import LossSettings, token_losses, weighted_loss
from steps.core.kernels.delta_rule import delta_rule
from steps.core.kernels.experts.dispatch import apply_experts
from steps.core.kernels.experts.exchange import exchange_with_experts
from steps.core.kernels.kernel_set import KernelSet
from tests.support import reference
from tests.support.project import slow
from tests.support.reference import assert_close, normals, with_gradients
from tests.support.skips import NO_GPU

ON_GPU = jax.default_backend() == "gpu"
EXPERT_KERNELS = {
    "tiles": KernelSet("cpu"),
    "large tiles": KernelSet("gpu"),
    "ragged_dot": KernelSet("tpu"),
    "megablox": KernelSet.all_for("tpu")._replace(interpret=True),
}


def attention_inputs(seq, heads, kv, dim, boundaries):
    segments = np.cumsum(np.random.default_rng(1).random((2, seq)) < boundaries, axis=1, dtype=np.int32)
    return normals((2, seq, heads, dim), (2, seq, kv, dim), (2, seq, kv, dim)), segments


@pytest.mark.parametrize(
    ("seq", "kv", "block", "boundaries"),
    [(32, 4, 8, 0), (37, 2, 8, 0.1), (64, 1, 8, 0.05), (16, 4, 4, 1), (5, 2, 128, 0.3)],
)
def test_blockwise_attention(seq, kv, block, boundaries):
    inputs, segments = attention_inputs(seq, 4, kv, 8, boundaries)
    found = with_gradients(partial(blockwise_attention, segments=segments, block=block), *inputs)
    expected = with_gradients(partial(reference.attention, segments=segments), *inputs)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("window", [2, 8, 9, 21])
def test_blockwise_attention_with_a_window_and_narrow_values(window):
    (query, key, value), segments = attention_inputs(37, 4, 2, 8, 0.03)
    found, expected = (
        with_gradients(partial(kernel, segments=segments, window=window), query, key, value[..., :5])
        for kernel in (partial(blockwise_attention, block=8), reference.attention)
    )
    assert_close(found, expected)


def test_blocks_before_the_window_are_never_read():
    (query, key, value), segments = attention_inputs(32, 4, 2, 8, 0)
    value[:, :8] = np.nan  # A block that is only masked would spread this.
    out, (d_query, _, _) = with_gradients(
        partial(blockwise_attention, segments=segments, block=8, window=9), query, key, value
    )
    assert np.isfinite(out[:, 16:]).all() and np.isfinite(d_query[:, 16:]).all() and np.isnan(out[:, 15]).all()


@pytest.mark.parametrize("window", [None, pytest.param(40, marks=pytest.mark.slow)])
def test_splash_attention_in_pallas_interpreter(window):
    inputs, segments = attention_inputs(384 if window else 256, 4, 2, 64, 0.02)
    with jax.numpy_rank_promotion("allow"):
        found = with_gradients(partial(splash_attention, segments=segments, window=window, interpret=True), *inputs)
    assert_close(found, with_gradients(partial(reference.attention, segments=segments, window=window), *inputs))


@pytest.mark.skipif(not ON_GPU, reason=NO_GPU)
def test_cudnn_attention():
    inputs, segments = attention_inputs(256, 4, 2, 64, 0)
    cudnn = partial(attention, segments=None, kernels=KernelSet.all_for("gpu"))
    found = with_gradients(cudnn, *(x.astype(jnp.bfloat16) for x in inputs))
    assert_close(found, with_gradients(partial(reference.attention, segments=segments), *inputs), 5e-2)


CAPPED = {
    "blockwise": partial(blockwise_attention, block=32),
    "splash": partial(splash_attention, interpret=True),
}


@pytest.mark.parametrize("name", ["blockwise", slow("splash")])
def test_a_cap_on_the_scores(name):
    inputs, segments = attention_inputs(128, 2, 1, 16, 0.02)
    with jax.numpy_rank_promotion("allow"):
        found, expected = (
            with_gradients(partial(kernel, segments=segments, cap=0.7), *inputs)
            for kernel in (CAPPED[name], reference.attention)
        )
    assert_close(found, expected)
    keys = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
    assert attention_kernel(KernelSet.all_for("gpu"), keys, keys, masked=False, cap=0.7) == "flash"


@pytest.mark.parametrize("seq", [slow(1), 150])
def test_the_chunked_delta_rule_is_the_recurrence(seq):
    query, key, value, decay, strength, state = normals(
        *[(2, seq, 3, size) for size in (6, 6, 5)], (2, seq, 3), (2, seq, 3), (2, 3, 6, 5)
    )
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    decay = -np.abs(decay) * np.array([0.01, 1, 100], np.float32)[None, None]  # The last overflows a careless exponent.
    starts = np.zeros((2, seq), bool)
    starts[0, [at for at in (0, 5, 64, 127) if at < seq]] = True

    def flat(rule, *inputs):
        return jnp.concatenate([each.ravel() for each in rule(*inputs[:5], starts, inputs[5])])

    inputs = query, key, value, decay, 1 / (1 + np.exp(strength)), state
    assert_close(*(with_gradients(partial(flat, rule), *inputs) for rule in (delta_rule, reference.delta_rule)), 3e-5)


def test_the_kernel_follows_platform_and_mask():
    def kernel(platform, seq, masked):
        keys = jax.ShapeDtypeStruct((1, seq, 1, 64), jnp.bfloat16)
        return attention_kernel(KernelSet.all_for(platform), keys, keys, masked=masked)

    cases = [("tpu", 4096, True), ("tpu", 100, True), ("gpu", 4096, False), ("gpu", 4096, True), ("cpu", 4096, False)]
    assert [kernel(*case) for case in cases] == ["splash", "blockwise", "cudnn", "flash", "blockwise"]


@pytest.mark.parametrize("kernels", EXPERT_KERNELS.values(), ids=EXPERT_KERNELS)
def test_experts_drop_no_token_however_they_are_chosen(kernels):
    tokens, rng = 300, np.random.default_rng(0)
    inputs = normals((tokens, 40), (tokens, 2), (4, 40, 136), (4, 40, 136), (4, 136, 40))
    even = np.argsort(rng.random((tokens, 4)))[:, :2]
    skewed = np.argsort(rng.random((tokens, 4)) * [0.1, 1, 3, 9])[:, :2]
    tuned = jax.jit(lambda chosen: with_gradients(lambda x, w, *e: apply_experts(x, chosen, w, e, kernels), *inputs))
    plain = jax.jit(lambda chosen: with_gradients(lambda x, w, *e: reference.experts(x, chosen, w, e), *inputs))
    for chosen in (even, skewed, np.tile([3, 1], (tokens, 1)), even + 2, even - 2):  # The last two: some are elsewhere.
        assert_close(tuned(chosen), plain(chosen))


def test_the_exchange_drops_no_token_however_many_rounds_it_takes():
    tokens, rng = 4 * 300, np.random.default_rng(0)
    inputs = normals((tokens, 8), (tokens, 3), (12, 8, 16), (12, 8, 16), (12, 16, 8))
    mesh, split = build_mesh(MeshShape(expert=4), jax.devices("cpu")[:4]), PartitionSpec("expert")
    exchange = jax.shard_map(
        lambda chosen, x, w, *e: exchange_with_experts(x, chosen, w, e, KernelSet("cpu")),
        mesh=mesh,
        in_specs=split,
        out_specs=split,
        check_vma=False,
    )
    tuned = jax.jit(lambda chosen: with_gradients(partial(exchange, chosen), *inputs))
    plain = jax.jit(lambda chosen: with_gradients(lambda x, w, *e: reference.experts(x, chosen, w, e), *inputs))
    even, skewed = (np.argsort(rng.random((tokens, 12)) * np.geomspace(1, most, 12))[:, :3] for most in (1, 30))
    one_sender = np.where(np.arange(tokens)[:, None] < 300, np.array([[7, 6, 8]]), even)
    padded = np.where(np.arange(tokens)[:, None] % 3, -1, skewed)
    for chosen in (
        even,
        skewed,
        padded,
        one_sender,
        np.tile([5, 3, 4], (tokens, 1)),
    ):  # The last two take three rounds.
        assert_close(tuned(chosen), plain(chosen))


def test_experts_without_a_gate():
    inputs, kernels = normals((50, 128), (50, 2), (4, 128, 128), (4, 128, 128)), KernelSet("cpu")
    chosen = np.argsort(np.random.default_rng(0).random((50, 4)))[:, :2]

    def plain(x, weights, up, down):
        hidden = jnp.maximum(jnp.einsum("td,tkdm->tkm", x, up[chosen]), 0) ** 2
        return jnp.einsum("tk,tkm,tkmd->td", weights, hidden, down[chosen])

    found = with_gradients(lambda x, w, *e: apply_experts(x, chosen, w, e, kernels, "squared_relu"), *inputs)
    assert_close(found, with_gradients(plain, *inputs))


@pytest.mark.parametrize(("chunk", "padded", "cap"), [(50, 33, None), (16, 33, None), (7, 128, 2.0)])
def test_chunked_cross_entropy(chunk, padded, cap):
    x, table, weights = normals((50, 8), (padded, 8), 50)
    targets, head = np.random.default_rng(0).integers(0, 33, 50), LossSettings(33, chunk, 0.1, cap)
    mesh = build_mesh(MeshShape(), jax.devices()[:1])

    def tuned(x, table):
        total, gradients = jax.value_and_grad(lambda *a: 3 * weighted_loss(head, *a, targets, weights)[0], (0, 1))(
            x, table
        )
        return (total, token_losses(head, x, table, targets)), gradients

    def plain(x, table):
        logits = x @ table[:33].T
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        nats = -jax.nn.log_softmax(logits)[np.arange(50), targets]
        return 3 * weights @ (nats + 0.1 * jax.nn.logsumexp(logits, axis=1) ** 2), nats

    whole = PartitionSpec()
    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.shard_map(tuned, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))(x, table)
        assert_close(found, jax.jit(jax.value_and_grad(plain, (0, 1), has_aux=True))(x, table))
    assert not np.any(found[1][1][33:])


def test_dropout_on_attentions_weights_is_unbiased_and_the_same_on_any_tensor_axis():
    from steps.core.kernels.dropout_attention import dropout_attention

    query, key = jax.random.normal(jax.random.key(0), (2, 1, 12, 4, 8))
    value, segments = jnp.broadcast_to(jnp.eye(12)[None, :, None], (1, 12, 4, 12)), jnp.arange(12)[None] // 7
    settings = {"segments": segments, "window": 5}

    def weights(shards):
        def local(*parts):
            return dropout_attention(*parts, random_keys=jax.random.split(jax.random.key(1), 1), rate=0.25, **settings)

        split = (each.reshape(1, 12, shards, -1, each.shape[3]) for each in (query, key, value))
        on_mesh = jax.vmap(jax.vmap(local, 2, 2, axis_name="tensor"), None, axis_name="context", axis_size=1)
        return np.asarray(jax.jit(on_mesh)(*split)).reshape(value.shape)

    found, whole = weights(1), np.asarray(attention(query, key, value, kernels=KernelSet("cpu"), **settings))
    np.testing.assert_allclose(found, weights(2), atol=1e-6)
    np.testing.assert_allclose(found[found > 0], whole[found > 0] / 0.75, rtol=1e-4)
    assert np.mean(found[whole > 0] > 0) == pytest.approx(0.75, abs=0.1)
