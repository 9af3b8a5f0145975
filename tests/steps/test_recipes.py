"""Megatron recipes: against the figures of real ones, and against megatron-core."""

import json
import random
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from executor.graph import Graph
from experiments import aquila_3b
from infra import InputError, ResourceConfig
from steps import MegatronSchedule, MultiToken, Portion
from steps.config.mixture import MegatronPair
from steps.formats.huggingface.model_families import to_huggingface
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.token_reader import TokenCache
from steps.recipes.idle_keys import IDLE_NAMES
from steps.recipes.known_keys import HONOURED, UNSUPPORTED
from steps.recipes.recipe import Recipe
from steps.training.config import length_of
from tests.support.corpus import write_tokenizer
from tests.support.project import output
from tests.support.shared_data import shared_file
from tests.support.training import read_metrics

SMALL = """
system:
  disable-bias-linear: true
  distributed_backend: nccl
  checkpoint: {load: null}
model:
  num_layers: 1
  hidden_size: 32
  ffn_hidden_size: 48
  num_attention_heads: 4
  seq_length: 16
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  attention_dropout: 0.0
  hidden_dropout: 0.0
  train_iters: 10
  global_batch_size: 8
  optimizer: {lr: 1e-2}
data:
  data_path: ${data_path:??}
  tokenizer: {tokenizer_type: NullTokenizer, vocab_size: 32}
"""


def real(name):
    return str(shared_file(f"megatron/{name}.yaml"))


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("megatron.core", reason="this compares with megatron-core")
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    def write_pair(stem, documents, dtype=np.uint16):
        builder = IndexedDatasetBuilder(f"{stem}.bin", dtype=dtype)
        for ids in documents:
            builder.add_document(np.array(ids), [len(ids)])
        builder.finalize(f"{stem}.idx")
        return str(stem)

    def rates(steps, batch_size, **settings):
        """Megatron's loop steps the optimizer, and then the scheduler."""
        optimizer = SimpleNamespace(param_groups=[{}])
        decay = {"start_wd": 0, "end_wd": 0, "wd_incr_steps": 1, "wd_incr_style": "constant"}
        scheduler, found = OptimizerParamScheduler(optimizer, **settings, **decay), []
        for _ in range(steps):
            found.append(optimizer.param_groups[0]["lr"])
            scheduler.step(batch_size)
        return found

    return SimpleNamespace(write_pair=write_pair, rates=rates)


def counting(documents):
    return [[*range(n % 7, 12 + n % 20), 32] for n in range(documents)]


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    return lambda *overrides: Recipe(str(tmp_path / "small.yaml"), overrides)


def verdicts(recipe):
    return {key["key"].rpartition(".")[2]: key["status"] for key in recipe.describe()["keys"]}


@pytest.mark.parametrize(
    ("name", "overrides", "parameters", "steps"),
    [
        ("aquila-3b", [], 3_085_764_608, 119_209),
        ("llama3-8b", [], 8_030_261_248, 97),
        ("mixtral-8x7b", ["data.tokenizer.vocab_size=32000"], 46_702_792_704, 1000),
        ("mixtral-8x7b", [], None, 1000),
        ("qwen3-0.6b", ["model.group_query_attention=true"], 596_049_920, 119_209),
    ],
)
def test_real_recipes_give_their_figures_without_jax(project, name, overrides, parameters, steps):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    run = project.stepstone("recipe", real(name), *overrides)
    assert (run.json["parameters"], run.json["steps"], run.json["tokens"]) == (parameters, steps, steps * 2048 * 4096)
    assert {key["status"] for key in run.json["keys"]} <= {"honoured", "no effect", "missing"}
    assert not re.search(r"\| +(jax|numpy)$", run.text, re.MULTILINE)


