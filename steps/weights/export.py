"""Export a run's final weights for other programs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from executor import (
    ExecutorStep,
    IdentityConfig,
    InputError,
    runtime_field,
    this_output_path,
    unwrap_versioned_value,
)
from infra import ResourceConfig
from infra.errors import require_choice
from infra.fields import ADDED
from steps.config.model.structure import differences_in_structure
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.huggingface.model_families import to_huggingface
from steps.formats.huggingface.model_settings import export_small_files, exported_config
from steps.formats.run_result import require_result
from steps.formats.summary_file import write_summary
from steps.formats.tokens.chat_template import read_chat_format
from steps.formats.tokens.tokenizer_files import read_tokenizer
from steps.shipped import shipped_step
from steps.training.config import TrainConfig, origin_of
from steps.training.given_runs import after_searches, config_of
from steps.training.own_code.trained_model import RunModel
from steps.training.worker import adopt_credentials
from steps.weights.exported_tokenizer import write_tokenizer
from steps.weights.fetch import FetchConfig

if TYPE_CHECKING:
    from steps.core.model.sharded import ShardedModel


@dataclass(frozen=True)
class ExportConfig(IdentityConfig):
    run: Any
    ema: bool
    format: str
    output_path: str = runtime_field(default=this_output_path())
    model: RunModel = runtime_field(default=RunModel())
    # For peft, the name on the hub of the adapter's base.
    base: Mapping[str, str] = runtime_field(default_factory=dict, metadata={ADDED: {}})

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

    The "huggingface" format is what transformers loads. The "npz" format has the arrays by Stepstone's names. Both
    merge a run's adapter into its base, and the "peft" format has the adapter alone.
    `trust_code` lets the step run a block's code that somebody else's run stored.
    """
    config = config_of(run, "export_step")
    require_choice("format", format, ["huggingface", "npz", "peft"])
    own_model = config.model if config.model.has_own_block else None
    model = RunModel.of(own_model, trust_code)
    if format != "npz":
        if own_model:
            raise InputError("no Hugging Face family has a block of your own; use format='npz'")
        config.model.check_config()
        to_huggingface(config.model)  # Refuse a model that cannot be exported now, not after training.
    if ema and config.trainer.ema_beta is None:
        raise InputError(f"{run.name} keeps no moving average to export; set ema_beta, or drop ema=True")
    base = _base_for_peft(run.name, config) if format == "peft" else {}
    return shipped_step(name, _export, ExportConfig(run, ema, format, model=model, base=base), options, uses_core=True)


def _base_for_peft(name: str, config: TrainConfig) -> dict[str, str]:
    if not config.adapter:
        raise InputError(f'{name} has no adapter for format="peft"; set adapter=Lora(), or drop format=')
    config.adapter.check_config()
    if any(".experts." in matrix.name for matrix in config.adapter.matrices_in(config.model)):
        raise InputError(
            "libraries pack the adapters of routed experts in ways that disagree, so those are not exported for peft; "
            'drop format= to merge them, or train with targets=["attention.*"]'
        )
    for earlier in _back_to_base(config):
        if differing := differences_in_structure(config.model, earlier.model):
            raise InputError(
                f"peft runs an adapter with the settings of its base, which has {', '.join(differing)}, and {name} "
                "has others; drop format= to merge them"
            )
    fetch = unwrap_versioned_value(getattr(origin_of(config).weights, "config", None))
    return (
        {"base_model_name_or_path": fetch.repository, "revision": fetch.revision}
        if isinstance(fetch, FetchConfig)
        else {}
    )


def _back_to_base(config: TrainConfig) -> Iterator[TrainConfig]:
    """Yield the run's ancestors, as far as the one that is its adapter's base or that began that adapter."""
    if config.branch:
        yield (parent := config_of(config.branch.parent_step, "export_step"))
        if not config.branch.weights_only:
            yield from _back_to_base(parent)


def _save_for_peft(config: ExportConfig, model: "ShardedModel", model_type: str) -> None:
    from steps.core.inference.peft_weights import save_adapter
    from steps.core.loop.stored_weights import find_base, load_adapter

    result = require_result(config.run)
    stored = result.adapter
    assert stored
    folder, about = find_base(result, model), dict(config.base)
    if not about and stored.base_step is None:
        about = {"base_model_name_or_path": folder}
    adapter = load_adapter(result, model, average=config.ema)
    save_adapter(config.output_path, model.transformer, FAMILIES[model_type], adapter, stored.lora, about)
    base = about.get("base_model_name_or_path", f"the export of {folder.rpartition('/')[2]} at step {stored.base_step}")
    write_summary(config.output_path, [f"an adapter of rank {stored.lora.rank}, for {base}"])


def _export(config: ExportConfig) -> None:
    from steps.core.mesh.hosts import start_jax

    adopt_credentials()
    start_jax(ResourceConfig())
    from steps.core.inference.finished_model import empty_on_one_device
    from steps.core.inference.npz_weights import save_npz
    from steps.core.inference.weight_parts import open_stored
    from steps.core.model.huggingface.saving import save_weights

    model = empty_on_one_device(config.model.load(config.run))
    model_type = None
    tokenizer, begin = read_tokenizer(config.run), require_result(config.run).begin
    if config.format == "npz":
        save_npz(f"{config.output_path}/weights.npz", *open_stored(config.run, model, average=config.ema))
    else:
        about = exported_config(config.run, model.config, tokenizer, begin)
        model_type = about["model_type"]
        if config.format == "peft":
            _save_for_peft(config, model, model_type)
        else:
            shapes, open_weight = open_stored(config.run, model, average=config.ema)
            save_weights(config.output_path, model.transformer, shapes, about, open_weight)
    export_small_files(config.run, config.output_path, tokenizer, begin)
    if tokenizer and (chat := read_chat_format(config.run)):  # Older transformers look for a template only here.
        tokenizer = replace(tokenizer, settings=tokenizer.settings | {"chat_template": chat.setting})
    if tokenizer:
        write_tokenizer(tokenizer, begin, model_type, config.output_path)
