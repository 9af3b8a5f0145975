"""Objectives against TRL, on one device and on a mesh, and after a resume."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infra import InputError
from steps import Advantages, Component, Distillation, Dpo, Lora, MeshConfig, Mixture, Objective, Portion
from steps.config.run_length import Windowing
from steps.core.batches.reading import held_out_windows, read_batch
from steps.core.inference.finished_model import model_on_one_device
from steps.core.loop.starting_point import untrained_weights
from steps.core.loop.stored_weights import load_stored
from steps.core.update.trainer import Trainer
from steps.formats.huggingface.model_families import read_config
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.conversation_counts import count_conversations
from steps.formats.tokens.token_reader import TokenCache
from steps.training.config import resolve, update_rule_of
from steps.training.own_code.trained_model import RunModel
from tests.support import reference
from tests.support.conversations import random_conversations, write_conversations
from tests.support.reference import assert_close, random_batch
from tests.support.tiny_llama import write_model
from tests.support.training import DENSE, MOE, Runner, losses, read_metrics, tiny_config

MODEL = replace(DENSE, num_layers=1, max_seq_len=24)
TEACHER = replace(MODEL, hidden_dim=48, vocab_size=37, initializer_std=0.3)
CONVERSATIONS = random_conversations([4, 9, 5, 3, 12, 11, 6, 6, 2, 8, 7, 10, 3, 4, 9, 2])
MESH = {"mesh": MeshConfig(fsdp=2, tensor=2, vocab_multiple=8), "micro_batch_size": 1}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("objectives")
    return SimpleNamespace(
        policy=write_model(root / "policy", MODEL),
        reference=write_model(root / "reference", MODEL, seed=1),
        teacher=write_model(root / "teacher", TEACHER, seed=2),
        pairs=write_conversations(root / "pairs", CONVERSATIONS, holds="pairs"),
        chats=write_conversations(root / "chats", CONVERSATIONS),
    )


def config_for(objective, folders, model=MODEL, **changes):
    tokens = folders.pairs if objective.reads == "pairs" else folders.chats
    data = Mixture(components={"a": Component(tokens=tokens)}, validation={"held": tokens})
    frozen = RunModel(stock=read_config(objective.frozen)) if isinstance(objective.frozen, str) else None
    settings = {"initial_weights": folders.policy, "trainer": {}} | changes
    settings["trainer"] = {"z_loss_weight": 0} | settings["trainer"]
    return tiny_config(model, data, objective=objective, frozen_model=frozen, **settings)


def our_gradients(objective, folders, layout):
    """The batch has all the conversations, packed, and rows of padding."""
    run = resolve(config_for(objective, folders, trainer=layout))
    trainer = Trainer(run.update, jax.devices()[: 4 if layout else 1], has_conversations=True)
    cache = TokenCache(run.scoring.sets["held"])
    windows = held_out_windows(cache, Windowing(24), None)
    batch = read_batch(windows + [None] * (8 - len(windows)), Windowing(24), objective.reads)
    untrained, weights = untrained_weights(run.start, trainer, cache), load_stored(folders.policy, trainer.model)
    found, gradients = jax.jit(trainer.gradients)(weights, trainer.model.place(batch, 8), 1.0, 1, 0, untrained)
    return found, unpadded(gradients)


def unpadded(weights):
    weights = jax.device_get(weights)
    return replace(weights, embedding=weights.embedding[:33], output=weights.output[:33])


@pytest.fixture(scope="module")
def peer():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("trl")
    in_order = CONVERSATIONS[0::2] + CONVERSATIONS[1::2]
    ids = torch.tensor(np.array([np.pad(each, (0, 12 - len(each))) for each in in_order]))
    is_reply = torch.tensor([[len(each) // 2 <= at < len(each) for at in range(12)] for each in in_order])
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, attn_implementation="eager")
    return SimpleNamespace(torch=torch, load=load, ids=ids, is_reply=is_reply)


def assert_agrees(objective, folders, layout, model, loss, tmp_path):
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(tmp_path)
    found, gradients = our_gradients(objective, folders, layout)
    assert_close(found.main, loss.item())
    assert_close(gradients, model_on_one_device(str(tmp_path)).weights, 5e-5)
    return found.figures


def token_scores(peer, model):
    scores = model(peer.ids).logits[:, :-1].log_softmax(-1).gather(-1, peer.ids[:, 1:, None])[..., 0]
    return scores * peer.is_reply[:, 1:]


@pytest.mark.slow
@pytest.mark.parametrize(("loss_type", "layout"), [("dpo", {}), ("dpo", MESH), ("ipo", {}), ("simpo", {})])
def test_preference_losses_and_gradients_are_trls(loss_type, layout, folders, peer, tmp_path):
    from trl import DPOTrainer
    from trl.experimental.cpo import CPOTrainer

    scores = token_scores(peer, model := peer.load(folders.policy))
    theirs = MagicMock(beta=0.7, label_smoothing=0.0, accelerator=MagicMock(device="cpu", gather=lambda x: x))
    if loss_type == "simpo":
        theirs.configure_mock(loss_type="simpo", simpo_gamma=0.3, alpha=0.0)
        each, chosen, rejected = CPOTrainer.cpo_loss(theirs, *(scores.sum(1) / peer.is_reply.sum(1)).chunk(2))
        loss, margin, objective = each.mean(), (chosen - rejected).mean(), Dpo(beta=0.7, loss_type="simpo", gamma=0.3)
    else:
        frozen = token_scores(peer, peer.load(folders.reference)).detach().sum(1).chunk(2)
        inputs = {"input_ids": peer.ids, "attention_mask": peer.is_reply, "completion_mask": peer.is_reply.long()}
        inputs |= dict(zip(["ref_chosen_logps", "ref_rejected_logps"], frozen, strict=True))
        theirs.configure_mock(loss_types=[loss_type.replace("dpo", "sigmoid")], loss_weights=[1.0], ld_alpha=None)
        theirs.configure_mock(f_divergence_type="reverse_kl", aux_loss_enabled=False, use_weighting=False)
        theirs.configure_mock(_metrics=defaultdict(lambda: defaultdict(list)))
        theirs.accelerator.gather_for_metrics = lambda x: x
        outputs = SimpleNamespace(**dict.fromkeys(["log_probs", "entropy", "mean_logits"], scores), is_top1=scores < 0)
        loss = DPOTrainer._compute_loss(theirs, lambda **_: outputs, inputs, False)
        margin = theirs._metrics["train"]["rewards/margins"][0]
        objective = Dpo(beta=0.7, loss_type=loss_type, reference=folders.reference)
    figures = assert_agrees(objective, folders, layout, model, loss, tmp_path)
    if loss_type != "ipo":  # For IPO, TRL logs the margin of sums, and trains on that of means.
        assert figures["margin"] == pytest.approx(float(margin), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "layout"), [(0, MESH), (0.2, {}), (1, {})])
def test_distillation_is_trls_with_a_teacher_of_another_width_and_more_rows(beta, layout, folders, peer, tmp_path):
    from trl.experimental.gkd import GKDTrainer

    logits = (model := peer.load(folders.policy))(peer.ids).logits[:, :-1]
    teacher = peer.load(folders.teacher)(peer.ids).logits[:, :-1, :33].detach()
    labels = peer.ids.masked_fill(~peer.is_reply, -100)[:, 1:]
    loss = 0.75 * GKDTrainer.generalized_jsd_loss(logits, teacher, labels, beta=beta, temperature=2.0)
    loss += 0.25 * peer.torch.nn.functional.cross_entropy(logits.mT, labels)
    objective = Distillation(teacher=folders.teacher, beta=beta, temperature=2.0, label_weight=0.25)
    assert_agrees(objective, folders, layout, model, loss, tmp_path)


@pytest.mark.slow
def test_the_clipped_loss_and_its_gradients_are_the_plain_formulas():
    config = tiny_config(MODEL, objective=Advantages(clip=0.1, clip_above=0.3), trainer={"z_loss_weight": 0} | MESH)
    trainer, batch, rng = (
        Trainer(update_rule_of(config), jax.devices()[:4]),
        random_batch(config),
        np.random.default_rng(0),
    )
    advantages = np.repeat(rng.normal(size=(8, 1)), 24, axis=1).astype(np.float32)
    then = rng.normal(-3.6, 0.3, (8, 24)).astype(np.float32)
    then[0] = np.nan  # This sample does not say how it was drawn.
    extras = {"advantages": advantages, "sampled_log_probabilities": then, "temperatures": 0.7 * batch.scored}

    def plain(weights):
        now = reference.log_probabilities(reference.forward(MODEL, weights, batch)[0] / 0.7, batch)
        ratio = jnp.exp(now - jnp.where(np.isnan(then), jax.lax.stop_gradient(now), then))
        return -jnp.average(jnp.minimum(ratio * advantages, ratio.clip(0.9, 1.3) * advantages), weights=batch.scored)

    weights = trainer.initial_state().weights
    found, gradients = jax.jit(trainer.gradients)(weights, trainer.model.place(batch._replace(extras=extras), 8), 1.0)
    loss, expected = jax.jit(jax.value_and_grad(plain))(unpadded(weights))
    assert_close((found.main, unpadded(gradients)), (loss, expected), 3e-5)
    assert 0.2 < found.figures["clipped"] < 0.6


def test_the_divergence_by_hand():
    student, teacher = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]])
    found = [float(Distillation(teacher="t", beta=beta)._divergence(student, teacher)[0]) for beta in (0, 0.1, 1)]
    assert found == pytest.approx([0.36806, 0.03360, 0.51083], abs=2e-5)


@pytest.mark.slow
def test_dpo_begins_at_ln_2_and_a_resume_on_a_mesh_keeps_its_reference(folders, tmp_path):
    model = replace(MOE, num_layers=1, max_seq_len=24, dropout=0.3, balance_bias_rate=0.01)
    config = config_for(Dpo(), folders, model, initial_weights=None, steps=5)
    whole, resumed = Runner(config, tmp_path / "whole"), Runner(config, tmp_path / "resumed")
    assert whole.run(mesh=MeshConfig(data=8)) == "success"
    assert (resumed.run(stop_after=1), resumed.run(mesh=MeshConfig(fsdp=2, expert=2, tensor=2))) == (
        "stopped",
        "success",
    )
    first, *_, last = read_metrics(whole.folder)
    assert (first["train/loss"], first["train/margin"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert last["eval/accuracy"] == last["eval/held/accuracy"] == 1
    assert last["eval/objective"] < 0.6 < last["eval/loss"]
    assert_close(losses(resumed.folder), losses(whole.folder), 2e-4)
    assert whole.result["training"]["flops"] == 4 * model.flops_per_token * 5 * 8 * 24


@pytest.mark.slow
def test_distillation_resumes_on_another_mesh_with_the_same_teacher(folders, tmp_path):
    config = config_for(Distillation(teacher=folders.teacher), folders, steps=4)
    whole, resumed = Runner(config, tmp_path / "whole"), Runner(config, tmp_path / "resumed")
    assert whole.run(mesh=MeshConfig(data=8)) == "success"
    assert resumed.run(stop_after=1, mesh=MeshConfig(data=8)) == "stopped"
    assert resumed.run(**MESH) == "success"
    assert resumed.seen == [3, 4]
    assert_close(losses(resumed.folder), losses(whole.folder), 2e-5)


@pytest.mark.parametrize("too_long", ["cut", "drop"])
def test_no_side_of_a_pair_is_left_without_a_reply_and_the_plan_counts_alike(too_long, tmp_path):
    lengths = np.random.default_rng(0).integers(2, 30, 400)
    folder = write_conversations(tmp_path, random_conversations(lengths), too_long, files=3, holds="pairs")
    for tokens in (folder, Portion(folder, 0.13, 0.71)):
        cache, counts = TokenCache(tokens), count_conversations(tokens, read_description(folder), 24)
        batch = read_batch(held_out_windows(cache, Windowing(24), None), Windowing(24), "pairs")
        chosen, rejected = (
            {(row, side // 2) for row, side in zip(np.nonzero(mask)[0], batch.segments[mask > 0], strict=True)}
            for mask in (batch.scored, batch.extras["rejected"])
        )
        assert chosen == rejected
        assert (len(chosen), len(batch.tokens)) == (counts.conversations - counts.dropped, counts.sequences)
        assert 2 * counts.conversations == len(cache.conversations.bounds) - 1
        assert (counts.cut > 0, counts.dropped > 0) == (too_long == "cut", True)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch: -batch.log_probabilities(), "returns a dict"),
        (lambda batch: {"loss": -batch.log_probabilities().mean()}, "leave the mean to the run"),
        (lambda batch: {"loss": batch.advantages}, 'set reads = "samples"'),
        (lambda batch: {"loss": batch.frozen_log_probabilities()}, "give it a property `frozen`"),
    ],
)
def test_a_faulty_objective_of_ones_own_is_told_why(loss, message):
    own = dataclass(frozen=True)(type("Own", (Objective,), {"loss": lambda self, batch: loss(batch)}))
    with pytest.raises(InputError, match=message):
        Trainer(update_rule_of(tiny_config(MODEL, objective=own())), jax.devices()[:1]).traced()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adapter", "teacher"])
def test_the_planned_memory_follows_the_adapter_and_the_teacher(kind):
    model = replace(DENSE, vocab_size=2048, hidden_dim=256, intermediate_dim=1024, num_layers=8, max_seq_len=64)
    teacher = {"objective": Distillation(teacher="t"), "frozen_model": RunModel(stock=replace(model, num_layers=24))}
    config = tiny_config(model, batch_size=2, **{"adapter": Lora()} if kind == "adapter" else teacher)
    trainer = Trainer(update_rule_of(config), jax.devices()[:1])
    sizes = trainer.compiled.memory_analysis()
    assert trainer.estimate.peak_bytes == pytest.approx(
        sizes.temp_size_in_bytes + sizes.argument_size_in_bytes, rel=0.2
    )