def test_a_parent_file_fills_in_its_recipe(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/small.yaml").symlink_to(real("qwen3-0.6b"))
    (tmp_path / "train.yaml").write_text(
        "defaults: [_self_, train: small]\naction: run\n"
        "experiment: {exp_name: x, seed: 7, save_steps: 50, load: null, ckpt_format: torch, runner: {no_shared_fs: false}}"
    )
    recipe = Recipe(str(tmp_path / "train.yaml"), ["experiment.seed=8", "train.model.num_layers=2"])
    assert [recipe.settings[name] for name in ("seed", "save_interval", "num_layers")] == [8, 50, 2]
    assert recipe.model.kv_heads == 16
    assert "Megatron ignores it without group_query_attention" in recipe.describe()["warnings"][0]
    assert recipe.describe()["trainable"]


def test_the_aquila_experiment_is_its_recipe():
    recipe, ours = Recipe(real("aquila-3b")), aquila_3b.FULL
    assert (recipe.model, recipe.optimizer, recipe.steps) == (ours.model, ours.optimizer, ours.steps)


@pytest.mark.parametrize("scale", ["local", "full"])
def test_the_aquila_experiment_plans_without_repeats_from_caps(project, scale):
    project.target = ["-m", "experiments.aquila_3b"]
    assert project.plan("--scale", scale)["aquila/3b"]["warnings"] == []


def test_megatrons_defaults_are_gpt2(tmp_path):
    (tmp_path / "gpt2.yaml").write_text(
        "model: {num_layers: 12, hidden_size: 768, num_attention_heads: 12, seq_length: 1024, lr: 1e-4, train_iters: 5,"
        " max_position_embeddings: 1024, global_batch_size: 8}\ndata: {tokenizer_type: NullTokenizer, vocab_size: 50256}"
    )
    recipe = Recipe(str(tmp_path / "gpt2.yaml"))
    assert recipe.describe()["parameters"] == 124_439_808  # GPT-2's.
    about = to_huggingface(recipe.model)
    assert [about[key] for key in ("model_type", "activation_function", "resid_pdrop", "attn_pdrop")] == [
        "gpt2",
        "gelu_new",
        0.1,
        0.1,
    ]
    assert "refused" not in verdicts(recipe).values()


def test_every_key_has_one_verdict(small):
    assert len({*HONOURED, *IDLE_NAMES, *UNSUPPORTED}) == len(HONOURED) + len(IDLE_NAMES) + len(UNSUPPORTED)
    found = verdicts(small("window_size=5", "eod_mask_loss=false", "moe_router_topk=4", "model.num_layer=2"))
    names = [
        "disable-bias-linear",
        "distributed_backend",
        "window_size",
        "eod_mask_loss",
        "moe_router_topk",
        "num_layer",
    ]
    assert [found[name] for name in names] == ["honoured", "no effect", "refused", "no effect", "no effect", "unknown"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.num_layer=2"], "model.num_layer is unknown: did you mean 'num_layers'"),
        (["bf16=true", "fp16=true"], "bf16 and fp16 are both on"),
        (["train_samples=80"], "train_samples counts in samples, and train_iters in iters"),
        (["lr_warmup_fraction=0.1", "lr_warmup_iters=2"], "both set the warm-up"),
        (["num_layers=two"], "num_layers must be a whole number"),
        (["lr_decay_style=cosin"], "did you mean 'cosine'"),
        (["micro_batch_size=3"], "must be a multiple of micro_batch_size 3"),
        (["split=most"], "such as 98,2,0"),
        (["experiment.seed=7"], "nothing in the recipe refers to experiment.seed"),
        (["optimizer=null"], "optimizer is a section"),
        (["num_layer=null"], "did you mean 'num_layers'"),
        (["mtp_use_repeated_layer=true"], "mtp_use_repeated_layer is refused"),
        (["peft_type=lora"], "an adapter changes trained weights"),
        (["tensor_model_parallel_size=3"], "num_kv_heads 4 does not divide"),
        (["train_iters=0"], "trains for no step"),
        (["data_path=1.2.3 a"], "there is no file 1.2.3.idx"),
        (["num_layers"], "an override looks like"),
        ([], "data.data_path is missing: pass data_path=..."),
        (["data_path=nowhere"], "there is no file nowhere.idx"),
    ],
)
def test_a_bad_recipe_gets_a_remedy(project, small, overrides, message):
    assert message in project.stepstone("train", "small.yaml", *overrides, status=2).json["error"]


