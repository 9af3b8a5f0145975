"""Conversations do not see each other, and the padding after them counts nowhere."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from steps import BatchRamp, Component, MeshConfig, Mixture, ModelConfig
from steps.config.run_length import Windowing
from steps.core.batches.inputs import to_batch
from steps.core.batches.reading import held_out_windows, read_batch
from steps.core.layers import Block
from steps.core.update.trainer import Trainer
from steps.formats.tokens.token_reader import TokenCache
from steps.training.config import update_rule_of
from steps.training.own_code.measuring import measure_once
from tests.support import reference
from tests.support.conversations import random_conversations, write_conversations
from tests.support.reference import assert_close
from tests.support.training import DENSE, MOE, Runner, read_metrics, tiny_config, training_data

TALKS = random_conversations([4, 4, 7, 7, 7, 7])
ROUTED = replace(MOE, num_layers=1, mask_documents=False, balance_loss_weight=0.3, router_z_loss_weight=0.1)


class Reporting(Block):
    def __call__(self, x, context):
        context.add_loss("size", x**2)
        return super().__call__(x, context)


@dataclass(frozen=True, kw_only=True)
class Own(ModelConfig):
    reports: bool = True

    def declare_block(self):
        return (Reporting if self.reports else Block).declare(self)


def batch_of(folder, seq_len):
    windows = held_out_windows(TokenCache(write_conversations(folder, TALKS)), Windowing(seq_len), None)
    return read_batch(windows, Windowing(seq_len))


def alone(talks):
    """A batch with one conversation in each row, and no padding. The conversations have one length."""
    batch = to_batch([np.append(each, 0) for each in talks], length := len(talks[0]), [-1] * len(talks))
    batch.scored[:, : length // 2 - 1] = batch.scored[:, -1] = 0
    return batch


@pytest.mark.slow
def test_losses_and_gradients_are_those_of_each_conversation_alone(tmp_path):
    batch = batch_of(tmp_path, 16)
    config = tiny_config(ROUTED, batch_size=len(batch.tokens), trainer={"z_loss_weight": 0.0, "micro_batch_size": 1})
    trainer = Trainer(update_rule_of(config), jax.devices()[:1], has_conversations=True)
    weights = trainer.initial_state().weights

    def objective(weights):
        parts = 0
        for group in (alone(TALKS[:2]), alone(TALKS[2:])):
            _, (loss, balance, z_loss) = reference.objective(config, weights, group)
            share = group.tokens.size / sum(map(len, TALKS))
            parts += jax.numpy.array([loss * group.scored.sum() / batch.scored.sum(), share * balance, share * z_loss])
        return parts @ np.array([1, 0.3, 0.1]), parts

    gradients, parts = jax.jit(jax.grad(objective, has_aux=True))(weights)
    losses, found = jax.device_get(jax.jit(trainer.gradients)(weights, batch, np.float32(1)))
    assert_close([losses.main, losses.routing.balance_loss[0], losses.routing.z_loss[0]], list(parts))
    assert_close(found, gradients)
    assert losses.padding == batch.tokens.size - sum(map(len, TALKS))


def test_scoring_keeps_conversations_apart_and_plain_text_together(tmp_path):
    model = replace(DENSE, num_layers=1, mask_documents=False)
    trainer = Trainer(update_rule_of(tiny_config(model, batch_size=1)), jax.devices()[:1])
    weights = trainer.initial_state().weights
    chat, text = batch_of(tmp_path, 16), to_batch([np.arange(17) % 5], 16, [0])
    both = jax.tree.map(lambda *parts: np.concatenate(parts), chat, text)
    joined = both._replace(segments=np.concatenate([chat.segments, 0 * text.segments]))
    expected = jax.jit(lambda: reference.log_probabilities(reference.forward(model, weights, joined)[0], joined))()
    assert_close(trainer.model.with_weights(weights).log_probabilities(both), expected)


@pytest.mark.slow
def test_an_own_blocks_figures_and_bias_do_not_depend_on_padding_mesh_or_ramp(tmp_path):
    model = Own(**vars(replace(ROUTED, router_scores="sigmoid", balance_bias_rate=0.01)))
    data = Mixture(components={"chat": Component(tokens=write_conversations(tmp_path, TALKS))})
    split = {"mesh": MeshConfig(fsdp=2, expert=2, tensor=2), "micro_batch_size": 1}
    found = []
    for seq_len, used, rows, devices, settings in [(40, 1, 1, 1, {}), (12, 4, 8, 8, split)]:
        config = tiny_config(replace(model, max_seq_len=seq_len), batch_size=rows, trainer=settings)
        trainer = Trainer(update_rule_of(config), jax.devices()[:devices], has_conversations=True)
        ramp = BatchRamp(used, used, 100) if used < rows else None
        batch = training_data(data, Windowing(seq_len), rows, 0, ramp).batch([1], range(rows))
        state, metrics = trainer.step(trainer.initial_state(), trainer.model.place(batch, rows), np.float32(1e-3))
        report = metrics.losses.reports[0]
        bias = state.weights.blocks.feed_forward.balance_bias
        found.append(jax.device_get((metrics.grad_norm, report.routings[0], report.losses, bias)))
    assert_close(*found)
    _, routing, _, bias = found[0]
    assert_close(bias, 0.01 * np.sign(np.round(0.25 - routing.load, 5)))


def test_only_a_block_that_reports_a_mean_is_known_to_need_the_padding():
    small = vars(replace(DENSE, num_layers=1))
    assert [measure_once(Own(**small, reports=each)).averages_tokens for each in (True, False)] == [True, False]


@pytest.mark.slow
def test_a_run_counts_no_padding_as_tokens_across_a_resume(tmp_path):
    tokens = write_conversations(tmp_path / "chat", random_conversations([9, 10, 11, 12]))
    data = Mixture(components={"chat": Component(tokens=tokens)})
    runner = Runner(tiny_config(replace(DENSE, num_layers=1), data, steps=6), tmp_path / "run")
    assert (runner.run(stop_after=1, log_every=4), runner.run(log_every=4)) == ("stopped", "success")
    assert runner.result["training"]["tokens"] == 12 * (9 + 10 + 11 + 12)
    assert read_metrics(runner.folder)[-1]["data/padding"] > 0
