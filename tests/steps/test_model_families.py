"""Which Hugging Face configs are read and written. Nothing here needs PyTorch."""

import json
from dataclasses import replace

import pytest

from experiments.exp4021 import MODEL
from infra import InputError
from steps import Latent, huggingface_config
from steps.formats.huggingface.config_keys import check_keys
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.huggingface.model_families import from_huggingface, read_config, to_huggingface
from steps.planner import Job, Layout, Shape, estimate, find_hardware
from tests.support.training import DENSE, MOE

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"vocab_size": 100, "intermediate_size": 128}
LATENT = Latent(query_rank=0, key_value_rank=8, rope_size=4, value_size=8)
DEEPSEEK = replace(
    MOE,
    num_kv_heads=4,
    latent_attention=LATENT,
    router_scores="sigmoid",
    balance_bias_rate=0.001,
    shared_expert_intermediate_dim=48,
)


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({"model_type": "falcon"}, "model_type 'falcon'"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "'longrope'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"rope_thetta": 5e5}, "rope_thetta .* did you mean 'rope_theta'"),
        ({"logit_scale": 2}, "logit_scale .* is unknown"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fats": 8}}, "rope_scaling.beta_fats"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
    ],
)
def test_a_model_that_we_cannot_represent_is_refused_by_its_feature(tmp_path, changes, feature):
    (tmp_path / "config.json").write_text(json.dumps(to_huggingface(DENSE) | changes))
    with pytest.raises(InputError, match=feature):
        read_config(str(tmp_path))


@pytest.mark.parametrize(("shared", "family"), [(1792, "granitemoeshared"), (0, "mixtral")])
def test_both_arms_of_the_main_job_can_be_exported(shared, family):
    arm = replace(MODEL, shared_expert_intermediate_dim=shared)
    written = to_huggingface(arm)
    assert (written["model_type"], from_huggingface(written).parameters) == (family, arm.parameters)
    check_keys(FAMILIES[family], written)


@pytest.mark.parametrize(
    ("model", "option"),
    [
        (replace(DENSE, logit_cap=30.0), "logit_cap"),
        (replace(DENSE, activation="squared_relu"), "activation"),
        (replace(DENSE, norm_placement="post"), "norm_placement"),
        (replace(MOE, routed_scale=2.0), "routed_scale"),
        (replace(DEEPSEEK, num_expert_groups=4, num_groups_per_token=2), "groups of one expert"),
    ],
)
def test_an_option_that_no_family_has_is_refused_by_name(model, option):
    with pytest.raises(InputError, match=f"cannot have {option}.*npz"):
        to_huggingface(model)


def test_a_mistral_with_layer_types_is_a_ministral_as_in_transformers():
    given = to_huggingface(replace(DENSE, sliding_window=4)) | {"layer_types": ["full_attention", "sliding_attention"]}
    model = from_huggingface(given)
    assert (given["model_type"], model.window_pattern) == ("mistral", "GL")
    assert to_huggingface(model, "mistral")["model_type"] == "ministral"


def test_uneven_heads_go_to_a_family_in_which_transformers_takes_them():
    assert to_huggingface(replace(DENSE, hidden_dim=30, head_dim=8))["model_type"] == "mistral"


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 8},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 77.0}},
        {"rope_scaling": None, "rope_parameters": {"rope_theta": 77.0, "rope_type": "default"}},
    ],
)
def test_rope_keys_take_precedence_as_in_transformers(keys):
    given = to_huggingface(DENSE) | keys
    ours = from_huggingface(given)
    theirs = pytest.importorskip("transformers").LlamaConfig.from_dict(given)
    theirs.standardize_rope_params()  # A model does this as it is built.
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
    length = getattr(ours.rope_scaling, "original_max_seq_len", None)
    assert length == theirs.rope_parameters.get("original_max_position_embeddings")


@pytest.mark.parametrize("changes", [{"model_type": "ernie4_5_moe"}, {"model_type": "arcee"}, {"moe_num_experts": 8}])
def test_the_planner_refuses_a_family_that_it_does_not_know(changes):
    with pytest.raises(InputError, match=f"does not know model_type {changes.get('model_type')!r}"):
        Shape.from_huggingface(SIZES | changes)


def test_the_planner_takes_a_familys_own_keys_and_defaults():
    """The counts are those of transformers."""
    gemma = {"model_type": "gemma3", "text_config": SIZES | {"model_type": "gemma3_text"}}
    gpt2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 100}
    assert [Shape.from_huggingface(each).parameters for each in (gemma, gpt2)] == [1_156_416, 272_000]


def test_the_planner_finds_a_window_cheaper():
    def seconds(**keys):
        shape = Shape.from_huggingface(SIZES | {"model_type": "qwen3", "sliding_window": 128} | keys)
        return estimate(Job(shape=shape, seq_len=32768, global_batch=8), Layout(8), find_hardware("h100")).step_seconds

    everywhere, half = (seconds(use_sliding_window=True, max_window_layers=first) for first in (0, 2))
    assert everywhere < half < 0.7 * seconds()