def test_a_key_in_two_sections_must_agree_or_be_overridden(tmp_path):
    (path := tmp_path / "twice.yaml").write_text(SMALL.replace("  swiglu", "  lr: 0.5\n  seq_length: 16\n  swiglu"))
    (error,) = Recipe(str(path)).describe()["errors"]
    assert error.startswith("model.lr is 0.5, but model.optimizer.lr is 0.01")
    recipe = Recipe(str(path), ["model.lr=0.3"])
    assert (recipe.optimizer.learning_rate, recipe.describe()["errors"]) == (0.3, [])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("  seq_length: 8", "seq_length stands twice with different values, on lines 11 and 12"),
        ("  optimizer: {clip_grad: 2}", "optimizer stands twice"),
        (
            '  save: "out\n  clip_grad: 2\n  wandb_project: mine"',
            "the quote on line 12 takes in the keys up to line 14",
        ),
        ("  rl_decay_style: cosine", "did you mean 'lr_decay_style'"),
        ("  more: {clip_grad:2}", "clip_grad:2 is unknown"),
        ("  log_a: " + "[" * 5000 + "]" * 5000, "limit of 32 levels"),
        ("  log_a: '" + "${a." * 2000 + "}" * 2000 + "'", "limit of 32 levels"),
        ("  add_qkv_bias:\n    clip_grad: 2", "add_qkv_bias takes a value, and has the key clip_grad"),
        ("  eval_iters: 020", "line 12: YAML reads 020 in base 8"),
        ("  eval_iters: 1:30", "line 12: YAML reads 1:30 in base 60"),
    ],
    ids=["key", "section", "quote", "typo", "colon", "lists", "references", "indent", "octal", "sexagesimal"],
)
def test_a_slip_in_a_recipe_is_named(tmp_path, lines, message):
    (path := tmp_path / "slip.yaml").write_text(SMALL.replace("  swiglu", f"{lines}\n  swiglu"))
    with pytest.raises(InputError, match=message):
        Recipe(str(path)).for_planner()


def test_an_override_is_not_read_as_octal(tmp_path):
    (path := tmp_path / "small.yaml").write_text(SMALL)
    with pytest.raises(InputError, match="020 in base 8"):
        Recipe(str(path), ["train_iters=020"])


def test_a_megatron_key_under_experiment_needs_a_reference(tmp_path):
    launcher = "experiment: {swiglu: true, seed: 42, load: null, auto_tuner: {space: {micro_batch_size: [1]}}}"
    (path := tmp_path / "slip.yaml").write_text(SMALL + launcher)
    with pytest.raises(InputError, match=r"experiment\.swiglu .*move it"):
        Recipe(str(path)).for_planner()
    path.write_text(SMALL.replace("swiglu: true", "swiglu: ${experiment.swiglu}") + launcher)
    assert not Recipe(str(path)).settings.problems("refused", "unknown")


def test_a_recipe_may_list_ten_thousand_paths(tmp_path):
    paths = [f"part-{number}" for number in range(10_000)]
    (path := tmp_path / "many.yaml").write_text(SMALL.replace("${data_path:??}", json.dumps(paths)))
    assert Recipe(str(path)).settings["data_path"] == paths


@pytest.mark.parametrize(
    "overrides",
    [
        "finetune=true",
        *(f"load=typo {each}" for each in ("finetune=true", "exit_on_missing_checkpoint=true", "save=b")),
    ],
)
def test_a_recipe_that_expects_weights_never_starts_from_random_ones(small, tmp_path, overrides):
    with pytest.raises(InputError, match=r"load is missing: .*pass load=FOLDER"):
        small(*overrides.split()).to_steps(ResourceConfig())
    (tmp_path / "config.json").write_text("{}")
    settings = small(*overrides.split(), f"pretrained_checkpoint={tmp_path}").settings
    assert "load" not in "".join(settings.problems("missing") + settings.warnings)


def test_an_override_reaches_the_keys_that_refer_to_it(tmp_path):
    extra = "  lr_decay_iters: ${model.train_iters}\n  bf16: ${half:true}\n  swiglu"
    (path := tmp_path / "refers.yaml").write_text(SMALL.replace("  swiglu", extra))
    settings = Recipe(str(path), ["train_iters=1000"]).settings
    assert (settings["lr_decay_iters"], settings["bf16"]) == (1000, True)
    assert Recipe(str(path), ["half=false"]).settings["bf16"] is False


