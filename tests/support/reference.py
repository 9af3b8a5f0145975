"""The model and its losses, written plainly: whole matrices, every expert on every token, nothing from the core."""

import jax
import jax.numpy as jnp
import numpy as np

from steps.core.batches.inputs import Batch


def random_batch(config, seed=0):
    """With several documents to a row, and rows scored to very different lengths."""
    rng, shape = np.random.default_rng(seed), (config.batch_size, config.model.max_seq_len)
    tokens, targets = rng.integers(0, config.model.vocab_size, (2, *shape), np.int32)
    scored = np.arange(shape[1])[None] < rng.integers(1, shape[1] + 1, (shape[0], 1))
    return Batch(tokens, targets, np.cumsum(rng.random(shape) < 0.2, axis=1, dtype=np.int32), scored.astype(np.float32))


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, *inputs, precision="highest"):
    @jax.jit
    @jax.default_matmul_precision(precision)
    def run(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    return run(*inputs)


def assert_close(found, expected, tolerance=1e-5):
    """Each array to within `tolerance` of its own largest value."""
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert np.isfinite(other).all()
        limit = tolerance * np.abs(other).max()
        np.testing.assert_allclose(one, other, rtol=0, atol=limit, err_msg=jax.tree_util.keystr(path))


def scores(query, key, segments, window=None, cap=None):
    key = jnp.repeat(key, query.shape[2] // key.shape[2], axis=2)
    allowed = (segments[:, :, None] == segments[:, None, :]) & np.tri(query.shape[1], dtype=bool)[None]
    if window:
        allowed &= ~np.tri(query.shape[1], k=-window, dtype=bool)[None]
    products = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    return jnp.where(allowed[:, None], cap * jnp.tanh(products / cap) if cap else products, -jnp.inf)


def attention(query, key, value, segments, window=None, cap=None):
    value = jnp.repeat(value, query.shape[2] // value.shape[2], axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores(query, key, segments, window, cap)), value)


@jax.numpy_rank_promotion("allow")
def delta_rule(query, key, value, log_decay, strength, starts, state):
    """One token at a time."""

    def advance(state, token):
        query, key, value, log_decay, strength, start = token
        state = state * (jnp.exp(log_decay) * ~start[:, None])[..., None, None]
        update = strength[..., None] * (value - jnp.einsum("bhkv,bhk->bhv", state, key))
        state += key[..., None] * update[..., None, :]
        return state, jnp.einsum("bhkv,bhk->bhv", state, query)

    by_token = [jnp.swapaxes(each, 0, 1) for each in (query, key, value, log_decay, strength, starts)]
    state, results = jax.lax.scan(advance, state, by_token)
    return results.swapaxes(0, 1), state


def experts(x, chosen, weights, stacks):
    gates = jnp.sum(jax.nn.one_hot(chosen, len(stacks[0])) * weights[..., None], axis=-2)
    return sum(gates[..., e, None] * _swiglu(x, *(stack[e] for stack in stacks)) for e in range(len(stacks[0])))


@jax.numpy_rank_promotion("allow")
def forward(model, weights, batch, seen=None):
    """The logits, and the two routing losses. `seen` gets each layer's values."""
    seen = {} if seen is None else seen
    rows, seq = batch.tokens.shape
    positions = np.array([[list(row[:at]).count(row[at]) for at in range(seq)] for row in batch.segments])
    turn = np.exp(1j * positions[..., None, None] * model.rope_theta ** (-np.arange(0, 1, 2 / model.head_size)))

    def norm(x, gain):
        return gain * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + model.norm_eps)

    def rotate(x):
        z = jax.lax.complex(*jnp.split(x, 2, axis=-1)) * turn
        return jnp.concatenate([z.real, z.imag], axis=-1)

    x, balance, router_z = weights.embedding[batch.tokens], 0.0, 0.0
    for layer in range(model.num_layers):
        block = jax.tree.map(lambda stack: stack[layer], weights.blocks)  # noqa: B023
        h, part = norm(x, block.attention_norm.gain), block.attention
        q, k, v = ((h @ w).reshape(rows, seq, -1, model.head_size) for w in (part.query, part.key, part.value))
        seen[layer] = own = {"scores": scores(rotate(q), rotate(k), batch.segments)}
        own["attention"] = attention(rotate(q), rotate(k), v, batch.segments).reshape(rows, seq, -1) @ part.out
        x += own["attention"]
        h, part = norm(x, block.feed_forward_norm.gain), block.feed_forward
        if not model.num_experts:
            x += _swiglu(h, part.gate, part.up, part.down)
            continue
        logits = h @ part.router
        chosen = jnp.argsort(-logits)[..., : model.num_experts_per_token]
        top = jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=-1))
        routed = experts(h, chosen, top, (part.experts.gate, part.experts.up, part.experts.down))
        own |= {
            "chosen": chosen,
            "feed_forward": routed + _swiglu(h, part.shared.gate, part.shared.up, part.shared.down),
        }
        own["output"] = x = x + own["feed_forward"]
        for row in range(rows):
            shares = jnp.bincount(chosen[row].ravel(), length=model.num_experts) / chosen[row].size
            balance += model.num_experts * shares @ jax.nn.softmax(logits[row]).mean(axis=0) / rows
        router_z += jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2)

    return norm(x, weights.final_norm.gain) @ weights.output.T, balance, router_z


