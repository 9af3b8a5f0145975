"""Do rewards mend what faulty demonstrations taught?

A small model is pre-trained on sums, and then fine-tuned to answer them in a chat. Most of the demonstrations forget
the carry, so the model does too. Rounds of rewards then see only whether an answer is right. Both models are scored on
sums that no stage has seen.
"""

import json
import random
from argparse import ArgumentParser
from dataclasses import dataclass, replace

from executor import ExecutorStep, IdentityConfig, executor_main, open_file, runtime_field, this_output_path
from steps import (
    AdamConfig,
    Answers,
    Chat,
    Component,
    Mixture,
    ModelConfig,
    Task,
    TrainConfig,
    branch_step,
    characters_step,
    compare_step,
    reward_rounds,
    task_step,
    tokenize_step,
    train_step,
)

MODEL = ModelConfig(vocab_size=257, hidden_dim=64, intermediate_dim=192, num_layers=2, num_heads=4, max_seq_len=64)
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}Q:{{ message.content }}"
    "{% else %}={{ message.content }}{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt %}={% endif %}"
)


@dataclass(frozen=True)
class SumsConfig(IdentityConfig):
    largest: int = 59
    held_out: int = 400
    forgotten_carries: float = 0.65
    output_path: str = runtime_field(default=this_output_path())


def write_sums(config: SumsConfig) -> None:
    chance, numbers = random.Random(0), range(10, config.largest + 1)
    pairs = [(a, b) for a in numbers for b in numbers]
    chance.shuffle(pairs)
    held_out, seen = pairs[: config.held_out], pairs[config.held_out :]

    def demonstrated(a: int, b: int) -> int:
        return a + b - 10 * (a % 10 + b % 10 > 9 and chance.random() < config.forgotten_carries)

    files: dict[str, list[dict]] = {
        "text": [{"text": f"{a}+{b}={a + b}"} for _ in range(4) for a, b in chance.sample(seen, len(seen))],
        "chats": [{"prompt": f"{a}+{b}", "completion": str(demonstrated(a, b))} for a, b in seen * 4],
        "prompts": [{"prompt": f"{a}+{b}", "answer": a + b} for a, b in seen],
        "held-out": [{"question": f"{a}+{b}", "answer": a + b} for a, b in held_out],
    }
    for name, records in files.items():
        with open_file(f"{config.output_path}/{name}.jsonl", "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)


def is_right(sample: dict) -> bool:
    return sample["completion"] == str(sample["answer"])


def mixture_of(tokens: ExecutorStep) -> Mixture:
    return Mixture(components={"sums": Component(tokens=tokens)})


def experiment(rounds: int = 3) -> list[ExecutorStep]:
    sums = ExecutorStep("post/sums", write_sums, SumsConfig())
    tokenizer = characters_step("post/tokenizer", sums / "text.jsonl", vocab_size=MODEL.vocab_size)
    config = TrainConfig(
        model=MODEL,
        data=mixture_of(tokenize_step("post/tokens/text", sums / "text.jsonl", tokenizer=tokenizer)),
        steps=1500,
        batch_size=16,
        optimizer=AdamConfig(learning_rate=5e-3, warmup=50),
    )
    base = train_step("post/base", config)

    chats = tokenize_step(
        "post/tokens/chats", sums / "chats.jsonl", tokenizer=tokenizer, format=Chat(template=TEMPLATE)
    )
    changes = {"data": mixture_of(chats), "steps": 400, "optimizer.learning_rate": 2e-3}
    tuned = branch_step("post/chat", base, changes, weights_only=True)

    one_round = replace(config, steps=40, optimizer=AdamConfig(learning_rate=3e-4, lr_schedule="constant", warmup=5))
    rewarded = reward_rounds(
        "post/rewards",
        tuned,
        one_round,
        sums / "prompts.jsonl",
        is_right,
        rounds=rounds,
        prompts_per_round=512,
        chat=True,
        tokens=5,
    )

    task = {"sums": Task(sums / "held-out.jsonl", chat=True, answers=Answers(tokens=5))}
    models = {"chat": tuned, "rewards": rewarded.runs[-1]}
    scores = {label: task_step(f"post/scores/{label}", model, task) for label, model in models.items()}
    return [rewarded.curve, compare_step("post/compare", scores)]


def flags(parser: ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="rounds of rewards (3)")


if __name__ == "__main__":
    executor_main(lambda given: experiment(given.rounds), __doc__.partition("\n")[0], options=flags)
