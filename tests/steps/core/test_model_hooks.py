"""What a user's own parts can see, share and report, each against a count of the test's own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infra import InputError
from steps import MeshConfig, ModelConfig
from steps.config.model.settings import own_measures
from steps.core.inference.decoders import RereadingDecoder
from steps.core.inference.sampling import Sampler
from steps.core.layers import Block, Embedding, Head, Logits, Mlp, Moe, Table, linear, param
from steps.core.model.parts import Parts
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support import reference
from tests.support.generation import logits_after
from tests.support.project import slow
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, tiny_config
from tests.support.whole_models import Assembled, Forgetful, model_of

ONE_LAYER = replace(DENSE, num_layers=1)


def first_pass(model, devices=1, step=1, **settings):
    config = tiny_config(model, trainer=settings)
    trainer, batch = Trainer(update_rule_of(config), jax.devices()[:devices]), random_batch(config)
    weights = trainer.initial_state().weights
    found, gradients = jax.jit(trainer.gradients)(weights, trainer.model.place(batch, 8), np.float32(1), step)
    return batch, *jax.device_get((weights, found, gradients))


@pytest.mark.parametrize("masked", [True, slow(False)])
def test_a_block_sees_its_place_on_a_mesh(masked):
    class Looking(Block):
        def __call__(self, x, context):
            for name in ("tokens", "segments", "positions"):
                assert getattr(context, name).shape == x.shape[:2]
                context.observe(name, getattr(context, name) * (1 + context.tokens))
            context.log("step", context.step)
            return x, None

    model = model_of(replace(ONE_LAYER, mask_documents=masked), Looking)
    batch, _, found, _ = first_pass(model, 4, step=7, mesh=MeshConfig(fsdp=2, tensor=2), micro_batch_size=2)
    segments = (batch.segments - batch.segments[:, :1]) * masked
    positions = [[list(row[:at]).count(row[at]) for at in range(16)] for row in segments]
    for name, expected in {"tokens": batch.tokens, "segments": segments, "positions": positions}.items():
        assert_close(found.reports[0].observed["", name][0], np.mean(expected * (1 + batch.tokens), axis=0))
    assert found.reports[0].metrics["step"] == 7


def test_layers_share_values_within_one_loop():
    class Passing(Block):
        def __call__(self, x, context):
            context.log("latest", context.shared("number", jnp.float32(-1)))
            context.log("mirror", context.shared("number", jnp.float32(-1), layer=5 - context.layer))
            context.log("beyond", context.shared("number", jnp.float32(-1), layer=context.layer - 2))
            context.share("number", 10.0 + context.layer)
            return x, None

    model = model_of(replace(DENSE, num_layers=6), Passing)
    assert len(Parts(model).stacks.groups) == 1
    metrics = first_pass(model)[2].reports[0].metrics
    assert metrics["latest"].tolist() == [-1, 10, 11, 12, 13, 14]
    assert metrics["mirror"].tolist() == [-1, -1, -1, 12, 11, 10]
    assert metrics["beyond"].tolist() == [-1, -1, 10, 11, 12, 13]


@pytest.mark.slow
def test_own_ends_and_a_further_prediction_against_plain_jax():
    class Factored(Embedding):
        narrow: Table
        widen: jax.Array

        def __call__(self, context):
            return linear(self.narrow(context.tokens, context), self.widen)

    class Explicit(Head):
        def __call__(self, x, context):
            context.add_loss("ahead", 0.3 * Logits(x, self.table).loss(context, ahead=3))
            return Logits(jnp.sin(linear(x, self.table.T)))

    class Idle(Block):
        def __call__(self, x, context):
            return x, None

    def embedding(config):
        return Factored.declare(config, table=None, narrow=Table.declare(config, rank=4), widen=param(rank=4, embed=32))

    model = model_of(replace(ONE_LAYER, logit_cap=0.8, initializer_std=0.5), Idle, embedding, Explicit)
    mesh = MeshConfig(data=2, tensor=2)
    batch, weights, found, gradients = first_pass(model, 4, mesh=mesh, micro_batch_size=2, z_loss_weight=0)
    assert (
        model.parameters
        == DENSE.parameters - sum(each.size for each in jax.tree.leaves(weights.blocks)) - 33 * 28 + 128
    )

    def plain(rows, widen, table):
        x = rows[batch.tokens] @ widen
        logits = x @ table[:33].T
        main = -reference.log_probabilities(0.8 * jnp.tanh(jnp.sin(logits) / 0.8), batch)
        later = batch._replace(targets=batch.targets[:, 2:])
        further = -reference.log_probabilities(0.8 * jnp.tanh(logits[:, :-2] / 0.8), later)
        counted = batch.scored[:, 2:] * (batch.segments[:, 2:] == batch.segments[:, :-2])
        parts = jnp.sum(main * batch.scored) / batch.scored.sum(), 0.3 * jnp.sum(further * counted) / batch.scored.sum()
        return sum(parts), parts

    def own(tree):
        return tree.own_embedding.narrow.rows, tree.own_embedding.widen, tree.output

    expected, parts = jax.grad(plain, (0, 1, 2), has_aux=True)(*own(weights))
    assert_close((found.main, found.reports[-1].losses["ahead"][0]), parts)
    assert_close(own(gradients), expected)


def returning(change):
    class Returning(Block):
        def __call__(self, x, context):
            x, routing = Block.__call__(self, x, context)
            return x, change(routing, context)

    return model_of(replace(MOE, num_layers=1, balance_loss_weight=1.0, router_z_loss_weight=0.1), Returning)


@pytest.mark.slow
def test_stock_experts_have_their_balance_loss_once_whatever_the_block_returns():
    *_, stock = first_pass(replace(MOE, num_layers=1, balance_loss_weight=1.0, router_z_loss_weight=0.1))
    for change, was_lost in [
        (lambda routing, context: None, True),
        (lambda routing, context: jax.tree.map(lambda each: each + 0, routing), False),
        (lambda routing, context: routing._replace(balance_loss=jnp.float32(0)), True),
        (lambda routing, context: context.add_loss("by hand", routing.balance_loss / len(context.tokens)), True),
    ]:
        assert_close(
            first_pass(model := returning(change))[3].blocks.feed_forward.router, stock.blocks.feed_forward.router
        )
        assert bool(own_measures(model).earlier_fault) == was_lost


@pytest.mark.slow
def test_each_router_follows_its_own_load_over_all_its_calls():
    base = replace(MOE, num_layers=1, num_experts=8, balance_bias_rate=0.01)
    config = tiny_config(model_of(base, lambda config: Forgetful.declare(config, extra=Moe.declare(config))))
    trainer = Trainer(update_rule_of(config), jax.devices()[:1])
    state, metrics = trainer.step(trainer.initial_state(), trainer.model.place(random_batch(config), 8), np.float32(0))
    extra, first, second = jax.device_get(metrics.losses).routing.load
    blocks = state.weights.blocks
    assert_close(blocks.extra.balance_bias[0], 0.01 * np.sign(np.round(1 / 8 - extra, 5)))
    assert_close(blocks.feed_forward.balance_bias[0], 0.01 * np.sign(np.round(1 / 4 - first - second, 5)))


def inside_scan(body):
    return lambda self, x, context: jax.lax.scan(lambda x, _: (body(self, x, context) or x, None), x, length=2)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (inside_scan(lambda _, x, context: context.add_loss("a", x)), "add_loss cannot be called inside lax.scan"),
        (inside_scan(lambda _, x, context: context.share("a", x)), "share cannot be called inside"),
        (lambda _, x, context: jax.vmap(lambda row: context.log("a", row))(x), "log cannot be called inside"),
        (inside_scan(lambda self, x, context: self.feed_forward(x, context)[2:]), "would lose their balance loss"),
        (lambda _, x, context: [context.observe("a", x), context.observe("a", x)], "observes 'a' twice"),
        (lambda _, x, context: context.shared("skpi", x), "nothing shares the value 'skpi'"),
        (lambda _, x, context: context.with_window(context.step), "a window is a plain number"),
    ],
)
def test_a_misused_hook_is_refused_in_the_plan_and_in_training(body, message):
    class Misusing(Block):
        def __call__(self, x, context):
            body(self, x, context)
            return x, None

    model = model_of(replace(MOE, num_layers=1), Misusing)
    assert message in own_measures(model).problem
    with pytest.raises(InputError, match=message):
        Trainer(update_rule_of(tiny_config(model)), jax.devices()[:1]).traced()


def test_each_layer_has_its_own_initializer_and_all_are_one_loop():
    class Gained(Block):
        gain: jax.Array
        noise: jax.Array

    class Model(ModelConfig):
        def declare_layer(self, layer):
            noise = param(rows=64, columns=32, initializer=jax.nn.initializers.orthogonal(1 + layer))
            return Gained.declare(self, gain=param("gain", width=3, initializer=2.0 * layer or None), noise=noise)

    trainer = Trainer(
        update_rule_of(tiny_config(Model(**vars(replace(DENSE, zero_centered_gains=True))))), jax.devices()[:1]
    )
    blocks = jax.device_get(trainer.initial_state().weights.blocks)
    assert len(trainer.model.transformer.stacks.groups) == 1
    assert (blocks.gain + 1).tolist() == [[1] * 3, [2] * 3]
    assert_close(blocks.noise.mT @ blocks.noise, np.stack([np.eye(32), 4 * np.eye(32)]))


def extra_flops(body):
    class Working(Block):
        def __call__(self, x, context):
            return Block.__call__(self, x + body(self, x, context), context)

    return model_of(DENSE, Working).flops_per_token - DENSE.flops_per_token


def test_flops_follow_loops_maps_solves_and_the_layers_number():
    def attend(self, x, context):
        return self.attention(x, context)

    once = extra_flops(attend)
    assert once == 2 * (2 * (2 * 32 * 32 + 2 * 32 * 16) + 4 * 16 * (4 * 8 + 3))
    assert extra_flops(lambda s, x, c: jax.lax.fori_loop(0, 5, lambda _, x: attend(s, x, c), x)) == 5 * once
    assert extra_flops(lambda s, x, c: jax.vmap(lambda x: attend(s, x, c))(jnp.stack([x] * 3)).sum(0)) == 3 * once
    assert extra_flops(lambda s, x, c: attend(s, x, c) if c.layer == 1 else 0) == once // 2
    triangular = 2 * 16 * 32
    assert extra_flops(lambda s, x, c: jax.scipy.linalg.solve_triangular(jnp.eye(16), x[0])[None]) == triangular
    assert extra_flops(lambda s, x, c: jnp.linalg.solve(jnp.eye(16), x[0])[None]) == 2 * triangular + round(
        2 * 2 / 3 * 16**2
    )


def test_flops_of_a_decomposition_are_refused():
    class Decomposing(Block):
        def __call__(self, x, context):
            return jnp.linalg.svd(x, full_matrices=False)[2], None

    with pytest.raises(InputError, match="a decomposition"):
        model_of(DENSE, Decomposing).steps_for(1e12, 8)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_planned_memory_follows_a_looped_block(remat):
    class Looped(Block):
        def __call__(self, x, context):
            for _ in range(6):
                x = Block.__call__(self, x, context)[0]
            return x, None

    base = replace(DENSE, hidden_dim=64, intermediate_dim=256, num_layers=6, max_seq_len=256)
    config = tiny_config(model_of(base, Looped), trainer={"remat": remat, "micro_batch_size": 8})
    trainer = Trainer(update_rule_of(config), jax.devices()[:1])
    compiled = trainer.compiled.memory_analysis()
    assert trainer.estimate.peak_bytes == pytest.approx(
        compiled.temp_size_in_bytes + compiled.argument_size_in_bytes, rel=0.4
    )


@pytest.mark.slow
def test_a_recurrent_block_generates_from_a_state_of_fixed_size(capsys):
    class Recurrent(Block):
        def __call__(self, x, context):
            lengths.add(x.shape[1])
            total = context.recall("total", jnp.ones_like(x[:, :1])) + jnp.cumsum(x, axis=1)
            if remembers:
                context.remember("total", total[:, -1:])
            return x + self.feed_forward(total / 9 + context.shift(x, 2), context)[0], None

    for remembers in (True, False):
        lengths, base = set(), replace(ONE_LAYER, max_seq_len=128, mask_documents=False)
        trainer = Trainer(update_rule_of(tiny_config(model_of(base, Recurrent))), jax.devices()[:1])
        sampler = Sampler(trainer.model.with_weights(trainer.initial_state().weights))
        texts = [list(range(33)) * 2 + [5] * 9, [7, 3], list(range(20))][: 3 if remembers else 1]
        stepwise, whole = sampler.decoder_for(3, 128), RereadingDecoder(sampler._passes, 128)
        for text, found in zip(texts, logits_after(stepwise, texts, 2), strict=True):
            assert_close(found, logits_after(whole, [text], 2)[0])
        assert ("passes the whole text" in capsys.readouterr().err) != remembers
        assert lengths == {1, 4, 16, 128}
        assert max(each.size for each in jax.tree.leaves(sampler._passes.shapes(1, 128))) == 2 * 32


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"head": lambda config: Mlp.declare(config, 4)}, "declare_head returns MyHead.declare"),
        ({"head": lambda config: Head.declare(config, bias=param("state", size=3))}, "only a block can keep a state"),
        ({"block": lambda config: param(vocab=33, heads=8)}, "at most one of the axes"),
        ({"block": lambda config: param(size=3, initializer="zeros")}, "an initializer is a number"),
    ],
)
def test_a_mistake_in_a_declaration_is_explained(parts, message):
    with pytest.raises(InputError, match=message):
        _ = model_of(DENSE, **parts).parameters


def test_own_ends_alone_make_a_model_ones_own():
    model = model_of(replace(DENSE, tie_embeddings=True), head=Head)
    assert model.has_own_block and Assembled(**vars(DENSE)).has_own_block
    assert (model.parameters, model.flops_per_token) == (DENSE.parameters - 33 * 32, DENSE.flops_per_token)
