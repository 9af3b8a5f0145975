"""How long a step would take if all the model's FLOPs ran at the rate of one large XLA matmul."""

import json
import sys
import timeit
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from with_stepstone import model_of

from infra import ResourceConfig
from steps.core.mesh.hosts import start_jax

shape = SimpleNamespace(**json.loads(sys.argv[1]))
start_jax(ResourceConfig())
tokens, multiply = shape.batch * shape.seq, jax.jit(jnp.matmul)
x, weight = jnp.ones((tokens, shape.hidden)), jnp.ones((shape.hidden, shape.mlp))
seconds = timeit.repeat(lambda: multiply(x, weight).block_until_ready(), number=1, repeat=60)[10:]
matmuls_per_step = 3 * model_of(shape).flops_per_token / (2 * shape.hidden * shape.mlp)
print(json.dumps([each * matmuls_per_step for each in seconds]))
