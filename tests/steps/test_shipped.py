"""What all shipped steps have in common."""

import pickle
from dataclasses import replace

import pytest

import steps
from executor import ExecutorStep, InputError, ResourceConfig, versioned
from executor.graph import Graph
from steps.planner import Job, Layout, Shape, find_hardware
from steps.training.model_source import model_source
from tests.support.training import DENSE, tiny_config

SOURCE = steps.Source("gs://bucket/a.txt", revision="v1")
TOKENIZER = steps.hub_tokenizer_step("owner/model", revision="abc")
TOKENS = steps.tokenize_step("tokens", SOURCE, tokenizer=TOKENIZER)
CONFIG = tiny_config(data=steps.Mixture(components={"a": steps.Component(tokens=TOKENS)}, validation={"a": TOKENS}))
RUN = steps.train_step("run", CONFIG)
PLANNED = Job(shape=Shape.of(DENSE), seq_len=16, global_batch=8), find_hardware("h100")

USING_THE_HUB = {
    "bpe_step": ["s", SOURCE, {"vocab_size": 300}],
    "characters_step": ["s", SOURCE, {"vocab_size": 300}],
    "hub_tokenizer_step": ["owner/model", {"revision": "abc"}],
    "fetch_model_step": ["s", "owner/model", {"revision": "abc"}],
    "tokenize_step": ["s", SOURCE, {"tokenizer": TOKENIZER}],
    "filter_step": ["s", SOURCE, {"keep": len}],
    "map_step": ["s", SOURCE, dict, {}],
    "dedup_step": ["s", SOURCE, {}],
    "decontaminate_step": ["s", SOURCE, steps.Task(SOURCE), {}],
    "generate_step": ["s", RUN, SOURCE, {}],
    "reward_step": ["s", SOURCE, len, {}],
    "task_step": ["s", RUN, {"a": steps.Task(SOURCE)}, {}],
}
CALLS = USING_THE_HUB | {
    "megatron_tokens": ["s", "gs://bucket/pair", {"null_vocab_size": 9, "revision": "v1"}],
    "train_step": ["s", CONFIG, {}],
    "branch_step": ["s", RUN, {"weights_only": True}],
    "evaluate_step": ["s", RUN, {"test": TOKENS}, {}],
    "export_step": ["s", RUN, {}],
    "compare_step": ["s", {"a": RUN}, {}],
    "fit_step": ["s", steps.grid("g", CONFIG, {"model.num_layers": [1, 2, 3], "steps": [10, 20, 30]}), {}],
    "scales_step": ["s", {"a": CONFIG}, {}],
    "coordinate_check_step": ["s", CONFIG, [32, 128], {}],
    "layout_search_step": ["s", *PLANNED, 2, {"tp": [1]}],
    "micro_batch_search_step": ["s", *PLANNED, Layout(2), {}],
}


def make(name, **options):
    *arguments, keywords = CALLS[name]
    made = getattr(steps, name)(*arguments, **keywords, **options)
    return getattr(made, "checked", made)


def node_of(step):
    return Graph([step], "/prefix").by_step[step]


def test_no_kind_of_step_is_left_out_here():
    searches = {
        "best_step",
        "isoflop_step",
        "ladder_step",
        "mixture_step",
        "tune_step",
    }  # Their options go to the runs.
    assert {name for name in steps.__all__ if name.endswith("_step")} - CALLS.keys() == searches


@pytest.mark.parametrize("name", CALLS)
def test_each_takes_the_options_of_a_step(name):
    resources, plain = ResourceConfig(cpu=2), node_of(make(name))
    node = node_of(make(name, resources=resources, env_vars=["MINE"], max_retries=3, description="Mine."))
    assert (node.resources, node.step.max_retries, node.step.description) == (resources, 3, "Mine.")
    assert "MINE" in node.step.env_vars
    assert node.path == plain.path != node_of(make(name, version=2)).path
    if name != "layout_search_step":  # It takes any other keyword for a field of the layout.
        with pytest.raises(InputError, match="takes no option retries="):
            make(name, retries=3)


@pytest.mark.parametrize("name", USING_THE_HUB)
def test_a_users_variables_are_added_to_the_hubs(name, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert {"HF_TOKEN", "MINE"} <= set(make(name, env_vars="MINE").env_vars)
    assert {"HF_TOKEN": "secret", "MINE": "1"}.items() <= make(name, env_vars={"MINE": "1"}).env_vars.items()


def test_a_branch_in_a_step_of_ones_own_still_asks_for_its_checkpoint():
    own = node_of(ExecutorStep("own", print, steps.branch_step("branch", RUN, at=4).config))
    assert own.hooks.starts_from() == {node_of(RUN).path: 4}


def test_what_kind_of_model_a_step_stands_for():
    search = steps.learning_rate_search("search", CONFIG)
    wrapped = steps.train_step("wrapped", replace(CONFIG, steps=versioned(7)))
    given = RUN, search, steps.export_step("export", RUN), "a/folder", ExecutorStep("own", print, {})
    assert [model_source(each).kind for each in given] == ["run", "search", "derived", "other", "other"]
    assert (model_source(given[2]).run, model_source(search).config.steps) == (RUN, CONFIG.steps)
    assert model_source(wrapped).config.steps == 7


def test_a_step_can_be_pickled_and_copied_with_another_config():
    assert node_of(pickle.loads(pickle.dumps(RUN))).path == node_of(RUN).path
    assert node_of(replace(RUN, fn=print, config={"a": 1})).hooks.describe_work() == {}


def test_the_layout_of_a_train_config_is_checked_in_a_step_of_ones_own():
    settings = {"resources": ResourceConfig.with_tpu("v5p-8"), "trainer": {"micro_batch_size": 2}}
    config = tiny_config(data=CONFIG.data, batch_size=7, **settings)
    with pytest.raises(InputError, match="batch_size 7 does not divide"):
        node_of(ExecutorStep("own", print, config))