def test_what_load_points_at(small, tmp_path):
    assert "training starts fresh" in small(f"load={tmp_path}/nothing").describe()["warnings"][0]
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100")
    with pytest.raises(InputError, match="is a Megatron checkpoint; convert it to Hugging Face's format"):
        small(f"system.checkpoint.load={tmp_path}").to_steps(ResourceConfig())
    (tmp_path / "config.json").write_text("{}")
    assert small(f"load={tmp_path}").initial_weights == str(tmp_path)


def test_random_schedules_are_megatrons(megatron):
    rng = random.Random(0)
    for _ in range(200):
        ours = MegatronSchedule(
            batch_size=rng.choice([1, 8]),
            style=rng.choice(["constant", "linear", "cosine", "inverse-square-root", "WSD"]),
            warmup_samples=rng.choice([0, 16, 21.5]),
            decay_samples=rng.randint(30, 300),
            min_lr=rng.choice([0, 0.1]),
            initial_lr=rng.choice([0, 0.01]),
            wsd_samples=rng.randint(1, 300),
            wsd_style=rng.choice(["linear", "cosine", "exponential", "minus_sqrt"]),
        )
        names = [
            "init_lr",
            "min_lr",
            "lr_warmup_steps",
            "lr_decay_steps",
            "lr_decay_style",
            "wsd_decay_steps",
            "lr_wsd_decay_style",
        ]
        values = (
            ours.initial_lr,
            ours.min_lr,
            ours.warmup_samples,
            ours.decay_samples,
            ours.style,
            ours.wsd_samples,
            ours.wsd_style,
        )
        theirs = megatron.rates(50, ours.batch_size, max_lr=1.0, **dict(zip(names, values, strict=True)))
        assert [ours.rate_at(step, 1.0) for step in range(1, 51)] == pytest.approx(theirs, abs=1e-12)


def test_weights_splits_and_layout(small, megatron, tmp_path):
    one, two = (megatron.write_pair(tmp_path / name, counting(size)) for name, size in (("one", 20), ("two", 60)))
    overrides = [
        f"data_path=3 {one} 1 {two}",
        "split=8,2",
        "tensor_model_parallel_size=2",
        "micro_batch_size=4",
        "fp16=true",
    ]
    (run,) = small(*overrides, "lr_warmup_fraction=0.25", "lr_decay_iters=20").to_steps(
        ResourceConfig.with_gpu("H100", 8)
    )
    data, trainer, schedule = run.config.data, run.config.trainer, run.config.optimizer.schedule
    assert data.shares(10) == {"one": 0.75, "two": 0.25}
    assert (data.components["one"].tokens.end, data.validation["two"].start) == (0.8, 0.8)
    assert (trainer.mesh.tensor, trainer.micro_batch_size, trainer.loss_scale) == (2, 2, "dynamic")
    assert (schedule.warmup_samples, schedule.decay_samples, run.config.seed) == (40, 160, 1234)
    same = small(*overrides, f"data_path=7.5E-1 {one} .25 {two}", "split=0.8,0.2").to_steps(ResourceConfig())[0].config
    assert [(each.weight, each.tokens.end) for each in same.data.components.values()] == [(0.75, 0.8), (0.25, 0.8)]
    assert (
        len(small(f"data_path={two}").to_steps(ResourceConfig())) == 1
    )  # The default split leaves nothing to test on.
    by_size = small(f"data_path=[{one},{two}]").to_steps(ResourceConfig())[0].config
    assert by_size.data.shares(10)["one"] == pytest.approx(0.25, abs=0.01)
    assert by_size.mp == "params=float32,compute=float32,output=float32"


def test_a_pair_is_read_in_place_and_split_by_documents(project, megatron):
    tokenizer, documents = write_tokenizer(project.folder / "tokenizer"), [[5 + n] * (n + 1) + [0] for n in range(10)]
    stem = megatron.write_pair(project.folder / "pair", documents, np.int32)
    project.write("from steps import *\nexecutor_main([megatron_tokens('t', 'pair', tokenizer='tokenizer').checked])")
    pair = MegatronPair(project.run()["t"]["output_path"], f"{stem}.bin", f"{stem}.idx")
    cache = TokenCache(Portion(pair, 0.7, 0.9))
    assert cache.read(0, 999).tolist() == documents[7] + documents[8]
    assert (cache.vocabulary.size, cache.token_bytes[5]) == (tokenizer.get_vocab_size(), 1)

    megatron.write_pair(stem, [*documents, [1, 999, 0]])
    assert "pair.bin, document 11: token 999 is beyond the vocabulary" in project.run(status=1)["t"]["reason"]
    (project.folder / "pair.bin").write_bytes(bytes(9999))
    assert "pair.bin is too long" in project.run(status=1)["t"]["reason"]
    (project.folder / "pair.bin").write_bytes(b"\0\0")
    assert "pair.bin is truncated" in project.run(status=1)["t"]["reason"]


