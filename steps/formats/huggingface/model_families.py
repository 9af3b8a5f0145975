"""Convert between Hugging Face's config.json and `ModelConfig`, by the records in `family_records`."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

from infra import InputError
from infra.errors import require_int, require_number
from steps.config.model.mup import attention_scale_of
from steps.config.model.positions import LinearScaling, Llama3Scaling, YarnScaling
from steps.config.model.settings import ModelConfig
from steps.config.model.structure import changeable_fields, differences_in_structure
from steps.formats.huggingface.config_keys import check_keys
from steps.formats.huggingface.family import Family, Keys
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.tokens.tokenizer_files import read_json

_SCALINGS: dict[str, Any] = {"llama3": Llama3Scaling, "linear": LinearScaling, "yarn": YarnScaling}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FRACTION = "partial_rotary_factor"
_LOADABLE = [name for name, family in FAMILIES.items() if family.class_name]
_FLOATS = (float, float | None)
_REQUIRED_SIZES = [field.name for field in fields(ModelConfig) if field.default is MISSING]


def read_config(folder: str) -> ModelConfig:
    """Return the model that `folder/config.json` describes, for scoring and sampling."""
    with _config_in(folder) as given:
        return _fully_read(given)


def read_training_config(folder: str, changes: Keys, ignored: Collection[str]) -> ModelConfig:
    """Return the model with its dropout and its router's losses, and then with the user's `changes`."""
    with _config_in(folder) as given:
        config, family = _fully_read(given, ignored), FAMILIES[given["model_type"]]
        stated = {key: given[key] for key in family.training_defaults if given.get(key) is not None}
        keys = family.training_defaults | stated
        for key, value in _lacking_in_training(keys, config, changes):
            if key not in ignored:
                raise InputError(
                    f"Stepstone cannot train with {key}={keys[key]!r}, only with {value!r}; "
                    f"to train so, pass ignore=[{key!r}]"
                )
        return replace(config, **_read_training(keys, config) | changes)


def read_family_and_config(folder: str) -> tuple[Family, ModelConfig]:
    """Unknown keys pass here, since this serves a caller who has a `ModelConfig` already."""
    with _config_in(folder) as given:
        config = from_huggingface(given)
        return FAMILIES[given["model_type"]], config


@contextlib.contextmanager
def _config_in(folder: str) -> Iterator[Keys]:
    """Give the keys of a folder's config.json, and name that file in any error."""
    if (given := read_json(url := f"{folder}/config.json")) is None:
        raise InputError(f"{folder} has no config.json; name a Hugging Face model or a finished run")
    try:
        yield given
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{url} is not a model's config: {error}") from None


def _fully_read(given: Keys, ignored: Collection[str] = ()) -> ModelConfig:
    if given.get("model_type") in _LOADABLE:
        check_keys(FAMILIES[given["model_type"]], given, ignored)
    return from_huggingface(given)


def check_weights_suit(folder: str, config: ModelConfig) -> Family:
    """Check that the Hugging Face model in `folder` is the one that `config` describes, and return its family."""
    family, stored = read_family_and_config(folder)
    if not config.sliding_window and (stored.sliding_window or 0) >= stored.max_seq_len:  # It hides nothing.
        stored = replace(stored, sliding_window=None, window_pattern="L")
    if differing := differences_in_structure(config, stored, *changeable_fields(config)):
        raise InputError(
            f"the weights in {folder} are of a different model; set {', '.join(differing)}, or use huggingface_config"
        )
    return family


def from_huggingface(given: Keys) -> ModelConfig:
    """Return the model that computes exactly what the config describes, or refuse."""
    if (name := given.get("model_type")) not in _LOADABLE:
        raise InputError(f"model_type {name!r} is not supported; these are: {', '.join(_LOADABLE)}")
    if unsupported := list(_unsupported_features(FAMILIES[name], FAMILIES[name].defaults | given)):
        raise InputError(f"Stepstone's model cannot represent {' or '.join(unsupported)}")
    config = _read(FAMILIES[name], given)
    config.check_config()
    return config


