"""Five rules that hold for any combination of stock options, own parts, conversations and meshes."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from steps import AdamConfig, DeltaNet, MeshConfig
from steps.config.precision import Precision
from steps.core.axes import MESH_AXES
from steps.core.batches.inputs import FIRST_CONVERSATION, PADDING, Batch, to_batch
from steps.core.blocks.place import Targets
from steps.core.inference.finished_model import model_on_one_device
from steps.core.inference.sampling import Sampler
from steps.core.kernels.kernel_set import KernelSet
from steps.core.loop.held_out import HeldOutSets
from steps.core.model import contexts
from steps.core.model.transformer import Transformer
from steps.core.update.trainer import Trainer
from steps.training.config import length_of, update_rule_of
from tests.support.generation import logits_after
from tests.support.project import THOROUGH
from tests.support.reference import assert_close
from tests.support.training import DENSE, Runner, losses, read_metrics, tiny_config
from tests.support.whole_models import Assembled

pytestmark = pytest.mark.slow

KINDS = ["skipping", "forgetful", "stock"]
OPTIONS = [
    {"logit_cap": 3.0, "attention_cap": 1.0},
    {"sliding_window": 5, "window_pattern": "LG"},
    {"parallel_residual": True},
    {"rope_pattern": "RN"},
    {"attention_gate": True, "qk_norm": True},
    {"tie_embeddings": True},
    {"mask_documents": False},
    {"norm_placement": "sandwich", "zero_centered_gains": True},
]
EXPERTS = {"num_experts": 4, "balance_loss_weight": 0.5, "balance_bias_rate": 0.01}
EXPERTS |= {"shared_expert_intermediate_dim": 16, "shared_expert_gate": True}
DELTA = {"delta_net": DeltaNet(key_heads=2, value_heads=4, key_size=6, value_size=5), "delta_pattern": "DA"}
# Adam turns the rounding error of a gradient near zero into a step of full size, unless epsilon is well above it.
OPTIMIZER = AdamConfig(learning_rate=0.01, warmup=0, epsilon=1e-4)


@pytest.fixture(scope="module", params=range(30 if THOROUGH else 2))
def case(request):
    """A model, and a layout for eight devices."""
    rng, kind = random.Random(request.param), KINDS[request.param % 3]
    options = {name: value for each in OPTIONS if rng.random() < 0.5 for name, value in each.items()}
    options |= EXPERTS if kind == "forgetful" or (request.param > 1 and rng.random() < 0.5) else {}
    options |= DELTA if request.param == 0 or (request.param > 1 and rng.random() < 0.5) else {}
    options |= {"num_layers": 1} if kind == "forgetful" else {}
    # The skipping block keeps a running mean without asking for whole rows, so its rows cannot be split.
    splits_rows = kind != "skipping" and request.param > 1
    axes = {"context" if splits_rows else "fsdp": 2, "expert": 2 if "num_experts" in options else 1}
    mesh = MeshConfig(**axes, tensor=2, vocab_multiple=rng.choice([1, 16]))
    layout = {"mesh": mesh, "micro_batch_size": 1, "remat": rng.choice([True, "selective"])}
    return Assembled(**vars(DENSE) | options, block=kind), layout


@pytest.fixture(scope="module")
def run(case, mixture, tmp_path_factory):
    config = tiny_config(case[0], mixture, steps=4, optimizer=OPTIMIZER, trainer={"remat": False})
    runner = Runner(config, tmp_path_factory.mktemp("run"))
    assert runner.run() == "success"
    return runner


@pytest.fixture(scope="module")
def stored(run):
    return model_on_one_device(run.folder, config=run.config.model)


def count_flops(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [each.aval.shape for each in equation.invars]
        if name in ("dot_general", "ragged_dot_general"):
            numbers = equation.params.get("dimension_numbers")
            numbers = numbers or equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
            total += 2 * equation.outvars[0].aval.size * math.prod(inputs[0][axis] for axis in numbers[0][0])
        total += math.prod(inputs[1]) * inputs[0][-1] if name == "triangular_solve" else 0
        total += equation.params.get("length", 1) * sum(map(count_flops, jaxprs_in_params(equation.params)))
    return total


def test_the_stated_parameters_and_flops_are_the_real_ones(run, stored, monkeypatch):
    def attention(query, key, value, window, **_):
        """It has the products of real attention, and one more for the three operations of the softmax."""
        key, value = (jnp.repeat(each, query.shape[2] // key.shape[2], axis=2)[:, :window] for each in (key, value))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key)
        jnp.ones(3 * scores.size // 2) @ jnp.ones(3 * scores.size // 2)
        return jnp.einsum("bhqk,bkhd->bqhd", scores, value)

    def plain_loss(_, x, table, *__):
        return jnp.sum(x @ table.T), None

    def forward(weights, tokens):
        place = model.place_of(tokens, 0 * tokens, 1)._replace(targets=Targets(tokens, 1.0 * tokens, 1, 1, plain_loss))
        x, table = model.run(weights, place).logits
        return x @ table.T

    monkeypatch.setattr(contexts, "attention", attention)
    model = Transformer(stored.config, Precision.parse("float32"), KernelSet("tpu"))
    trace = jax.make_jaxpr(forward, axis_env=[(axis, 1) for axis in MESH_AXES])
    jaxpr = trace(jax.device_get(stored.weights), np.zeros((1, 16), np.int32)).jaxpr
    assert stored.config.flops_per_token == count_flops(jaxpr) / 16
    assert stored.config.parameters == sum(each.size for each in jax.tree.leaves(stored.weights))


def test_a_layout_and_a_resume_change_no_loss(case, run, tmp_path):
    other = Runner(run.config, tmp_path)
    assert (other.run(stop_after=0), other.run(**case[1])) == ("stopped", "success")
    assert_close(losses(other.folder), losses(run.folder))
    rows = [read_metrics(each.folder)[-1] for each in (other, run)]
    for name in (name for name in rows[1] if name.startswith(("block/", "moe/b", "eval/loss", "grad/"))):
        assert rows[0][name] == pytest.approx(rows[1][name], rel=2e-4), name
    if calls := 3 * (run.config.model.block == "forgetful"):
        assert calls * 0.9 < rows[1]["moe/balance_loss"] < calls * 2  # Each call of experts adds about 1.


def rows_of(conversations, packing):
    tokens, segments = np.zeros((len(packing), 17), np.int32), np.full((len(packing), 16), PADDING, np.int32)
    targets, scored = tokens[:, 1:].copy(), np.zeros((len(packing), 16), np.float32)
    for row, numbers in enumerate(packing):
        start = 0
        for place, ids in enumerate(conversations[number] for number in numbers):
            own = row, slice(start, start := start + len(ids) - 1)
            tokens[own], targets[own], segments[own], scored[own] = ids[:-1], ids[1:], FIRST_CONVERSATION + place, 1
    return Batch(tokens[:, :-1], targets, segments, scored)


def test_padding_and_neighbours_change_no_loss_and_no_routing(stored):
    rng = np.random.default_rng(0)
    conversations = [rng.integers(1, 33, length) for length in (7, 4, 8)]
    trainer = Trainer(
        update_rule_of(tiny_config(stored.config, batch_size=3)), jax.devices()[:1], has_conversations=True
    )
    gradients = jax.jit(trainer.gradients)
    packed, apart = (
        gradients(stored.weights, rows_of(conversations, packing), np.float32(1))
        for packing in ([[0, 1, 2], [], []], [[2], [0], [1]])
    )
    assert_close(packed[1], apart[1], 1e-4)
    assert_close(*([found.main, jax.device_get(found).routing] for found, _ in (packed, apart)))


def test_generation_gives_the_logits_of_the_whole_pass(stored):
    ids = np.random.default_rng(0).integers(1, 33, 17).tolist()
    expected = stored.log_probabilities(to_batch([np.array(ids)], 16, [-1]))[0]
    found = logits_after((sampler := Sampler(stored)).decoder_for(2, 16), [ids[:16], ids[5:13]], 6)[0]
    assert_close(jax.nn.log_softmax(found)[np.arange(6), np.array(ids[11:])], expected[10:])
    assert sampler._remembers_enough[16] == (stored.config.block != "forgetful")


def test_a_stored_run_scores_as_it_did_when_it_ended(run, stored):
    held_out = HeldOutSets(run.config.data.validation, length_of(run.config).windowing, None)
    assert held_out.evaluate(stored, "eval")["eval/loss"] == pytest.approx(
        read_metrics(run.folder)[-1]["eval/loss"], rel=1e-6
    )