@pytest.mark.slow
def test_aquila_shrunk_by_overrides_trains_at_megatrons_rates(project, megatron):
    megatron.write_pair(project.folder / "my corpus", counting(400))
    overrides = """
        model.num_layers=2 model.hidden_size=32 model.num_attention_heads=4 model.seq_length=16 model.multiple_of=16
        model.global_batch_size=8 model.train_samples=320 model.optimizer.lr_scheduler.lr_warmup_samples=40
        model.optimizer.lr_scheduler.lr_wsd_decay_samples=100 system.tensor_model_parallel_size=2 model.eval_iters=2
        data.tokenizer.tokenizer_type=NullTokenizer data.tokenizer.vocab_size=32 data.split=90,5,5
    """.split()
    command = ["train", real("aquila-3b"), "data_path=my corpus", *overrides]
    run = project.stepstone(*command)
    rows = read_metrics(run["recipes/aquila-3b"]["output_path"])
    schedule = {"lr_warmup_steps": 40, "lr_decay_steps": 320, "lr_decay_style": "WSD", "wsd_decay_steps": 100}
    theirs = megatron.rates(40, 8, init_lr=0, max_lr=3e-3, min_lr=3e-4, lr_wsd_decay_style="cosine", **schedule)
    assert [row["optim/learning_rate"] for row in rows] == pytest.approx(theirs, abs=1e-15)
    assert rows[-1]["eval/loss"] < 0.7 * rows[0]["train/loss"]
    assert json.loads(output(run["recipes/aquila-3b-test"], "evaluation.json"))["eval/loss"] == pytest.approx(
        rows[-1]["eval/loss"], rel=0.1
    )
    assert "distributed_backend" in run.text
    assert "training starts fresh" in run.text
    again = project.stepstone(*command, "--strict", "tensor_model_parallel_size=1", "log_interval=5")
    assert set(again.states.values()) == {"cached"}


def test_megatrons_first_weights_and_decay(small):
    import jax

    from steps.config.precision import Precision
    from steps.core import axes
    from steps.core.kernels.kernel_set import KernelSet
    from steps.core.model.transformer import Transformer

    recipe = small("num_layers=8")
    model = replace(recipe.model, hidden_dim=128, vocab_size=512)
    params = Transformer(model, Precision.parse("float32"), KernelSet("cpu")).params
    weights = jax.jit(lambda: axes.initialise(params, jax.random.key(0), model, 512, "float32"))()
    matrices = (
        weights.embedding,
        weights.blocks.attention.query,
        weights.blocks.attention.out,
        weights.blocks.feed_forward.down,
    )
    assert [float(np.std(matrix)) for matrix in matrices] == pytest.approx([0.02, 0.02, 0.005, 0.005], rel=0.01)
    optimizer = recipe.optimizer.build(1.0, params)
    updates, _ = jax.jit(lambda w: optimizer.update(jax.tree.map(lambda a: 0 * a, w), optimizer.init(w), w))(weights)
    np.testing.assert_allclose(updates.embedding, -0.01 * weights.embedding, rtol=1e-6)
    assert not np.any(updates.final_norm.gain)


def test_multi_token_prediction_and_lora(small):
    recipe = small("mtp_num_layers=2", "peft_type=lora", "lora_target_modules=[linear_qkv,linear_q_proj,linear_fc2]")
    assert recipe.model.multi_token == MultiToken(depth=2, loss_weight=0.1)
    assert (recipe.adapter.rank, recipe.adapter.scale) == (8, 2)
    adapted = {matrix.name.rpartition(".")[2] for matrix in recipe.adapter.matrices_in(recipe.model)}
    assert adapted == {"query", "key", "value", "down"}
    assert verdicts(small("peft_type=lora", "lora_out_init_method=normal"))["lora_out_init_method"] == "refused"


