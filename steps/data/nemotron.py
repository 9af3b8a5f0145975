"""Nemotron-CC, StarCoderData and Proof-Pile-2, validated on Paloma. Revisions and folder names are from Marin."""

from typing import Any

from steps.config.mixture import Component, Mixture
from steps.data.sources.source import Source
from steps.data.tokens.tokenize import tokenize_step
from steps.data.tokens.tokenizer_steps import hub_tokenizer_step

_COMMON_CRAWL = "https://data.commoncrawl.org"
_LLAMA_3 = "meta-llama/Llama-3.1-8B", "d04e592bb4f6aa9cfee91e2e20afa771667e1d4b"
_STARCODER = Source("hf://datasets/bigcode/starcoderdata@9fc30b5/**/*.parquet", text_field="content")
_PROOF_PILE = Source("hf://datasets/EleutherAI/proof-pile-2@901a927/*/train/*.jsonl.zst")
_PALOMA = "hf://datasets/allenai/paloma@65cd6fc/{}/val/val*.jsonl.gz"

# Each entry is a source, its weight, and its cap in billions of tokens. The caps suffice for a run of 16 billion.
# They are not computed from the weights, so that changing a weight fetches nothing.
_TRAINING: dict[str, tuple[str | Source, float, float]] = {
    "nemotron-cc/high-actual": ("quality=high/kind=actual", 0.91351, 1.5),
    "nemotron-cc/high-synthetic": ("quality=high/kind=synthetic", 2.72, 4),
    "nemotron-cc/medium-high": ("quality=medium-high", 0.82471, 1.5),
    "nemotron-cc/medium": ("quality=medium", 3.38, 5),
    "nemotron-cc/medium-low": ("quality=medium-low", 1.54, 2.5),
    "nemotron-cc/low-actual": ("quality=low/kind=actual", 0.70123, 1.25),
    "nemotron-cc/low-synthetic": ("quality=low/kind=synthetic", 0.62771, 1),
    "starcoderdata": (_STARCODER, 0.25, 0.5),
    "proof-pile-2": (_PROOF_PILE, 0.055, 0.25),
}
PALOMA_SUBSETS = """
    4chan_meta_sep c4_100_domains c4_en dolma-v1_5 dolma_100_programing_languages dolma_100_subreddits falcon-refinedweb
    gab m2d2_s2orc_unsplit m2d2_wikipedia_unsplit manosphere_meta_sep mc4 ptb redpajama twitterAAE_HELM_fixed
    wikitext_103
""".split()  # noqa: SIM905


def nemotron_mixture(*, tokenizer: Any = None, scale: float = 1, mirror: str = _COMMON_CRAWL) -> Mixture:
    """Return a mixture of Nemotron-CC, StarCoderData and Proof-Pile-2, with Paloma as its held-out sets.

    The default tokenizer is that of Llama 3. `scale` multiplies the number of tokens that is taken from each source.
    """
    tokenizer = tokenizer or hub_tokenizer_step(_LLAMA_3[0], revision=_LLAMA_3[1])
    root, components = f"{mirror}/contrib/Nemotron/Nemotron-CC/data-jsonl", {}
    for name, (source, weight, billions) in _TRAINING.items():
        if isinstance(source, str):
            source = Source(f"{root}/{source}/**", revision="v1", listing=f"{root}.paths.gz")
        tokens = tokenize_step(f"tokens/{name}", source, tokenizer=tokenizer, max_tokens=round(billions * 1e9 * scale))
        components[name] = Component(tokens=tokens, weight=weight)
    validation = {
        f"paloma/{subset}": tokenize_step(f"tokens/paloma/{subset}", _PALOMA.format(subset), tokenizer=tokenizer)
        for subset in PALOMA_SUBSETS
    }
    return Mixture(components=components, validation=validation)
