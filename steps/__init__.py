"""What experiments are made of. Importing this loads no JAX; each step loads what it needs when it runs."""

from steps.branch import branch_step
from steps.changes import with_changes
from steps.compare import compare_step
from steps.core.config import CheckpointConfig, EvalConfig, TrainConfig, TrainerConfig
from steps.core.layout import MeshConfig
from steps.core.megatron_schedule import MegatronSchedule
from steps.core.mixture import Component, Mixture, Portion
from steps.core.optimizer import AdamConfig, OptimizerConfig
from steps.core.tracking import TrackedRun
from steps.data.megatron import megatron_tokens
from steps.data.mixtures import python_mixture, text_mixture
from steps.data.nemotron import nemotron_mixture
from steps.data.source import Source
from steps.data.tokenize import tokenize_step
from steps.data.tokenizer import bpe_step, characters_step, hub_tokenizer_step
from steps.evaluate import evaluate_step
from steps.export import export_step
from steps.huggingface import fetch_model_step
from steps.model_config import Llama3Scaling, ModelConfig, RelativePositions
from steps.planning import layout_search_step, micro_batch_search_step
from steps.scale import run_at_scale
from steps.scales import scales_step
from steps.sweep import best_step, grid, learning_rate_search, seeded_steps
from steps.trackers import TensorBoardConfig, WandbConfig
from steps.train import join_gang, train_step

__all__ = [
    "AdamConfig",
    "CheckpointConfig",
    "Component",
    "EvalConfig",
    "Llama3Scaling",
    "MegatronSchedule",
    "MeshConfig",
    "Mixture",
    "ModelConfig",
    "OptimizerConfig",
    "Portion",
    "RelativePositions",
    "Source",
    "TensorBoardConfig",
    "TrackedRun",
    "TrainConfig",
    "TrainerConfig",
    "WandbConfig",
    "best_step",
    "bpe_step",
    "branch_step",
    "characters_step",
    "compare_step",
    "evaluate_step",
    "export_step",
    "fetch_model_step",
    "grid",
    "hub_tokenizer_step",
    "join_gang",
    "layout_search_step",
    "learning_rate_search",
    "megatron_tokens",
    "micro_batch_search_step",
    "nemotron_mixture",
    "python_mixture",
    "run_at_scale",
    "scales_step",
    "seeded_steps",
    "text_mixture",
    "tokenize_step",
    "train_step",
    "with_changes",
]
