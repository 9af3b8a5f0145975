"""The LoRA adapter that a FlagScale recipe describes."""

from infra.errors import require_choice
from steps.config.adapter import Lora, matches
from steps.config.model.matrices import matrices_of
from steps.config.model.settings import ModelConfig
from steps.recipes.settings import Settings

_KEYS = "target_modules", "dim", "alpha", "dropout", "dropout_position", "in_init_method", "out_init_method"
_MATRICES = {
    "linear_qkv": ("attention.query", "attention.key", "attention.value"),
    "linear_proj": ("attention.out",),
    "linear_fc1": ("feed_forward.*gate", "feed_forward.*up"),
    "linear_fc2": ("feed_forward.*down",),
    "linear_q_proj": ("attention.query",),
    "linear_q_down_proj": ("attention.query_down",),
    "linear_q_up_proj": ("attention.query_up",),
    "linear_kv_proj": (),
    "linear_kv_down_proj": ("attention.key_value_down",),
    "linear_kv_up_proj": ("attention.key_value_up",),
}


def adapter_of(settings: Settings, model: ModelConfig | None) -> Lora | None:
    if not settings["peft_type"]:
        settings.ignore("it matters only with peft_type", *(f"lora_{key}" for key in _KEYS))
        return None
    require_choice("peft_type", settings["peft_type"], ["lora"])
    require_choice("lora_dropout_position", settings["lora_dropout_position"], ["pre", "post"])
    for name, only in (("lora_in_init_method", "xavier"), ("lora_out_init_method", "zero")):
        if settings[name] != only:
            settings.refuse(name, f"Stepstone has only {only}")
    for module in settings["lora_target_modules"]:
        require_choice("each of lora_target_modules", module, _MATRICES)
    if model is None:
        return None
    # FlagScale passes over a module that the model lacks. Only latent attention has a linear_q_proj.
    lacking = "linear_qkv" if model.latent_attention else "linear_q_proj"
    wanted = {each for module in settings["lora_target_modules"] if module != lacking for each in _MATRICES[module]}
    targets = sorted(each for each in wanted if any(matches(matrix.name, each) for matrix in matrices_of(model)))
    if not targets:
        settings.errors.append("the model has none of lora_target_modules; name others")
        return None
    settings.warnings.append(
        "unlike in FlagScale, each matrix and each expert gets an adapter of its own, "
        "and all tokens of a step share one mask of lora_dropout"
    )
    adapter = Lora(
        rank=settings["lora_dim"],
        alpha=settings["lora_alpha"],
        targets=targets,
        dropout=settings["lora_dropout"],
        drops="inputs" if settings["lora_dropout_position"] == "pre" else "outputs",
        initializer="xavier",
    )
    adapter.check_config()
    return adapter
