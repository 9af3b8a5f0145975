"""Does unit scaling let a model train in float16, with no loss scaling?

After Blake, Orr and Luschi, arXiv 2303.11257: one character model, with and without unit scaling, in float32 and with
weights and activations in float16.
"""

from argparse import ArgumentParser
from dataclasses import replace
from typing import Any

from executor import ExecutorStep, InputError, ResourceConfig, search_step
from steps import (
    AdamConfig,
    Component,
    EvalConfig,
    Mixture,
    ModelConfig,
    RelativePositions,
    Source,
    TrainConfig,
    TrainerConfig,
    characters_step,
    compare_step,
    evaluate_step,
    export_step,
    learning_rate_search,
    python_mixture,
    run_at_scale,
    scales_step,
    text_mixture,
    tokenize_step,
    train_step,
    with_changes,
)

WIKITEXT = "hf://datasets/Salesforce/wikitext@b08601e04326c79dfdd32d625aee71d232d685c3/wikitext-103-raw-v1"
CHARACTERS = characters_step("tokenizer/wikitext-characters", f"{WIKITEXT}/train-*.parquet", vocab_size=5008)
TRAIN, VALID, TEST = (
    tokenize_step(f"tokens/wikitext-{split}", f"{WIKITEXT}/{split}-*.parquet", tokenizer=CHARACTERS)
    for split in ("train", "validation", "test")
)

FULL = TrainConfig(
    model=ModelConfig(
        vocab_size=5008,
        hidden_dim=128,
        intermediate_dim=4 * 128,
        num_layers=8,
        num_heads=2,
        max_seq_len=256,
        mask_documents=False,  # WikiText's documents are single lines.
        norm="layer",
        embedding_norm=True,
        activation="relu",
        bias=True,
        relative_positions=RelativePositions(frequencies=128, max_period=1024),
        residual_alpha="mean",
        initializer_std=128**-0.5,  # Of the regular arms.
    ),
    data=Mixture(components={"train": Component(tokens=TRAIN)}, validation={"valid": VALID}),
    steps=2**20,
    batch_size=8,
    overlap=32,
    optimizer=AdamConfig(
        lr_schedule="constant",
        warmup=0,
        halve_every=2**16,
        beta2=0.999,
        epsilon=1e-7,
        weight_decay=0,
        max_grad_norm=None,
    ),
    trainer=TrainerConfig(steps_per_dispatch=256, log_every=64),
    eval=EvalConfig(steps_per_eval=2**14, max_eval_batches=None),
    resources=ResourceConfig.with_gpu(),
)

LOCAL = with_changes(
    FULL,
    {
        "model.vocab_size": 272,
        "model.hidden_dim": 64,
        "model.intermediate_dim": 4 * 64,
        "model.num_layers": 2,
        "model.max_seq_len": 64,
        "model.relative_positions": RelativePositions(frequencies=32, max_period=256),
        "model.initializer_std": 64**-0.5,
        "data": python_mixture(vocab_size=272, characters=True),
        "steps": 2**12,
        "overlap": 8,
        "optimizer.halve_every": 2**10,
        "trainer": TrainerConfig(steps_per_dispatch=32, log_every=8),
        "eval": EvalConfig(steps_per_eval=2**9, max_eval_batches=64),
        "resources": ResourceConfig.with_cpu(),
    },
)

# Each scale with its families' learning rates.
SCALES = {"full": (FULL, {"regular": 2**-10, "unit": 2**-6}), "local": (LOCAL, {"regular": 2**-8, "unit": 2**-5})}
ARMS: dict[str, dict[str, Any]] = {
    "regular-fp32": {},
    "regular-fp16": {"mp": "float16"},
    "regular-fp16-scaled": {"mp": "float16", "trainer.loss_scale": 2048},
    "unit-fp32": {},
    "unit-fp16": {"mp": "float16"},
}


def family(name: str, base: TrainConfig, rate: float) -> TrainConfig:
    return with_changes(base, {"model.unit_scale": name == "unit", "optimizer.learning_rate": rate})


def searched_arm(label: str, search: ExecutorStep) -> ExecutorStep:
    def at_the_best_rate() -> Any:
        best, changes = (yield search).step, ARMS[label]
        if not changes:  # The best trial is this arm.
            return best
        return train_step(f"unit-scaling/{label}", with_changes(best.config, changes | {"run_id": None}))

    return search_step(f"unit-scaling/{label}", at_the_best_rate)


def experiment(
    scale: str, text: Source | None = None, sweep: bool = False, profile: bool = False, export: bool = False
) -> list[ExecutorStep]:
    base, rates = SCALES[scale]
    if text:
        base = replace(base, data=text_mixture(text, base.model.vocab_size, characters=True))
    families = {name: family(name, base, rate) for name, rate in rates.items()}
    if profile:
        if sweep or export:
            raise InputError("--profile trains for two steps and no more; drop --sweep and --export")
        two_steps = {"steps": 2, "trainer.profile_steps": (1, 2), "eval.max_eval_batches": 1}
        return [train_step("unit-scaling/profile", with_changes(families["unit"], ARMS["unit-fp16"] | two_steps))]

    searches = {
        name: learning_rate_search(f"unit-scaling/{name}-sweep", family(name, base, rate / 16), step=4, threshold=0.05)
        for name, rate in rates.items()
    }
    arms = {}
    for label, changes in ARMS.items():
        name = label.partition("-")[0]
        plain = train_step(f"unit-scaling/{label}", with_changes(families[name], changes))
        arms[label] = searched_arm(label, searches[name]) if sweep else plain

    steps = [scales_step("unit-scaling/scales", families), compare_step("unit-scaling/compare", arms)]
    if scale == "full":
        steps += [evaluate_step(f"{run.name}-test", run, {"test": TEST}) for run in arms.values()]
    if export:
        steps += [export_step(f"{run.name}-npz", run, format="npz") for run in arms.values()]
    return steps


def flags(parser: ArgumentParser) -> None:
    parser.add_argument("--sweep", action="store_true", help="search for each family's learning rate first")
    parser.add_argument("--profile", action="store_true", help="train two steps, and leave a trace")
    parser.add_argument("--export", action="store_true", help="also write each arm's final weights as npz")


if __name__ == "__main__":
    run_at_scale(experiment, __doc__, flags)
