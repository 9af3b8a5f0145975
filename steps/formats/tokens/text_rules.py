"""Compare how a model's text was encoded with how a run's data is encoded."""

from collections.abc import Iterator

from infra import InputError
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.tokenizer_files import TokenizerFiles, read_tokenizer


def check_vocabulary(folder: str, ids: int, vocab_size: int) -> None:
    """Check that a model has a row for each id that the token cache in `folder` can hold.

    A tokenizer may end in special tokens that its model lacks, as Gemma 3's does. No document is encoded as those.
    """
    if ids > vocab_size and not _has_only_special_tokens_from(vocab_size, folder):
        raise InputError(
            f"{folder} has {ids:,} token ids, and the model {vocab_size:,}; raise vocab_size, "
            "or use the tokenizer that the starting weights were trained with"
        )


def _has_only_special_tokens_from(first: int, folder: str) -> bool:
    tokenizer, description = read_tokenizer(folder), read_description(folder)
    if not tokenizer or not description or not all(each.file for each in description.stretches):
        return False  # The ids of a Megatron pair were made by other rules.
    vocabulary, model = description.vocabulary, tokenizer.pipeline["model"]
    written = {vocabulary.separator, *vocabulary.begin, model.get("unk_id"), tokenizer.ids.get(model.get("unk_token"))}
    beyond = {index: token for index, token in tokenizer.tokens.items() if index >= first}
    return written.isdisjoint(beyond) and tokenizer.special_tokens.issuperset(beyond.values())


def why_ids_conflict(model: TokenizerFiles, data: TokenizerFiles) -> str | None:
    """Return an error message if an id would change its meaning. Added tokens may be renamed, and new ones added."""
    for token, index in model.ids.items():
        found = data.ids.get(token)
        if found != index and not (found is None and token in model.added_tokens):
            there = "has no id" if found is None else f"is id {found:,}"
            return (
                f"the data has another tokenizer than the weights in {model.folder}: {token!r} is id {index:,} there, "
                f"and {there} in the data; tokenize it with tokenizer= set to those weights"
            )
    return None


def differences_in_splitting(model: TokenizerFiles, data: TokenizerFiles) -> Iterator[str]:
    """Warn if two tokenizers with the same ids would cut a text into different tokens."""
    parts = [part for part in ("normalizer", "pre_tokenizer") if model.pipeline.get(part) != data.pipeline.get(part)]
    if model.merges != data.merges[: len(model.merges)]:
        parts.append("merges")
    if parts:
        yield (
            f"the data's tokenizer differs from that of its starting weights in {' and '.join(parts)}, "
            "so it may split text differently; tokenize with tokenizer= set to those weights"
        )


def why_begin_token_is_lost(model_begins: bool | None, data_begins: bool | None) -> str | None:
    """Return an error message if training would drop the begin token. None stands for what is not known."""
    if model_begins and data_begins is False:
        return (
            "its starting weights expect a begin token, and its data has none; tokenize with begin_token=True, or to "
            "train without it set drops_begin_token=True in the Mixture or the recipe"
        )
    return None


def differences_in_beginning(model_begins: bool, data_begins: bool) -> Iterator[str]:
    if data_begins and not model_begins:
        yield "its data has a begin token, and its starting weights expect none; tokenize without begin_token=True"


def expects_begin_token(tokenizer: TokenizerFiles) -> bool:
    """A begin token that is also the separator stands between the documents of every cache."""
    return bool(tokenizer.leading_ids) and tokenizer.separator not in tokenizer.leading_ids
