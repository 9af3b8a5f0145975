"""The small steps of a search for a mixture: its limits, its proposal and its findings."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from executor import IdentityConfig, InputError, runtime_field, this_output_path
from infra.table import columns
from infra.units import format_count
from steps.config.run_length import Windowing
from steps.studies.figures import Figure, dots, figure_of, line
from steps.studies.outputs import write_figures, write_findings
from steps.training.checks.epochs import tokens_in_epoch

LIMITS_FILE, PROPOSAL_FILE = "limits.json", "proposal.json"
_WEAK_FIT = 0.7  # Below this rank correlation, the law says little.


@dataclass(frozen=True)
class LimitsConfig(IdentityConfig):
    sources: Mapping[str, Any]
    windowing: Windowing
    tokens: int
    max_epochs: Mapping[str, float]
    read_before: Mapping[str, int]  # By the parent of a branch.
    output_path: str = runtime_field(default=this_output_path())


@dataclass(frozen=True)
class ProposalConfig(IdentityConfig):
    weights: list[Mapping[str, float]]
    scores: list[float]
    sign: int  # The factor that makes a score one of which lower is better.
    most: Mapping[str, float]
    output_path: str = runtime_field(default=this_output_path())


@dataclass(frozen=True)
class MixtureConfig(IdentityConfig):
    findings: Mapping[str, Any]
    output_path: str = runtime_field(default=this_output_path())


def find_limits(config: LimitsConfig) -> None:
    """Write the size of each source, and the largest share that keeps it within its epochs."""
    sizes = {name: tokens_in_epoch(tokens, config.windowing) or 0 for name, tokens in config.sources.items()}
    supply = {name: config.max_epochs.get(name, math.inf) * size if size else 0 for name, size in sizes.items()}
    supply = {name: max(each - config.read_before.get(name, 0), 0) for name, each in supply.items()}
    if (total := sum(supply.values())) < config.tokens:
        raise InputError(
            f"within their max_epochs the sources give {format_count(round(total))} tokens, and the run is to read "
            f"{format_count(config.tokens)}; add text, raise max_epochs, or lower tokens="
        )
    most = {name: min(each / config.tokens, 1.0) for name, each in supply.items()}
    write_findings(config.output_path, LIMITS_FILE, {"sizes": sizes, "most": most, "read_before": config.read_before})


def propose_mixture(config: ProposalConfig) -> None:
    import numpy as np

    from steps.studies.mixtures.law import MixtureLaw

    names = sorted(config.most)
    rows = np.array([[weights[name] for name in names] for weights in config.weights])
    law = MixtureLaw(rows, config.sign * np.array(config.scores))
    best = law.best(np.array([config.most[name] for name in names]))
    proposal = {
        "weights": {
            name: float(f"{share:.4g}") * (share > 1e-6) for name, share in zip(names, best.tolist(), strict=True)
        },
        "predicted": config.sign * float(law.predict(best[None])[0]),
        "left_out": (config.sign * law.left_out).tolist(),
        "fit": law.quality(),
    }
    write_findings(config.output_path, PROPOSAL_FILE, proposal)


def write_mixture(config: MixtureConfig) -> None:
    found = dict(config.findings)
    write_findings(config.output_path, "mixture.json", found | {"headline": [_conclusion(found)]})
    write_figures(config.output_path, {"mixture": _figure(found)})


def summarise_mixture(found: dict[str, Any]) -> list[str]:
    rows = [("source", "given", "proposed", "its epochs", "")]
    for name, share in found["proposed"]["weights"].items():
        mark = "at its limit" if name in found["at_limit"] else ""
        rows.append(
            (name, f"{found['given']['weights'][name]:.2%}", f"{share:.2%}", f"{found['epochs'][name]:.2g}", mark)
        )
    return [
        *columns(rows),
        f"The epochs are those of a run of {format_count(found['tokens'])} tokens.",
        describe_quality(found["fit"]),
        _conclusion(found),
    ]


def describe_quality(fit: dict[str, Any]) -> str:
    return (
        f"Predicting each of {fit['runs']:,} runs from the others, the law is off by {fit['error']:.4f}, "
        f"and has a rank correlation of {fit['rank_correlation']:.3f}."
    )


def fit_warnings(fit: dict[str, Any]) -> list[str]:
    is_weak = fit["rank_correlation"] < _WEAK_FIT
    return ["the law predicts its runs poorly, so its best mixture is a guess; use more or longer runs"] * is_weak


def _conclusion(found: dict[str, Any]) -> str:
    proposed, given = (_format_score(found[role]["score"]) for role in ("proposed", "given"))
    scores = (
        f"on one new seed its {found['metric']} is {proposed}, where the law said "
        f"{found['proposed']['predicted']:.4f} and the given weights reach {given}"
    )
    if found["chosen"] == "given":
        return f"The proposed mixture is not confirmed, so the given weights stay: {scores}."
    if found["is_confirmed"]:
        return f"The proposed mixture is confirmed: {scores}."
    if not found["given"]["is_allowed"]:
        return f"The proposed mixture is chosen, since the given weights break an epoch limit: {scores}."
    return f"The proposed mixture is chosen, but its lead may be noise: {scores}."


def _format_score(score: float | None) -> str:
    return "none (diverged)" if score is None else f"{score:.4f}"


def _figure(found: dict[str, Any]) -> Figure:
    proxies, metric = found["proxies"], html.escape(found["metric"])
    measured = [each["score"] for each in proxies]
    texts = [
        "<br>".join(f"{html.escape(name)} {share:.1%}" for name, share in each["weights"].items()) for each in proxies
    ]
    ends = [min(measured), max(measured)]
    traces = [
        line(ends, ends, 0, name="a perfect fit"),
        dots([each["predicted"] for each in proxies], measured, 1, name="proxy runs", text=texts),
        dots([found["proposed"]["predicted"]], [found["proposed"]["score"]], 2, "star", 14, name="proposed"),
    ]
    title = "The mixture's law against the runs"
    return figure_of(title, f"{metric}, predicted from the other runs", f"measured {metric}", traces, x_type="linear")
