"""Describe a recipe, or turn it into steps."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from executor import ExecutorStep, InputError, ResourceConfig
from infra.errors import require_choice
from infra.storage import normalise, store_for
from infra.storage.schemes import is_remote
from steps.config.batch_ramp import sequences_by
from steps.config.loop_settings import CheckpointConfig, EvalConfig, TrainerConfig
from steps.config.mesh import MeshConfig
from steps.inference.evaluate import evaluate_step
from steps.recipes.adapter_keys import adapter_of
from steps.recipes.data_keys import check_data_keys, data_of, pairs_of
from steps.recipes.model_keys import model_of, shape_of, sizes_of
from steps.recipes.schedule_keys import batch_size_of, optimizer_of, ramp_of, steps_of
from steps.recipes.settings import Settings
from steps.recipes.tokenizer_keys import RecipeTokenizer
from steps.recipes.tracker_keys import trackers_of, uses_tensorboard
from steps.training.config import TrainConfig
from steps.training.train_step import train_step

_SIGNS_OF_WEIGHTS = ("finetune", "exit_on_missing_checkpoint", "no_load_optim", "no_load_rng")
_CONVERSION_ADVICE = "convert it to Hugging Face's format, as Megatron Bridge does, and name that folder here"


class Recipe:
    """A parsed recipe. Parsing needs neither its data nor JAX. An attribute that the recipe leaves open is None."""

    def __init__(self, file: str, overrides: Sequence[str] = ()) -> None:
        self.settings = settings = Settings(file, overrides)
        self.tokenizer = RecipeTokenizer(settings, pairs_of(settings))
        self.model = model_of(settings, self.tokenizer.vocab_size())
        self.adapter = adapter_of(settings, self.model)
        self.batch_size = batch_size_of(settings)
        self.ramp = ramp_of(settings, self.batch_size)
        self.steps = steps_of(settings, self.batch_size, self.ramp)
        self.optimizer = optimizer_of(settings, self.batch_size, self.ramp) if self.batch_size and self.steps else None
        self.trackers = trackers_of(settings)
        self._empty_load: str | None = None
        if loaded := self._weights_in("load"):
            settings.ignore("load gives the weights", "pretrained_checkpoint")
        self.initial_weights = loaded or self._weights_in("pretrained_checkpoint")
        if not self.initial_weights:
            self._check_fresh_start()
        elif self._empty_load:
            settings.ignore("there is nothing there, so pretrained_checkpoint gives the weights", "load")
        check_data_keys(settings)
        if settings["bf16"] and settings["fp16"]:
            settings.errors.append("bf16 and fp16 are both on; turn one off")
        if not settings["fp16"]:
            settings.ignore("fp16 is off", "loss_scale")
        if settings["recompute_granularity"] != "full":
            require_choice("recompute_granularity", settings["recompute_granularity"] or "full", ["full", "selective"])
            settings.ignore("attention's scores are never kept", "recompute_granularity")
        interval = next((key.value for key in settings.keys if key.name == "exit_interval"), None)
        if isinstance(interval, int) and self.steps and interval >= self.steps:
            settings.ignore("the run ends before that", "exit_interval")
        if self.steps == 0:
            settings.errors.append(
                "the recipe trains for no step; raise train_iters, or train_samples to a global batch"
            )
        try:
            if self.optimizer:
                self.optimizer.check_config()
            if self.model:
                self._trainer(ResourceConfig()).mesh.check_model(self.model)
        except InputError as error:
            settings.errors.append(str(error))

    def describe(self) -> dict[str, Any]:
        settings, (parameters, per_token) = self.settings, sizes_of(self.settings, self.model)
        sequences = self.steps and sequences_by(self.steps, self.batch_size or 0, self.ramp)
        tokens = sequences and settings["seq_length"] and sequences * settings["seq_length"]
        return {
            "name": settings.name,
            "parameters": parameters,
            "steps": self.steps,
            "tokens": tokens,
            "flops": per_token and tokens and 3 * per_token * tokens,
            "trainable": not settings.problems("unknown", "refused", "missing"),
            "errors": settings.problems("unknown"),
            "warnings": settings.warnings,
            "keys": [vars(key) for key in settings.keys],
        }

    def for_planner(self) -> dict[str, Any]:
        """Return the fields of a `Job`, as far as the recipe gives them."""
        settings = self.settings
        if problems := settings.problems("unknown"):
            raise InputError("\n  ".join(problems))
        if self.model is None or sizes_of(settings, self.model)[0] is None:
            raise InputError(
                "\n  ".join([f"the model of {settings.name} is not known:", *settings.problems("refused", "missing")])
            )
        return {
            "shape": shape_of(settings, self.model),
            "seq_len": settings["seq_length"],
            "global_batch": self.batch_size,
            "steps": self.steps,
            "compute_bytes": 2 if settings["bf16"] or settings["fp16"] else 4,
            "vocab_multiple": settings["make_vocab_size_divisible_by"],
            "adapter_weights": self.adapter.parameters_for(self.model) if self.adapter else 0,
        }

    def to_steps(self, resources: ResourceConfig) -> list[ExecutorStep]:
        settings = self.settings
        if problems := settings.problems("unknown", "refused", "missing"):
            raise InputError("\n  ".join([f"the recipe {settings.name} cannot be trained as it stands:", *problems]))
        assert self.model and self.optimizer and self.steps and self.batch_size
        data, test_sets = data_of(settings, self.tokenizer.for_pairs())
        compute = "bfloat16" if settings["bf16"] else "float16" if settings["fp16"] else "float32"
        trainer = self._trainer(resources)
        config = TrainConfig(
            model=self.model,
            data=data,
            steps=self.steps,
            batch_size=self.batch_size,
            batch_ramp=self.ramp,
            tracker=self.trackers,
            seed=settings["seed"],
            mp=f"params=float32,compute={compute}",
            optimizer=self.optimizer,
            trainer=trainer,
            initial_weights=self.initial_weights,
            adapter=self.adapter,
            eval=EvalConfig(
                steps_per_eval=settings["eval_interval"] or self.steps, max_eval_batches=settings["eval_iters"] or 1
            ),
            resources=resources,
        )
        name, devices = "recipes/" + re.sub(r"[^\w.-]", "_", settings.name), math.prod(trainer.mesh.given.values())
        run = train_step(
            name, config, env_vars={} if resources.chips or devices == 1 else {"JAX_NUM_CPU_DEVICES": devices}
        )
        return [
            run,
            *(
                [evaluate_step(f"{name}-test", run, test_sets, max_sequences=config.eval_sequences)]
                if test_sets
                else []
            ),
        ]

    def _trainer(self, resources: ResourceConfig) -> TrainerConfig:
        """Build the trainer's config. On a CPU, simulated devices provide the tensor and expert parallel sizes."""
        settings, save_interval = self.settings, self.settings["save_interval"] or None
        tensor, expert = settings["tensor_model_parallel_size"], settings["expert_model_parallel_size"]
        # FSDP replaces the pipeline, so there are more replicas, and each may get less than a full micro-batch.
        share = (self.batch_size or 1) // max(resources.chips // (tensor or 1) or expert, 1)
        board_interval = settings["tensorboard_log_interval"] if uses_tensorboard(settings) else 0
        return TrainerConfig(
            loss_scale=(settings["loss_scale"] or "dynamic") if settings["fp16"] else None,
            log_every=math.gcd(settings["log_interval"], board_interval),
            checkpoints=CheckpointConfig(
                every_steps=save_interval, keep_every=settings["save_retain_interval"] or save_interval
            ),
            mesh=MeshConfig(tensor=tensor, expert=expert, vocab_multiple=settings["make_vocab_size_divisible_by"]),
            micro_batch_size=settings["micro_batch_size"] and math.gcd(settings["micro_batch_size"], share),
            remat=True if settings["recompute_granularity"] == "full" else None,
        )

    def _check_fresh_start(self) -> None:
        """Refuse to start from random weights if the recipe shows that it expects others.

        A recipe for pre-training may `load` from where it will `save`, which is empty until the run resumes.
        """
        settings, place = self.settings, self._empty_load
        if "pretrained_checkpoint" in settings or ("load" in settings and not place):
            return  # That key is refused or missing already.
        if settings["peft_type"]:
            settings.mark("load", "missing", "an adapter changes trained weights; pass load=FOLDER, or peft_type=null")
            return
        values = {key.name: key.value for key in settings.keys if key.key.partition(".")[0] != "experiment"}
        signs = _SIGNS_OF_WEIGHTS if place else _SIGNS_OF_WEIGHTS[:1]
        if sign := next((name for name in signs if values.get(name)), None):
            where = f"there is nothing at {place}" if place else "no weights are named"
            settings.mark("load", "missing", f"{sign} is on, and {where}; pass load=FOLDER, or {sign}=false")
        elif place and values.get("save") and os.path.normpath(place) != os.path.normpath(str(values["save"])):
            remedy = "pass load=FOLDER, or load=null to start from random weights"
            settings.mark("load", "missing", f"there is nothing at {place}, and the run saves elsewhere; {remedy}")
        elif place:
            settings.ignore("there is nothing there", "load")
            settings.warnings.append(f"load names {place}, where there is nothing, so training starts fresh")

    def _weights_in(self, name: str) -> str | None:
        if not (place := self.settings[name]):
            return None
        if is_remote(place):
            self.settings.refuse(name, "planning cannot tell what a bucket holds; copy it to a local folder")
            return None
        try:
            folders, files = store_for(place).children(normalise(place))
        except NotADirectoryError:
            folders, files = [], [place]
        if "config.json" in files:
            return place
        if "latest_checkpointed_iteration.txt" in files or any(
            re.match("iter_|release|mp_rank", each) for each in folders
        ):
            self.settings.refuse(name, f"{place} is a Megatron checkpoint; {_CONVERSION_ADVICE}")
        elif files or folders:
            self.settings.refuse(name, f"{place} is no Hugging Face model; {_CONVERSION_ADVICE}")
        elif name == "load":
            self._empty_load = place
        else:
            self.settings.mark(name, "missing", f"there is nothing at {place}")
        return None
