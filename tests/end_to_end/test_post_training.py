"""Preferences through an adapter, and rounds of rewards that are killed, as a user runs them."""

import gzip
import json
import math
from pathlib import Path

import pytest

from steps import load_model
from tests.support.project import THOROUGH
from tests.support.tiny_llama import write_chat_model, write_records
from tests.support.training import read_metrics

pytestmark = pytest.mark.slow

SET_UP = """
import shutil
from steps import *

def copy(config):
    shutil.copytree(config.run, config.out, dirs_exist_ok=True)

@dataclass(frozen=True)
class Copy:
    run: object
    out: str = this_output_path()

model = huggingface_config("llama")
"""
PREFERENCES = """
base = ExecutorStep("base", copy, Copy(local_input("llama")))
pairs = tokenize_step("pairs", "pairs.jsonl", tokenizer="llama", format=Preferences())
config = TrainConfig(
    model=model, initial_weights=base, data=Mixture(components={"pairs": Component(tokens=pairs)}), steps=60, batch_size=8,
    objective=Dpo(beta=0.5), adapter=Lora(rank=4, alpha=12), optimizer=AdamConfig(learning_rate=5e-3),
)
run = train_step("dpo", config)
again = tokenize_step("again", "other.jsonl", tokenizer="llama", format=Preferences(prompt="question"))
executor_main([evaluate_step("scores", run, {"again": again}), export_step("merged", run), export_step("adapter", run, format="peft")])
"""
ROUNDS = """
def reward(sample):
    return sample["completion"].count("walker")

config = TrainConfig(
    model=model, data=Mixture(components={}), steps=40, batch_size=32, adapter=Lora(rank=8, alpha=32),
    objective=Advantages(clip_above=4), optimizer=AdamConfig(learning_rate=2e-3, lr_schedule="constant", warmup=0),
)
rounds = reward_rounds("rl", "llama", config, "prompts.jsonl", reward, rounds=1, samples=32, tokens=4, temperature=0.7)
executor_main([rounds.curve])
"""


def records_of(folder):
    files = sorted(Path(folder).glob("part-*.jsonl.gz"))
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


def test_dpo_through_an_adapter_learns_24_preferences_and_peft_agrees_with_the_merged_export(project):
    torch, peft, transformers = map(pytest.importorskip, ["torch", "peft", "transformers"])
    write_chat_model(project.folder / "llama")
    words = ["river", "stone", "walker", "dry"]
    pairs = [
        {"prompt": f"{chr(65 + n)}", "chosen": words[n % 4], "rejected": words[(n + 1 + n // 12) % 4]}
        for n in range(24)
    ]
    write_records(project.folder / "pairs.jsonl", pairs)
    write_records(project.folder / "other.jsonl", [pair | {"question": pair["prompt"]} for pair in pairs])
    project.write(SET_UP + PREFERENCES)
    done = project.run()
    assert read_metrics(done["dpo"]["output_path"])[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)

    tokenizer = transformers.AutoTokenizer.from_pretrained(done["merged"]["output_path"])
    texts = [f"{pair['prompt']}\n>{pair[side]}<end>" for pair in pairs for side in ("chosen", "rejected")]
    tokenizer.pad_token = "<end>"
    batch = tokenizer(texts, return_tensors="pt", padding=True)

    def scores(model):
        each = model(batch["input_ids"]).logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])
        return (each[..., 0] * batch["attention_mask"][:, 1:])[:, 2:].sum(1).detach()

    before, merged = (
        scores(transformers.AutoModelForCausalLM.from_pretrained(done[n]["output_path"])) for n in ("base", "merged")
    )
    gains = (merged - before).reshape(24, 2)
    assert torch.all(gains[:, 0] > gains[:, 1])
    figures = json.loads(Path(done["scores"]["output_path"], "evaluation.json").read_text())
    margin = 0.5 * float(torch.mean(gains[:, 0] - gains[:, 1]))
    assert (figures["eval/accuracy"], figures["eval/again/margin"]) == pytest.approx((1, margin), rel=1e-4)
    torch.testing.assert_close(
        scores(peft.AutoPeftModelForCausalLM.from_pretrained(done["adapter"]["output_path"])), merged, atol=2e-4, rtol=0
    )

    project.stepstone("gc", "--name", "^base$", "--delete", status=None)
    assert load_model(done["dpo"]["output_path"]).log_probability("A\n>", "river") < 0


def test_rounds_survive_a_kill_and_one_more_pays_only_for_itself(project):
    write_chat_model(project.folder / "llama")
    write_records(project.folder / "prompts.jsonl", [{"prompt": f"step {n % 190}"} for n in range(200)])
    project.write(SET_UP + ROUNDS)
    killed = project.start()
    first = killed.until(lambda: next(Path(project.prefix).glob("rl/round-01/samples-*/part-*0-00000.jsonl.gz"), None))
    killed.kill_everything()
    written = first.stat().st_mtime_ns
    done = project.run()
    assert first.stat().st_mtime_ns == written
    samples = records_of(first.parent)
    assert [each["group"] for each in samples] == [n for n in range(200) for _ in range(32)]
    # The last ten prompts repeat the first ten, which an earlier attempt answered.
    alone = load_model(project.folder / "llama").generate(["step 9"] * 64, tokens=4, temperature=0.7)
    assert [each["completion"] for each in samples if each["prompt"] == "step 9"] == alone
    row = read_metrics(done["rl/round-01/train"]["output_path"])[0]
    assert (row["train/ratio"], row["train/clipped"]) == pytest.approx((1, 0), abs=1e-5)

    project.edit("rounds=1", "rounds=2")
    done = project.run()
    assert {name for name, state in done.states.items() if state == "cached"} == {n for n in done.states if "-01/" in n}
    assert read_metrics(done["rl/round-02/train"]["output_path"])[40]["train/ratio"] == pytest.approx(1, abs=1e-5)
    rounds = json.loads(Path(done["rl/curve"]["output_path"], "rewards.json").read_text())["rounds"]
    assert rounds[1]["reward"] - rounds[0]["reward"] > 4 * rounds[0]["reward_stderr"]


def test_in_the_experiment_rewards_raise_the_held_out_accuracy_beyond_noise(project):
    project.target = ["-m", "experiments.post_training"]
    done = project.run("--rounds", 3 if THOROUGH else 1, XLA_FLAGS="")
    comparison = Path(done["post/compare"]["output_path"], "summary.txt").read_text()
    assert "rewards by" in comparison
    assert "beyond noise" in comparison
