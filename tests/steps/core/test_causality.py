"""A part that lets a token see too much is refused before it is trained, and is named."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from infra import InputError
from steps import MeshConfig, ModelConfig
from steps.core.layers import Block, Embedding, Head, param
from steps.core.model.checks.causality import check_causality
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support.project import slow
from tests.support.training import DENSE, Runner, tiny_config
from tests.support.whole_models import model_of

LATER, OTHER = "later tokens", "other documents"


def same_chunk(context, size=4):
    chunks = context.positions // size + 100 * context.segments
    return 1.0 * (chunks[:, :, None] == chunks[:, None, :])


LEAKS = {
    "a mean over the sequence": (lambda x, context: 0.01 * x.mean(axis=1, keepdims=True), LATER),
    "a shift that wraps round": (lambda x, context: jnp.roll(x, 1, axis=1), LATER),
    "pooling in fours": (lambda x, context: jnp.repeat(x.reshape(len(x), -1, 4, 32).mean(2), 4, axis=1), LATER),
    "pooling in a document's fours": (lambda x, context: same_chunk(context) @ x / 4, LATER),
    "pooling in threes": (
        lambda x, context: same_chunk(context._replace(positions=jnp.arange(16)[None]), 3) @ x,
        LATER,
    ),
    "the next token's id": (lambda x, context: jnp.roll(context.tokens, -1, axis=1)[..., None] / 33, LATER),
    "the number of documents": (lambda x, context: context.segments.max(axis=1)[:, None, None] / 3, LATER),
    "a shift across documents": (lambda x, context: jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], OTHER),
    "a mean over the batch": (lambda x, context: x.mean(axis=0, keepdims=True), OTHER),
}


def leaking(leak, base=DENSE, **attributes):
    """The leak is in the second layer, behind a gate that starts at zero."""

    class Leaking(Block):
        gate: jax.Array

        def __call__(self, x, context):
            return x + self.gate[None, None] * leak(x, context), None

    def declare_layer(self, layer):
        return Leaking.declare(self, gate=param("bias", width=32)) if layer == 1 else None

    return type("Leaky", (ModelConfig,), {"declare_layer": declare_layer, **attributes})(**vars(base))


def check(model, devices=1, has_conversations=False, **settings):
    rule = update_rule_of(tiny_config(model, trainer=settings))
    check_causality(Trainer(rule, jax.devices()[:devices], has_conversations=has_conversations).model, 10)


@pytest.mark.parametrize("name", [*LEAKS][:1] + [slow(name) for name in [*LEAKS][1:]])
def test_a_leak_is_refused_by_its_layer(name):
    leak, seen = LEAKS[name]
    with pytest.raises(InputError, match=rf"layer 1 \(Leaking\) lets a token see {seen}.* = True in the class Leaky"):
        check(leaking(leak))


@pytest.mark.slow
def test_a_leak_in_an_end_is_found_on_a_mesh():
    class Peeking(Embedding):
        def __call__(self, context):
            return Embedding.__call__(self, context._replace(tokens=context.tokens[:, ::-1]))

    class Centring(Head):
        def __call__(self, x, context):
            return Head.__call__(self, x - x.mean(axis=1, keepdims=True), context)

    for name, part in {"embedding": Peeking, "head": Centring}.items():
        with pytest.raises(InputError, match=f"the {name} lets a token see later tokens"):
            check(model_of(replace(DENSE, num_layers=1), **{name: part}), 4, mesh=MeshConfig(fsdp=2, tensor=2))


@pytest.mark.slow
def test_a_leak_is_found_in_a_block_that_takes_the_root_of_a_weight():
    class Rooted(Block):
        gate: jax.Array

        def __call__(self, x, context):
            return x + jnp.sqrt(self.gate)[None, None] * jnp.roll(x, -1, axis=1), None

    with pytest.raises(InputError, match=LATER):
        check(
            model_of(replace(DENSE, num_layers=1), lambda config: Rooted.declare(config, gate=param("bias", width=32)))
        )


@pytest.mark.slow
def test_what_is_meant_passes():
    crossing, unmasked = LEAKS["a shift across documents"][0], replace(DENSE, mask_documents=False)
    check(leaking(crossing, sees_other_documents=True))
    check(leaking(crossing, unmasked))
    with pytest.raises(InputError, match=OTHER):
        check(leaking(crossing, unmasked), has_conversations=True)
    with pytest.raises(InputError, match=OTHER):
        check(leaking(LEAKS["a mean over the sequence"][0], sees_later_tokens=True))


@pytest.mark.slow
def test_a_run_stops_before_its_first_step(mixture, tmp_path):
    runner = Runner(tiny_config(leaking(LEAKS["a shift that wraps round"][0]), mixture), tmp_path)
    with pytest.raises(InputError, match=LATER):
        runner.run()
    assert runner.seen == []
