"""Models that use the hooks of the whole model, written as a user would, with public names only."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from steps import ModelConfig
from steps.core.layers import Block, Embedding, Head, Logits, Moe, Table, linear, param


def model_of(base, block=None, embedding=None, head=None, **attributes):
    """Each part is a class with no weights of its own, or a function of the config that declares one."""

    def method(part):
        return lambda self: part.declare(self) if isinstance(part, type) else part(self)

    parts = {"declare_block": block, "declare_embedding": embedding, "declare_head": head}
    return type("Model", (ModelConfig,), {k: method(part) for k, part in parts.items() if part} | attributes)(
        **vars(base)
    )


class Bigrams(Embedding):
    pairs: Table

    def __call__(self, context):
        x = Embedding.__call__(self, context) + self.pairs(
            (7 * context.shift(context.tokens) + context.tokens) % 11, context
        )
        context.share("start", x)
        return x


class Skipping(Block):
    """It adds the embedding and its mirror layer's output, and keeps a running mean within each document."""

    mix: jax.Array

    def __call__(self, x, context):
        skip = context.shared("output", jnp.zeros_like(x), layer=context.config.num_layers - 1 - context.layer)

        def advance(mean, token):
            mean = jnp.where(token[1][:, None] == 0, 0, 0.5 * mean) + 0.5 * token[0]
            return mean, mean

        last, means = jax.lax.scan(
            advance, context.recall("mean", 0 * x[:, 0]), (x.swapaxes(0, 1), context.positions.T)
        )
        context.remember("mean", last)
        extra = (
            0.3 * skip + 0.2 * context.shared("start", x) + linear(means.swapaxes(0, 1), self.mix) / (1 + context.step)
        )
        x, routing = Block.__call__(self, x + extra, context)
        context.share("output", x)
        return x, routing


class Forgetful(Block):
    """It attends in a `lax.scan`, has a second set of experts, calls the first twice, and returns no routing."""

    extra: Moe

    def __call__(self, x, context):
        def attend(x, _):
            return x + 0.5 * self.attention(self.attention_norm(x, context.config), context), None

        x = jax.lax.scan(attend, x, length=3)[0]
        x += self.extra(self.feed_forward_norm(x, context.config), context)[0]
        for _ in range(2):
            x = Block.__call__(self, x, context)[0]
        return x, None


class LookingAhead(Head):
    further: jax.Array

    def __call__(self, x, context):
        context.add_loss("ahead", 0.3 * Logits(linear(x, self.further), self.table).loss(context, ahead=2))
        return Head.__call__(self, x + 0.1 * context.shared("start", x), context)


@dataclass(frozen=True, kw_only=True)
class Assembled(ModelConfig):
    block: str = "skipping"

    def declare_embedding(self):
        return Bigrams.declare(self, pairs=Table.declare(self, rows=11, embed=self.hidden_dim))

    def declare_block(self):
        if self.block == "skipping":
            return Skipping.declare(self, mix=param(embed=self.hidden_dim, width=self.hidden_dim))
        return Forgetful.declare(self, extra=Moe.declare(self)) if self.block == "forgetful" else None

    def declare_head(self):
        return LookingAhead.declare(self, further=param(embed=self.hidden_dim, width=self.hidden_dim, initializer=0.05))
