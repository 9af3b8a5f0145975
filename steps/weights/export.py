"""Export a run's final weights for other programs."""

from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, open_file, runtime_field, this_output_path
from infra import ResourceConfig
from infra.errors import require_choice
from steps.formats.huggingface.model_families import to_huggingface
from steps.formats.huggingface.model_settings import export_small_files, exported_config
from steps.formats.run_result import require_result
from steps.formats.tokens.chat_template import read_chat_format
from steps.formats.tokens.tokenizer_files import read_tokenizer
from steps.shipped import shipped_step
from steps.training.given_runs import after_searches, config_of
from steps.training.own_code.trained_model import RunModel
from steps.training.worker import adopt_credentials
from steps.weights.exported_tokenizer import write_tokenizer


@dataclass(frozen=True)
class ExportConfig(IdentityConfig):
    run: Any
    ema: bool
    format: str
    output_path: str = runtime_field(default=this_output_path())
    model: RunModel = runtime_field(default=RunModel())

    def reads_checkpoints_of(self) -> list[str]:
        return [self.run]


@after_searches
def export_step(
    name: str,
    run: ExecutorStep,
    *,
    ema: bool = False,
    format: str = "huggingface",
    trust_code: bool = False,
    **options: Any,
) -> ExecutorStep:
    """Make a step that exports a run's final weights in float32, or with `ema` their moving average.

    The "huggingface" format is what transformers loads. The "npz" format has the arrays by Stepstone's names.
    `trust_code` lets the step run a block's code that somebody else's run stored.
    """
    config = config_of(run, "export_step")
    require_choice("format", format, ["huggingface", "npz"])
    own_model = config.model if config.model.has_own_block else None
    model = RunModel.of(own_model, trust_code)
    if format == "huggingface":
        if own_model:
            raise InputError("no Hugging Face family has a block of your own; use format='npz'")
        config.model.check_config()
        to_huggingface(config.model)  # Refuse a model that cannot be exported now, not after training.
    if ema and config.trainer.ema_beta is None:
        raise InputError(f"{run.name} keeps no moving average to export; set ema_beta, or drop ema=True")
    return shipped_step(name, _export, ExportConfig(run, ema, format, model=model), options)


def _export(config: ExportConfig) -> None:
    from steps.core.mesh.hosts import start_jax

    adopt_credentials()
    start_jax(ResourceConfig())
    import numpy as np

    from steps.core.axes import by_name
    from steps.core.inference.finished_model import model_on_one_device
    from steps.core.model.huggingface_weights import save_weights

    model = model_on_one_device(config.run, average=config.ema, config=config.model.load(config.run))
    model_type = None
    tokenizer, begin = read_tokenizer(config.run), require_result(config.run).begin
    if config.format == "npz":
        with open_file(f"{config.output_path}/weights.npz", "wb") as file:
            np.savez(file, **by_name(model.weights))
    else:
        about = exported_config(config.run, model.config, tokenizer, begin)
        save_weights(config.output_path, model.transformer, model.weights, about)
        model_type = about["model_type"]
    export_small_files(config.run, config.output_path, tokenizer, begin)
    if tokenizer and (chat := read_chat_format(config.run)):  # Older transformers look for a template only here.
        tokenizer = replace(tokenizer, settings=tokenizer.settings | {"chat_template": chat.setting})
    if tokenizer:
        write_tokenizer(tokenizer, begin, model_type, config.output_path)