def nearest_model(given: Keys) -> ModelConfig:
    """Return a model of the same size, for the planner. A config with no `model_type` is taken for a Llama's."""
    if inner := given.get("text_config"):
        outer = given.get("model_type")
        given = {"model_type": f"{outer}_text" if f"{outer}_text" in FAMILIES else outer} | inner
    beyond_llama = [key for key in given if any(word in key for word in ("expert", "moe", "lora"))]
    if (name := given.get("model_type", None if beyond_llama else "llama")) not in FAMILIES:
        raise InputError(
            f"the planner does not know model_type {name!r}; it knows {', '.join(FAMILIES)}, "
            "and any model that you write as a ModelConfig"
        )
    check_keys(FAMILIES[name], given, ignored=["attention_bias", "mlp_bias", "auto_map"])
    config = _read(FAMILIES[name], given)
    config.check_config()
    has_biases = name == "llama" and given.get("attention_bias") and given.get("mlp_bias")
    return replace(config, bias=True, qkv_bias=True, output_bias=False) if has_biases else config


def to_huggingface(config: ModelConfig, preferred: str | None = None) -> Keys:
    """Return the config.json of a family that reads back as `config`. So an option that no record has is refused."""
    config, misses = replace(config, attention_scale=attention_scale_of(config), mup=None), {}
    for name in sorted(_LOADABLE, key=lambda name: name != preferred):
        written = _write(name, config)
        misses[name] = differences_in_structure(_read(FAMILIES[name], written), config)
        misses[name] += FAMILIES[name].lacks(config)
        if not misses[name]:
            return written
    nearest = min(misses, key=lambda name: len(misses[name]))
    raise InputError(
        f"no Hugging Face family has this model: the nearest, {nearest}, cannot have {', '.join(misses[nearest])}; "
        "use format='npz'"
    )


def _read(family: Family, given: Keys) -> ModelConfig:
    given = family.defaults | given
    try:
        values = {ours: given[theirs] for theirs, ours in family.keys.items()}
        for theirs, ours in family.keys.items():
            if ours in _REQUIRED_SIZES and theirs != "n_inner":
                require_int(theirs, given[theirs])
        values["tie_embeddings"] = bool(values["tie_embeddings"])
        usual_activation = next(iter(family.activations.values()))
        values["activation"] = family.activations.get(given[family.activation_key], usual_activation)
        rope = _read_rope(given) if "rope_theta" in family.defaults else {}
        if _FRACTION in family.defaults:
            rope["rope_fraction"] = float((given | _rope_keys(given)[0])[_FRACTION])
        return ModelConfig(**values | family.fixed | rope | family.read(given))
    except KeyError as error:
        raise InputError(f"the key {error.args[0]} is missing; add it") from None


def _write(name: str, config: ModelConfig) -> Keys:
    family, resolved = FAMILIES[name], {"num_kv_heads": config.kv_heads, "head_dim": config.head_size}
    activations = [theirs for theirs, ours in family.activations.items() if ours == config.activation]
    written: Keys = {
        "architectures": [family.class_name],
        "model_type": name,
        **{theirs: resolved.get(ours, getattr(config, ours)) for theirs, ours in family.keys.items()},
        family.activation_key: [*activations, *family.activations][0],
    }
    floats = {theirs for theirs, ours in family.keys.items() if ModelConfig.__annotations__[ours] in _FLOATS}
    written |= {key: float(written[key]) for key in floats if written[key] is not None}  # transformers checks types.
    if _FRACTION in family.defaults:
        written[_FRACTION] = float(config.rope_fraction)
    written |= _write_training(family, config)
    return written | (_write_rope(config) if "rope_theta" in family.defaults else {}) | family.write(config)


def _read_training(keys: Keys, config: ModelConfig) -> Keys:
    for key in keys.keys() - {"seq_aux"}:
        require_number(key, keys[key])
    values = {"attention_dropout": float(keys["attn_pdrop" if "attn_pdrop" in keys else "attention_dropout"])}
    if config.num_experts:
        weight = keys.get("aux_loss_alpha", 0) + keys.get("router_aux_loss_coef", 0) * _balance_factor(config)
        values |= {"balance_loss_weight": round(float(weight), 15), "router_z_loss_weight": 0.0}
    return values


def _write_training(family: Family, config: ModelConfig) -> Keys:
    values = {"attention_dropout": float(config.attention_dropout)}
    if config.num_experts:
        values["router_aux_loss_coef"] = round(config.balance_loss_weight / _balance_factor(config), 12)
        values["aux_loss_alpha"] = float(config.balance_loss_weight)
    return {key: value for key, value in values.items() if key in family.training_defaults}


