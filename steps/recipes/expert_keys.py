"""The experts that a recipe describes."""

import ast
from typing import Any

from infra import InputError
from infra.errors import require_choice
from steps.config.model.architecture import is_routed
from steps.recipes.known_keys import HONOURED, UNSUPPORTED
from steps.recipes.settings import Settings

_MOST_LAYERS = 10_000


def experts_of(settings: Settings, dense_width: int) -> dict[str, Any]:
    """Return the fields of a `ModelConfig` for its feed-forward layers."""
    if not settings["num_experts"]:
        settings.ignore(
            "there is no num_experts", *(name for name in (*HONOURED, *UNSUPPORTED) if name.startswith("moe_"))
        )
        return {"intermediate_dim": dense_width}
    width, layers = settings["moe_ffn_hidden_size"] or dense_width, _routed_layers(settings)
    widths = (
        {"intermediate_dim": dense_width, "expert_intermediate_dim": width} if layers else {"intermediate_dim": width}
    )
    sizes = {
        "num_experts": settings["num_experts"],
        "num_experts_per_token": settings["moe_router_topk"],
        "shared_expert_intermediate_dim": settings["moe_shared_expert_intermediate_size"] or 0,
    }
    return sizes | widths | layers | _scores(settings) | _groups(settings) | _losses(settings)


def _scores(settings: Settings) -> dict[str, Any]:
    require_choice("moe_router_score_function", kind := settings["moe_router_score_function"], ["softmax", "sigmoid"])
    is_single, has_bias = settings["moe_router_topk"] == 1, settings["moe_router_enable_expert_bias"]
    renormalizes = not is_single if kind == "sigmoid" else not settings["moe_router_pre_softmax"]
    if kind == "sigmoid":
        settings.ignore("the scores are sigmoids", "moe_router_pre_softmax")
    elif has_bias:
        settings.errors.append("moe_router_enable_expert_bias needs moe_router_score_function=sigmoid; pass that")
    if is_single and renormalizes:
        remedy = "use 2 or more, or moe_router_pre_softmax"
        settings.refuse("moe_router_topk", f"a softmax over one expert gives the router no gradient; {remedy}")
    if not has_bias:
        settings.ignore("moe_router_enable_expert_bias is off", "moe_router_bias_update_rate")
    return {
        "router_scores": kind,
        "renormalize_routing": renormalizes,
        "routed_scale": settings["moe_router_topk_scaling_factor"] or 1.0,
        "balance_bias_rate": settings["moe_router_bias_update_rate"] if has_bias else None,
    }


def _groups(settings: Settings) -> dict[str, Any]:
    groups, chosen = settings["moe_router_num_groups"], settings["moe_router_group_topk"]
    if not chosen or chosen == groups:
        settings.ignore("every expert can be chosen", "moe_router_num_groups", "moe_router_group_topk")
        return {}
    ranks_logits = settings["moe_router_score_function"] == "softmax" and not settings["moe_router_pre_softmax"]
    if ranks_logits or settings["moe_router_topk"] // chosen != 2:
        rule = "a group counts by its two best scores, as in Megatron if moe_router_topk is twice this"
        settings.refuse("moe_router_group_topk", f"{rule} and the scores are sigmoids")
        return {}
    return (
        {"num_expert_groups": groups, "num_groups_per_token": chosen} if settings.need("moe_router_num_groups") else {}
    )


def _losses(settings: Settings) -> dict[str, float]:
    balancing = settings["moe_router_load_balancing_type"]
    if balancing not in ("aux_loss", "seq_aux_loss", "none"):
        settings.refuse("moe_router_load_balancing_type", f"{balancing} is not aux_loss, seq_aux_loss or none")
    elif balancing == "none":
        settings.ignore("moe_router_load_balancing_type is none", "moe_aux_loss_coeff")
    elif balancing == "aux_loss" and settings["moe_aux_loss_coeff"] and settings["micro_batch_size"] != 1:
        settings.warnings.append("the balance loss is taken per sequence, as Megatron's is only at micro_batch_size 1")
    return {
        "balance_loss_weight": 0.0 if balancing == "none" else settings["moe_aux_loss_coeff"],
        "router_z_loss_weight": settings["moe_z_loss_coeff"],
    }


def _routed_layers(settings: Settings) -> dict[str, int]:
    """Return the fields that say which layers have experts, or none if all have."""
    words, layers = settings["moe_layer_freq"], settings["num_layers"]
    text = f"[{','.join(words)}]" if len(words) > 1 and all(map(str.isdigit, words)) else " ".join(words)
    try:
        given = _evaluate(ast.parse(text, mode="eval").body)
        pattern = [layer % given == 0 for layer in range(layers)] if isinstance(given, int) else list(map(bool, given))
    except (SyntaxError, TypeError, ValueError, ZeroDivisionError):
        raise InputError(f'moe_layer_freq must be a number or a list, such as "[0]+[1]*3", not {text!r}') from None
    if len(pattern) != layers:
        settings.errors.append(f"moe_layer_freq lists {len(pattern)} layers, and num_layers is {layers}; change one")
    elif not all(pattern):
        dense = pattern.index(True) if any(pattern) else 0
        for every in range(1, layers + 1):
            if pattern == [is_routed(layer, dense, every) for layer in range(layers)]:
                return {"num_dense_layers": dense, "experts_every": every}
        settings.refuse("moe_layer_freq", "after some dense layers, the last of each n layers may have experts")
    return {}


def _evaluate(node: ast.expr) -> Any:
    """Evaluate sums and multiples of lists. Megatron passes this text to `eval`."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _evaluate(node.left), _evaluate(node.right)
    if isinstance(node.op, ast.Add):
        return left + right
    sizes = [len(each) if isinstance(each, list) else each for each in (left, right)]
    if not isinstance(node.op, ast.Mult) or sizes[0] * sizes[1] > _MOST_LAYERS:
        raise ValueError
    return left * right
