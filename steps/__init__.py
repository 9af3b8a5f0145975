"""The building blocks of experiments. Importing this loads no JAX; each step loads what it needs when it runs."""

from steps.analysis.compare import compare_step
from steps.analysis.layout_search import layout_search_step, micro_batch_search_step
from steps.analysis.magnitudes import scales_step
from steps.analysis.stored_batches import Document, StoredBatch, load_batch
from steps.analysis.stored_runs import Run, load_runs
from steps.config.adapter import Lora
from steps.config.batch_ramp import BatchRamp
from steps.config.loop_settings import CheckpointConfig, EvalConfig, TrainerConfig
from steps.config.megatron_schedule import MegatronSchedule
from steps.config.mesh import MeshConfig
from steps.config.mixture import Component, Mixture, Portion
from steps.config.model.architecture import Latent
from steps.config.model.delta_net import DeltaNet
from steps.config.model.multi_token import MultiToken
from steps.config.model.mup import Mup
from steps.config.model.positions import LinearScaling, Llama3Scaling, RelativePositions, YarnScaling
from steps.config.model.settings import ModelConfig
from steps.config.objectives import Advantages, Distillation, Dpo, Objective
from steps.config.optimizer import AdamConfig, MuonConfig, OptimizerConfig, WeightDecayRamp
from steps.config.optimizer_settings import Ramp, SkipOutliers, WeightGroup
from steps.config.sampling import Sampling
from steps.config.tracker_protocol import TrackedRun
from steps.data.answers import Answers
from steps.data.curation.decontaminate import decontaminate_step
from steps.data.curation.dedup import dedup_step
from steps.data.curation.functions import filter_step, map_step
from steps.data.nemotron import nemotron_mixture
from steps.data.small_mixtures import python_mixture, text_mixture
from steps.data.sources.source import Source
from steps.data.standard_tasks import standard_task
from steps.data.tasks import Task
from steps.data.tokens.chat import Chat
from steps.data.tokens.megatron_pairs import megatron_tokens
from steps.data.tokens.preferences import Preferences
from steps.data.tokens.samples import Samples
from steps.data.tokens.tokenize import tokenize_step
from steps.data.tokens.tokenizer_steps import bpe_step, characters_step, hub_tokenizer_step
from steps.experiment_flags import run_at_scale
from steps.inference.evaluate import evaluate_step
from steps.inference.generate import generate_step
from steps.inference.loaded_model import LoadedModel, load_model
from steps.inference.tasks.step import HarnessTask, task_step
from steps.studies.best import best_step, learning_rate_search
from steps.studies.coordinate_check import coordinate_check_step
from steps.studies.mixtures.mixture_step import mixture_step
from steps.studies.rewards.reward_step import reward_step
from steps.studies.rewards.rounds import Rounds, reward_rounds
from steps.studies.scaling.fit_step import fit_step
from steps.studies.scaling.isoflop_step import isoflop_step
from steps.studies.scaling.ladder_step import ladder_step
from steps.studies.scaling.rules import ScalingRules, scale_config
from steps.studies.sweep import grid, seeded_steps
from steps.studies.tuning.tune_step import tune_step
from steps.training.branch_step import branch_step
from steps.training.changes import with_changes
from steps.training.config import TrainConfig
from steps.training.trackers import TensorBoardConfig, WandbConfig
from steps.training.train_step import train_step
from steps.training.worker import join_gang
from steps.weights.export import export_step
from steps.weights.fetch import fetch_model_step, huggingface_config

__all__ = [
    "AdamConfig",
    "Advantages",
    "Answers",
    "BatchRamp",
    "Chat",
    "CheckpointConfig",
    "Component",
    "DeltaNet",
    "Distillation",
    "Document",
    "Dpo",
    "EvalConfig",
    "HarnessTask",
    "Latent",
    "LinearScaling",
    "Llama3Scaling",
    "LoadedModel",
    "Lora",
    "MegatronSchedule",
    "MeshConfig",
    "Mixture",
    "ModelConfig",
    "MultiToken",
    "MuonConfig",
    "Mup",
    "Objective",
    "OptimizerConfig",
    "Portion",
    "Preferences",
    "Ramp",
    "RelativePositions",
    "Rounds",
    "Run",
    "Samples",
    "Sampling",
    "ScalingRules",
    "SkipOutliers",
    "Source",
    "StoredBatch",
    "Task",
    "TensorBoardConfig",
    "TrackedRun",
    "TrainConfig",
    "TrainerConfig",
    "WandbConfig",
    "WeightDecayRamp",
    "WeightGroup",
    "YarnScaling",
    "best_step",
    "bpe_step",
    "branch_step",
    "characters_step",
    "compare_step",
    "coordinate_check_step",
    "decontaminate_step",
    "dedup_step",
    "evaluate_step",
    "export_step",
    "fetch_model_step",
    "filter_step",
    "fit_step",
    "generate_step",
    "grid",
    "hub_tokenizer_step",
    "huggingface_config",
    "isoflop_step",
    "join_gang",
    "ladder_step",
    "layout_search_step",
    "learning_rate_search",
    "load_batch",
    "load_model",
    "load_runs",
    "map_step",
    "megatron_tokens",
    "micro_batch_search_step",
    "mixture_step",
    "nemotron_mixture",
    "python_mixture",
    "reward_rounds",
    "reward_step",
    "run_at_scale",
    "scale_config",
    "scales_step",
    "seeded_steps",
    "standard_task",
    "task_step",
    "text_mixture",
    "tokenize_step",
    "train_step",
    "tune_step",
    "with_changes",
]