def imported(folder, keys, **options):
    (folder / "config.json").write_text(json.dumps(keys))
    return huggingface_config(folder, **options)


def test_dropout_is_taken_or_refused(tmp_path):
    gpt2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 100}
    assert imported(tmp_path, gpt2).attention_dropout == 0.1
    assert imported(tmp_path, to_huggingface(replace(DENSE, attention_dropout=0.2))).attention_dropout == 0.2
    with pytest.raises(InputError, match="embd_pdrop=0"):
        imported(tmp_path, gpt2 | {"embd_pdrop": 0})
    assert imported(tmp_path, gpt2 | {"embd_pdrop": 0}, dropout=0.0).dropout == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}},
            "rope_theta is 5, but rope_parameters.rope_theta is 7",
        ),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}}, "rope_scaling.type is 'linear'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 7}}, "would be lost"),
        ({"model_type": "qwen3_moe", "num_experts": 8, "num_local_experts": 16}, "num_experts is 8, but num_local"),
        (
            {
                "model_type": "gemma3_text",
                "rope_local_base_freq": 5,
                "rope_parameters": {"sliding_attention": {"rope_theta": 7}},
            },
            "rope_local_base_freq is 5",
        ),
    ],
)
def test_two_keys_for_one_setting_must_agree(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, SIZES | {"model_type": "llama"} | keys)


def test_keys_that_agree_pass_and_a_class_of_custom_code_needs_the_users_word(tmp_path):
    keys = SIZES | {"model_type": "llama", "rope_theta": 7, "rope_parameters": {"rope_theta": 7.0}}
    assert imported(tmp_path, keys | {"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}}).rope_theta == 7
    keys["auto_map"] = {"AutoModelForCausalLM": "own.LoopedLlama"}
    with pytest.raises(InputError, match=r"own\.LoopedLlama"):
        imported(tmp_path, keys)
    assert imported(tmp_path, keys, ignore=["auto_map"]).rope_theta == 7


def test_the_keys_that_gpt2_medium_has_from_older_libraries_are_harmless(tmp_path):
    gpt2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 100}
    older = {"n_ctx": 1024, "n_special": 0, "predict_special_tokens": True}
    assert imported(tmp_path, gpt2 | older) == imported(tmp_path, gpt2)


def test_jitter_is_refused_for_training_only_and_unless_it_is_ignored(tmp_path):
    keys = SIZES | {"model_type": "mixtral", "router_jitter_noise": 0.01}
    with pytest.raises(InputError, match=r"router_jitter_noise=0\.01"):
        imported(tmp_path, keys)
    assert read_config(str(tmp_path)).num_experts == 8
    assert imported(tmp_path, keys | {"mine": 1}, ignore=["router_jitter_noise", "mine"]).num_experts == 8


def test_the_routers_loss_weighs_what_it_does_in_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    import jax

    from steps.core.blocks.routing import choose_experts, routing_losses

    model = imported(tmp_path, SIZES | {"model_type": "mixtral", "router_aux_loss_coef": 0.02})
    logits = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    on_mesh = jax.vmap(lambda row: routing_losses(row, choose_experts(row, None, model), model), axis_name="context")
    each_layer = on_mesh(logits.numpy()[None, None]).balance_loss[0]
    expected = 0.02 * theirs((logits,) * 4, 8, 2).item()
    assert model.balance_loss_weight * 4 * float(each_layer) == pytest.approx(expected, rel=1e-5)
    assert (model.router_z_loss_weight, to_huggingface(model)["router_aux_loss_coef"]) == (0, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_that_transformers_writes_is_accounted_for(name):
    check_keys(FAMILIES[name], pytest.importorskip("transformers").AutoConfig.for_model(name).to_dict())


def test_yarn_without_a_factor_takes_the_ratio_of_the_lengths():
    yarn = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16}
    keys = SIZES | {"model_type": "llama", "max_position_embeddings": 48, "rope_scaling": yarn}
    assert from_huggingface(keys).rope_scaling.factor == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"like": "h100", "like": "b200"}', "the key like stands twice"),
        ('{"a": ' * 40 + "1" + "}" * 40, "limit of 32 levels"),
        ("[" * 100_000, "limit of 32 levels"),
        ('{\n"a": 1,\n}', "line [23]"),
    ],
    ids=["doubled", "deep", "deeper", "comma"],
)
def test_a_slip_in_a_config_or_a_hardware_file_is_named(tmp_path, text, message):
    (file := tmp_path / "config.json").write_text(text)
    for read in (lambda: read_config(str(tmp_path)), lambda: find_hardware(str(file))):
        with pytest.raises(InputError, match=message):
            read()


@pytest.mark.parametrize("key", ["format", "memory_bytes", "devices", "seconds"])
def test_a_quoted_number_in_a_hardware_file_is_named_by_its_key(tmp_path, key):
    given = json.loads(find_hardware("a100-pcie").to_json())
    (given if key in given else given["links"][0])[key] = "1"
    (file := tmp_path / "mine.json").write_text(json.dumps(given))
    with pytest.raises(InputError, match=f"{key} must be a"):
        find_hardware(str(file))
