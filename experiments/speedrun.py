"""Do the ideas of modded-nanogpt beat a plain model at equal compute?

They are value embeddings, U-net skips, a token shift, a soft cap, windows, and Muon beside Adam. All come from the
speedrun of Keller Jordan and its contributors, github.com/KellerJordan/modded-nanogpt.
"""

from dataclasses import replace
from typing import Any

from executor import ExecutorStep
from experiments.exp4021 import SCALES
from steps import (
    AdamConfig,
    ModelConfig,
    MuonConfig,
    Ramp,
    Source,
    WeightGroup,
    compare_step,
    run_at_scale,
    text_mixture,
    train_step,
)


class Speedrun(ModelConfig):
    def declare_embedding(self) -> Any:
        import jax  # Imported here, so that a plan need not load it.

        from steps.core.layers import Context, Embedding, Table, linear, param, rms_norm

        class Smeared(Embedding):
            values: Table
            smear_gate: jax.Array

            def __call__(self, context: Context) -> jax.Array:
                x = Embedding.__call__(self, context)
                x += jax.nn.sigmoid(linear(x, self.smear_gate) - 2) * context.shift(x)  # A little of the token before.
                x = rms_norm(x, jax.numpy.ones(()), context.config.norm_eps)
                context.share("embedded", x)
                context.share("values", self.values(context.tokens, context))
                return x

        values = Table.declare(self, heads=self.kv_heads * self.head_size, initializer=jax.nn.initializers.normal(0.5))
        return Smeared.declare(self, values=values, smear_gate=param(embed=self.hidden_dim, gate=1, initializer=0))

    def declare_block(self) -> Any:
        import jax
        import jax.numpy as jnp

        from steps.core.layers import Attention, Block, Context, param

        class Mixing(Block):
            attention: Attention
            shares: jax.Array  # Of the stream, the embedding, the skip, the layer's values and the value embedding.

            def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Any]:
                config, shares = context.config, self.shares.astype(x.dtype)
                # A layer in the second half finds the output of its mirror image. One in the first half finds zeros.
                skip = context.shared("output", jnp.zeros_like(x), layer=config.num_layers - 1 - context.layer)
                x = shares[0] * x + shares[1] * context.shared("embedded", x) + shares[2] * skip

                query, key, value = self.attention.query_key_value(self.attention_norm(x, config), context)
                embedded = context.shared("values", value.reshape(*x.shape[:2], -1)).reshape(value.shape)
                heads = context.attend(query, key, shares[3] * value + shares[4] * embedded)
                x += self.attention.project(heads.reshape(*x.shape[:2], -1))
                y, routing = self.feed_forward(self.feed_forward_norm(x, config), context)
                context.share("output", x + y)
                return x + y, routing

        shares = param("bias", shares=5, initializer=lambda key, shape: jnp.array([1, 0, 0.2, 0.5, 0.5]))
        return Mixing.declare(self, shares=shares)


def experiment(scale: str, text: Source | None = None) -> list[ExecutorStep]:
    base, flops = SCALES[scale]
    data = text_mixture(text, base.model.vocab_size) if text else base.data
    layers = max(base.model.num_layers, 4)
    plain = replace(base.model, num_layers=layers, num_experts=0, shared_expert_intermediate_dim=0)
    fast = replace(Speedrun(**vars(plain)), activation="squared_relu", qk_norm=True, logit_cap=30.0)
    fast = replace(fast, sliding_window=plain.max_seq_len // 4, window_pattern="LG")
    muon = MuonConfig(weight_decay=0.0, ramps={"momentum": Ramp(start=0.85, over=0.2)})
    groups = {
        "matrices": WeightGroup(roles="matrix", rule=muon, rate_factor=2),
        "tables": WeightGroup(roles="embedding", rate_factor=10),
        "mixing": WeightGroup(names=["*.shares", "*.smear_gate"], rule=AdamConfig(weight_decay=0.0), rate_factor=3),
    }
    runs = {}
    for label, model, optimizer in (
        ("plain", plain, base.optimizer),
        ("speedrun", fast, replace(base.optimizer, groups=groups)),
    ):
        steps = model.steps_for(flops / 2, base.batch_size)
        config = replace(base, model=model, data=data, optimizer=optimizer, steps=steps, tracker=None)
        runs[label] = train_step(f"speedrun/{label}", config)
    return [compare_step("speedrun/compare", runs)]


if __name__ == "__main__":
    run_at_scale(experiment, __doc__)