def test_idle_keys_placeholders_and_other_programs(small, tmp_path):
    idle = ["norm_init_weight=0.4", "kv_lora_rank=8", "lora_dim=4", "start_weight_decay=0.01", "use_dualpipev=true"]
    found = verdicts(small(*idle, "wandb_project=???", "vocab_size=xxx"))
    assert {found[each.partition("=")[0]] for each in [*idle, "wandb_project"]} == {"no effect"}
    assert found["vocab_size"] == "missing"
    (path := tmp_path / "other.yaml").write_text(SMALL + "experiment: {task: {entrypoint: train/train_rwkv.py}}")
    assert (verdicts(Recipe(str(path)))["entrypoint"], Recipe(str(path)).describe()["parameters"]) == ("refused", None)


def test_deepseeks_keys_describe_the_model_that_transformers_has(small):
    keys = """
        num_layers=3 multi_latent_attention=true qk_layernorm=true q_lora_rank=12 kv_lora_rank=8 qk_head_dim=6 v_head_dim=10
        qk_pos_emb_head_dim=4 num_experts=16 moe_ffn_hidden_size=8 moe_shared_expert_intermediate_size=8 moe_router_topk=4
        moe_layer_freq=([0]+[1]*2) moe_router_score_function=sigmoid moe_router_enable_expert_bias=true mscale_all_dim=1
        moe_router_num_groups=4 moe_router_group_topk=2 moe_router_topk_scaling_factor=2.5 rotary_scaling_factor=40
    """.split()
    about = to_huggingface(small(*keys).model)
    expected = {
        "model_type": "deepseek_v3",
        "q_lora_rank": 12,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 10,
    }
    expected |= {"first_k_dense_replace": 1, "intermediate_size": 48, "moe_intermediate_size": 8, "topk_group": 2}
    assert about.items() >= (expected | {"routed_scaling_factor": 2.5}).items()
    for key in ("moe_layer_freq=2", "moe_router_group_topk=1"):
        assert verdicts(small(*keys, key))[key.partition("=")[0]] == "refused"
    with pytest.raises(InputError, match="moe_layer_freq must be a number or a list"):
        small(*keys, "moe_layer_freq=exit()")


def test_random_ramps_and_weight_decays_are_megatrons(small, megatron):
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator as Calculator
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    from steps.core.update.optimizers import settings_at
    from tests.support.training import tiny_config

    rng = random.Random(0)
    for _ in range(20):
        ramp, samples, style = (
            [rng.choice([2, 4]), 2, rng.randint(1, 90)],
            rng.randint(40, 160),
            rng.choice(["linear", "cosine"]),
        )
        decay = [f"weight_decay_incr_style={style}", "start_weight_decay=0.02", "end_weight_decay=0.2"]
        recipe = small(f"rampup_batch_size={ramp}", f"train_samples={samples}", "train_iters=null", *decay)
        config = tiny_config(steps=recipe.steps, batch_ramp=recipe.ramp, optimizer=recipe.optimizer)
        sizes, groups, read = Calculator(8, 1, 1, False, 1, *ramp), [{}], 0
        schedule = [
            0,
            0.01,
            0,
            0,
            samples,
            "linear",
            0.02,
            0.2,
            length_of(config).sequences_between(0, config.steps),
            style,
        ]
        scheduler = OptimizerParamScheduler(SimpleNamespace(param_groups=groups), *schedule)
        for step in range(1, config.steps + 1):
            sizes.update(read, consistency_check=False)
            size = sizes.get_current_global_batch_size()
            assert length_of(config).sequences_between(step - 1, step) == size
            assert config.optimizer.learning_rate_at(step, config.steps) == pytest.approx(groups[0]["lr"])
            assert float(settings_at(step, config.optimizer, length_of(config)).weight_decay) == pytest.approx(
                groups[0]["weight_decay"], rel=1e-5
            )
            assert read + size <= samples or read <= min(samples, ramp[2])
            scheduler.step(size)
            read += size
        assert read + 8 > samples and read > min(samples, ramp[2])  # Megatron would take no further step.