def log_probabilities(logits, batch):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], axis=-1)[..., 0]


def objective(config, weights, batch):
    """The whole training objective, and its parts."""
    model, (logits, balance, router_z) = config.model, forward(config.model, weights, batch)
    nats = -log_probabilities(logits, batch)
    loss, z_loss = (jnp.average(each, weights=batch.scored) for each in (nats, jax.nn.logsumexp(logits, axis=-1) ** 2))
    penalties = model.balance_loss_weight * balance + model.router_z_loss_weight * router_z
    return loss + config.trainer.z_loss_weight * z_loss + penalties, (loss, balance, router_z)


@jax.numpy_rank_promotion("allow")
def transformer_xl_loss(model, weights, batch):
    """With LayerNorm, ReLU, biases and relative positions. Nothing here treats the backward pass in any special way."""
    (rows, seq), unit, pre = batch.tokens.shape, model.unit_scale, model.norm_placement == "pre"
    count, longest = model.relative_positions.frequencies, model.relative_positions.max_period
    periods = 2 * (longest / 2) ** (np.arange(count // 2) / (count // 2 - 1))
    angles = 2 * np.pi * (np.arange(seq)[None, :] - np.arange(seq)[:, None])[..., None] / periods
    sinusoids = np.sqrt(2) * np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)
    allowed = (batch.segments[:, :, None] == batch.segments[:, None, :]) & np.tri(seq, dtype=bool)

    def norm(x, part):
        return (
            part.gain * (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + model.norm_eps)
            + part.bias
        )

    def dense(x, weight):
        return x @ weight * (weight.size**-0.25 if unit else 1)

    def attend(x, part):
        q, k, v = jnp.split(dense(x, jnp.concatenate([part.query, part.key, part.value], axis=1)), 3, axis=-1)
        q, k, v = (each.reshape(rows, seq, model.num_heads, -1) for each in (q + part.query_bias, k, v))
        places = (sinusoids @ part.positions * (count**-0.5 if unit else 1)).reshape(seq, seq, model.num_heads, -1)
        scores = (jnp.einsum("bqhd,bkhd->bhqk", q, k) + jnp.einsum("bqhd,qkhd->bhqk", q, places)) / np.sqrt(q.shape[-1])
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(allowed[:, None], scores, -jnp.inf)), v)
        return dense(mixed.reshape(rows, seq, -1), part.out) + part.out_bias

    def feed_forward(x, part):
        return dense(jnp.maximum(dense(x, part.up) + part.up_bias, 0), part.down) + part.down_bias

    x = norm(weights.embedding[batch.tokens], weights.embedding_norm)
    for n in range(2 * model.num_layers):
        block = jax.tree.map(lambda stack: stack[n // 2], weights.blocks)  # noqa: B023
        f, part, own_norm = [
            (attend, block.attention, block.attention_norm),
            (feed_forward, block.feed_forward, block.feed_forward_norm),
        ][n % 2]
        alpha = 1 / (1 + n) if model.residual_alpha == "mean" else model.residual_alpha
        x = np.sqrt(1 - alpha) * x + np.sqrt(alpha) * f(norm(x, own_norm) if pre else x, part)
        x = x if pre else norm(x, own_norm)
    x = norm(x, weights.final_norm) if pre else x
    logits = x @ weights.output.T * (model.hidden_dim**-0.5 if unit else 1) + weights.output_bias
    nats = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], axis=-1)[..., 0]
    return jnp.average(nats, weights=batch.scored), logits


def _swiglu(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down