def _balance_factor(config: ModelConfig) -> float:
    """Return the ratio of transformers' balance loss to ours.

    Theirs is a mean over layers, and is k for even routing to k experts. Ours is a sum over layers, of 1 for each.
    """
    layers = sum(bool(config.at_layer(layer).num_experts) for layer in range(config.num_layers))
    return config.num_experts_per_token / max(layers, 1)


def _lacking_in_training(keys: Keys, config: ModelConfig, changes: Keys) -> Iterator[tuple[str, Any]]:
    """Yield each key that training cannot follow and that the `changes` leave open, with the value that it can."""
    if keys.get("router_jitter_noise"):
        yield "router_jitter_noise", 0.0
    if keys.get("embd_pdrop", config.dropout) != config.dropout and "dropout" not in changes:
        yield "embd_pdrop", config.dropout
    if keys.get("aux_loss_alpha") and not keys["seq_aux"] and "balance_loss_weight" not in changes:
        yield "seq_aux", True


def _rope_keys(given: Keys) -> tuple[Keys, str]:
    """Return the RoPE settings of the global layers, from the keys of transformers 4 or 5, and the type of scaling."""
    newer = given.get("rope_parameters") or {}
    if "sliding_attention" in newer or "full_attention" in newer:
        rope = (newer.get("full_attention") or {}) | (given.get("rope_scaling") or {})
    else:  # As in transformers, the older key replaces the newer, and a length outside them has the last word.
        rope = dict(given.get("rope_scaling") or newer)
        if given.get(_ORIGINAL_LENGTH) and "rope_local_base_freq" not in given:
            rope[_ORIGINAL_LENGTH] = given[_ORIGINAL_LENGTH]
    return rope, rope.get("rope_type") or rope.get("type") or "default"


def _read_rope(given: Keys) -> Keys:
    (rope, kind), scaling = _rope_keys(given), None
    if cls := _SCALINGS.get(kind):
        rope = {_ORIGINAL_LENGTH: given["max_position_embeddings"]} | rope
        if kind == "yarn" and rope["factor"] is None:  # transformers then takes the ratio of the two lengths.
            rope["factor"] = given["max_position_embeddings"] / rope[_ORIGINAL_LENGTH]
        values: Keys = {"factor": float(rope["factor"])}
        for field in fields(cls):
            if field.name == "original_max_seq_len":
                values[field.name] = rope[_ORIGINAL_LENGTH]
            elif rope.get(field.name) is not None:
                values[field.name] = float(rope[field.name])
        scaling = cls(**values)
    return {"rope_theta": float(rope.get("rope_theta") or given["rope_theta"]), "rope_scaling": scaling}


def _write_rope(config: ModelConfig) -> Keys:
    """Write the older keys, which both transformers 4 and 5 read."""
    scaling: Keys | None = None
    if config.rope_scaling:
        scaling = {"rope_type": next(name for name, cls in _SCALINGS.items() if isinstance(config.rope_scaling, cls))}
        for name, value in asdict(config.rope_scaling).items():
            if name == "original_max_seq_len":
                scaling[_ORIGINAL_LENGTH] = value
            elif value is not None:
                scaling[name] = float(value)
    return {"rope_theta": float(config.rope_theta), "rope_scaling": scaling}


def _unsupported_features(family: Family, given: Keys) -> Iterator[str]:
    rope, kind = _rope_keys(given)
    if (activation := given[family.activation_key]) not in family.activations:
        yield f"the activation {activation!r} ({family.activation_key})"
    if kind not in ("default", *_SCALINGS):
        yield f"RoPE scaling of type {kind!r} (rope_scaling)"
    if rope.get("truncate") is False:
        yield "YaRN without rounded bounds (truncate)"
    if _FRACTION not in family.defaults and (given | rope).get(_FRACTION) not in (None, 1):
        yield "partial RoPE in this family (partial_rotary_factor)"
    if given.get("quantization_config"):
        yield "quantized weights (quantization_config)"
    for key, value in family.only.items():
        if given.get(key) not in (None, value):
            yield f"{key}={given[key]!r}"
