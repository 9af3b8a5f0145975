"""Against transformers, in both directions."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from steps import Llama3Scaling, Mup
from steps.core.axes import by_name
from steps.core.batches.inputs import to_batch
from steps.core.inference.continuations import nats_of_text
from steps.core.inference.finished_model import model_on_one_device
from steps.core.kernels.activations import soft_capped
from steps.core.model.huggingface.saving import save_weights
from steps.core.update.trainer import Trainer
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.huggingface.model_families import to_huggingface
from steps.training.config import update_rule_of
from tests.support.generation import greedy
from tests.support.hub import skipping_without_hub
from tests.support.reference import assert_close
from tests.support.training import DENSE, MOE, tiny_config

torch = pytest.importorskip("torch", reason="the comparison with transformers needs PyTorch")
transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 33, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
NO_PADDING = {"pad_token_id": None}  # PyTorch gives the padding token's embedding no gradient.
SMALL |= NO_PADDING
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5, "num_key_value_heads": 4}
LATENT |= EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
MODELS = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "llama with yarn": {"rope_parameters": YARN, "hidden_act": "gelu"},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2 with windows": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"head_dim": 12},
    "mistral": {"sliding_window": 7},
    "ministral": {
        "sliding_window": 7,
        "head_dim": 8,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 6, "num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 20, "embedding_multiplier": 3.0},
    "olmo2": {},
    "gemma3_text": {
        "num_hidden_layers": 7,
        "layer_types": [*["sliding_attention", "sliding_attention", "full_attention"] * 2, "sliding_attention"],
        "sliding_window": 7,
        "head_dim": 12,
        "query_pre_attn_scalar": 20,
        "rope_parameters": GEMMA_ROPE,
    },
    "deepseek_v3": LATENT | {"q_lora_rank": 10, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.1}},
    "deepseek_v3 with plain queries": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2, "v_head_dim": 12},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 7,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": GEMMA_ROPE["sliding_attention"]},
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 3},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    "gemma2": {"sliding_window": 7, "head_dim": 12, "query_pre_attn_scalar": 20} | CAPS,
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
    "gpt_neox with layers in series": {"use_parallel_residual": False, "tie_word_embeddings": True},
    "glm4_moe": EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
    | {"head_dim": 16, "rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "qwen3_next": EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 20, "head_dim": 16, "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 5},
}
QUICK = ("gpt2",)
EAGER = {"attn_implementation": "eager"}  # The default leaves out a cap on the scores.
IDS = np.random.default_rng(0).integers(0, 33, (2, 49))


def their_logits(folder, ids=IDS[:, :-1]):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)
    return model(torch.tensor(ids)).logits.detach().numpy()


def our_logits(trainer, weights):
    model = trainer.model.transformer

    def logits(weights, batch):
        x, table = model.run(weights, model.place_of(batch.tokens, batch.segments, 0)).logits
        return soft_capped(x @ table.T, model.config.logit_cap)

    on_devices = trainer.model.on_devices(logits, [PartitionSpec()], PartitionSpec())
    return jax.jit(on_devices)(weights, to_batch(list(IDS), 48, [-1, -1]))


def trainer_for(model):
    model = replace(model, balance_loss_weight=0, router_z_loss_weight=0)
    return Trainer(update_rule_of(tiny_config(model, batch_size=2, trainer={"z_loss_weight": 0})), jax.devices()[:1])


def test_every_family_is_compared():
    assert {name.split()[0] for name in MODELS} == {name for name, family in FAMILIES.items() if family.class_name}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_logits_gradients_samples_and_the_way_back(name, tmp_path):
    torch.manual_seed(0)
    family = name.split()[0]
    settings = SMALL | MODELS[name]
    if family == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    if family == "gpt_neox":
        del settings["num_key_value_heads"]
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings), **EAGER
    )
    balance_biases = [buffer for key, buffer in theirs.named_buffers() if key.endswith("correction_bias")]
    for weight in [*theirs.parameters(), *balance_biases]:  # Or biases would be zero and gains one.
        weight.data += 0.15 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="40KB")
    loaded = model_on_one_device(f"{tmp_path}/theirs")
    trainer = trainer_for(loaded.config)
    assert loaded.config.parameters == sum(weight.numel() for weight in [*theirs.parameters(), *balance_biases])
    assert_close(our_logits(trainer, loaded.weights), their_logits(tmp_path / "theirs"))

    their_loss = theirs(torch.tensor(IDS[:1]), labels=torch.tensor(IDS[:1])).loss.item()
    assert nats_of_text(loaded, IDS[0].tolist()) / 48 == pytest.approx(their_loss, abs=2e-5)
    expected = theirs.generate(torch.tensor(IDS[:1, :5]), max_new_tokens=8, do_sample=False)[0, 5:].tolist()
    assert greedy(loaded, IDS[0, :5].tolist(), 8) == expected

    loss = theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    loss.backward()
    for weight in [*theirs.parameters(), *balance_biases]:
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    theirs.save_pretrained(tmp_path / "gradients")
    found, gradients = jax.jit(trainer.gradients)(loaded.weights, to_batch(list(IDS), 48, [-1, -1]), np.float32(1))
    assert_close(found.main, loss.item())
    gradients, expected = by_name(gradients), by_name(model_on_one_device(f"{tmp_path}/gradients").weights)
    if family == "gpt2":  # Without RoPE, a softmax cancels the keys' bias, and its gradient is only rounding error.
        assert all(np.abs(each.pop("blocks.attention.key_bias")).max() < 1e-7 for each in (gradients, expected))
    # The gradient of DeltaNet's decay is a sum of terms that nearly cancel, so its rounding depends on the processor.
    assert_close(gradients, expected, 2e-4 if family == "qwen3_next" else 2e-5)

    save_weights(
        f"{tmp_path}/ours", loaded.transformer, loaded.weights, to_huggingface(loaded.config, family) | NO_PADDING
    )
    assert_close(their_logits(tmp_path / "ours"), their_logits(tmp_path / "theirs"), 0)


@pytest.mark.parametrize(
    "model",
    [
        replace(DENSE, rope_theta=77.0, rope_scaling=Llama3Scaling(original_max_seq_len=16)),
        MOE,
        pytest.param(replace(MOE, shared_expert_intermediate_dim=0, expert_intermediate_dim=8), marks=pytest.mark.slow),
        pytest.param(replace(MOE, tie_embeddings=True, mup=Mup(width=16, head_size=2)), marks=pytest.mark.slow),
        pytest.param(replace(DENSE, qk_norm=True, sliding_window=5, window_pattern="GL"), marks=pytest.mark.slow),
    ],
)
def test_a_model_of_ours_exports_with_its_settings_and_without_its_padding(model, tmp_path):
    trainer = trainer_for(replace(model, max_seq_len=64))
    weights = trainer.initial_state().weights
    padded = jax.tree.map(lambda w: np.pad(w, [(0, 7), (0, 0)]) if len(w) == 33 else w, weights)
    save_weights(str(tmp_path), trainer.model.transformer, padded)
    assert_close(our_logits(trainer, weights), their_logits(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_eval_and_sample_on_a_published_model(project, name):
    text = "Stepping stones let a walker cross a river dry-shod. Voilà!\n" * 3
    with skipping_without_hub(name):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    loss, scored = theirs(ids, labels=ids).loss.item(), ids.shape[1] - 1
    (project.folder / "text.txt").write_text(text)
    found = project.stepstone("eval", name, "text.txt").json
    assert found["tokens"] == scored
    assert_close([found["loss"], found["bits_per_byte"]], [loss, loss * scored / math.log(2) / len(text.encode())])

    prompt = tokenizer("The capital of France", return_tensors="pt")
    expected = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=5, do_sample=False)[0])
    found = project.stepstone("sample", name, "The capital of France", "--tokens", 5, "--temperature", 0).json
    assert found["prompt"] + found["completion"] == expected