@pytest.mark.parametrize(
    ("last", "overrides", "ids"), [(32, [], 33), (31, [], 32), (0, ["null_tokenizer_eod_id=0"], 32)]
)
def test_both_of_null_tokenizers_conventions(small, megatron, tmp_path, monkeypatch, last, overrides, ids):
    monkeypatch.setattr("steps.data.tokens.megatron_pairs.current_attempt", Mock)
    stem = megatron.write_pair(tmp_path / "pair", [[5, 6, last]] * 9)

    def checked(*overrides):
        (run,) = small(f"data_path={stem}", "split=1", "reset_attention_mask=true", *overrides).to_steps(
            ResourceConfig()
        )
        pair, training = Graph([run], f"{tmp_path}/outputs").nodes
        pair.step.fn(pair.config)
        training.hooks.check_inputs()
        return run.config.model.vocab_size, read_description(pair.path).vocabulary.separator

    assert checked(*overrides) == (ids, last)
    with pytest.raises(InputError, match="the separator 40 never occurs"):
        checked("null_tokenizer_eod_id=40")


@pytest.mark.slow
def test_megatrons_default_gpt_trains_with_a_ramp_and_its_trackers(project, megatron):
    megatron.write_pair(project.folder / "pair", counting(400))
    (project.folder / "gpt.yaml").write_text("""
        system: {wandb_project: mine, wandb_save_dir: logs, tensorboard_dir: boards, tensorboard_log_interval: 10}
        model: {num_layers: 1, hidden_size: 32, num_attention_heads: 4, seq_length: 16, lr: 1e-2, global_batch_size: 8,
                train_samples: 400, rampup_batch_size: 2 2 60, weight_decay_incr_style: cosine, start_weight_decay: 0,
                end_weight_decay: 0.1}
        data: {data_path: pair, split: '9,1', tokenizer_type: NullTokenizer, vocab_size: 32}
    """)
    run = project.stepstone("train", "gpt.yaml")["recipes/gpt"]
    rows = read_metrics(run["output_path"])
    assert (run["training"]["steps"], run["training"]["tokens"]) == (61, 400 * 16)
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50, 60, 61]
    assert rows[-1]["eval/loss"] < 0.5 * np.log(33)
    assert (
        len([*project.folder.glob("boards/gpt-*/tensorboard/events*"), *project.folder.glob("logs/wandb/offline-*")])
        == 2
    )


@pytest.mark.parametrize(
    ("overrides", "status"),
    [
        (["position_embedding_type=learned_absolute", "reset_position_ids=true"], "refused"),
        (
            ["position_embedding_type=learned_absolute", "reset_attention_mask=true", "reset_position_ids=true"],
            "honoured",
        ),
        (["reset_position_ids=true"], "no effect"),
        (["mtp_num_layer=1"], "unknown"),
        (["exit_interval=10"], "no effect"),
        (["exit_interval=9"], "refused"),
        (["moe_input_jitter_eps=0.1"], "no effect"),
        (["optimizer.optimizer=adam"], "no effect"),
    ],
)
def test_a_keys_status_depends_on_the_rest_of_the_recipe(tmp_path, overrides, status):
    (tmp_path / "small.yaml").write_text(SMALL)
    name = overrides[-1].partition("=")[0].rpartition(".")[2]
    assert [key.status for key in Recipe(f"{tmp_path}/small.yaml", overrides).settings.keys if key.name == name] == [
        status
    ]


@pytest.mark.parametrize(
    ("parent", "verdict"),
    [
        ("defaults: [train: small]\nexperiment: {task: {entrypoint: train/train_rwkv.py}}", "refused"),
        ("defaults: [train: small]\nexperiment: {task: {entrypoint: train/train_gpt.py}}", None),
        ("defaults: [train: small]\nexperiment:", None),
        ("not: [a recipe", None),
        (None, None),
    ],
)
def test_a_recipe_given_without_its_parent_is_still_known_to_be_for_another_model(tmp_path, parent, verdict):
    (tmp_path / "train").mkdir()
    (path := tmp_path / "train/small.yaml").write_text(SMALL)
    if parent:
        (tmp_path / "train.yaml").write_text(parent)
    assert verdicts(Recipe(str(path))).get("entrypoint") == verdict
