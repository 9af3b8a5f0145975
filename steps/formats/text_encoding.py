"""Turn text into ids and back. Token caches, `eval` and `sample` all do it here, so they cannot disagree."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infra import InputError
from steps.formats.run_result import read_result
from steps.formats.tokens.tokenizer_files import TokenizerFiles, require_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNSPELLABLE = "\U0010ffff\0stepstone\0\U0010fffe"


class TextEncoder:
    """A tokenizer, and the ids with which a document begins. Text that spells a special token stays text."""

    def __init__(self, files: TokenizerFiles, begin: Sequence[int] = ()) -> None:
        self.files, self.begin = files, list(begin)
        self._encoder = files.load(_hide_special_tokens(files))

    @classmethod
    def of_model(cls, folder: str) -> "TextEncoder":
        """A run's documents begin as they did in training, and a Hugging Face model's as transformers begins them."""
        files, result = require_tokenizer(folder), read_result(folder)
        return cls(files, result.begin if result else files.leading_ids)

    @property
    def first_context_id(self) -> int:
        """The id after which a text's first token is predicted: the one that stands before a document in training."""
        if (found := self.begin[-1] if self.begin else self.files.separator) is None:
            raise InputError(f"a text with no context needs a separator; name an eos_token in {self.files.folder}")
        return found

    def encode_document(self, text: str) -> list[int]:
        """Return the ids of a text that begins a document."""
        return self.begin + self.encode_pieces([text])[0].ids

    def encode_pieces(self, texts: list[str]) -> list[Any]:
        """Encode texts on several threads. The `ids` of each result hold the text alone."""
        return self._encoder.encode_batch_fast(texts, add_special_tokens=False)

    def encode_after(self, context: Sequence[int], text: str) -> list[int]:
        """Return ids that spell `text` after the ids of `context`, without the space that may open a document."""
        ids, before = self._inner_encoder.encode(text, add_special_tokens=False).ids, self.decode(context[-8:])
        expected = self.decode(self.encode_pieces([before + text])[0].ids)
        if not ids or self.decode([*context[-8:], *ids]).strip() != expected.strip():
            raise InputError(
                f"the tokenizer cannot spell {text!r:.60} apart from {before!r}, so it has no score; "
                "end the context where a word ends"
            )
        return ids

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        if not with_special:  # The library knows only the special tokens that tokenizer.json marks.
            ids = [index for index in ids if self.files.tokens.get(index) not in self.files.special_tokens]
        return self._decoder.decode(ids, skip_special_tokens=not with_special)

    def decode_after(self, context: Sequence[int], ids: Sequence[int], *, with_special: bool = False) -> str:
        """Return the text that `ids` add after `context`. Decoded alone, they might lose their first space."""
        before, whole = (self.decode(each, with_special=with_special) for each in (context, [*context, *ids]))
        # Decoders turn a whole run of bytes into replacement characters if any of it is no UTF-8.
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids, with_special=with_special)

    @cached_property
    def _inner_encoder(self) -> "Tokenizer":
        parts = {part: _without_prefix(self.files.pipeline.get(part)) for part in ("normalizer", "pre_tokenizer")}
        return self.files.load(_hide_special_tokens(self.files) | parts)

    @cached_property
    def _decoder(self) -> "Tokenizer":
        return self.files.load()


def _without_prefix(part: Any) -> Any:
    """Return a normalizer or a pre-tokenizer that puts nothing before a text."""
    if isinstance(part, list):
        return [_without_prefix(each) for each in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    part = {key: _without_prefix(value) for key, value in part.items()}
    if part.get("type") == "Metaspace":
        return {key: value for key, value in part.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    return part | {"add_prefix_space": False} if part.get("type") == "ByteLevel" else part


def _hide_special_tokens(files: TokenizerFiles) -> dict[str, Any]:
    """Return the changes to tokenizer.json that give each special token a name that no text holds, and keep its id.

    The library's own switch for this covers only the list of added tokens. But a special token may also be a piece of a
    Unigram model, a word of a word-level model or the result of a merge.
    """
    special, model = files.special_tokens, dict(files.pipeline["model"])

    def hidden(token: str) -> str:
        return _UNSPELLABLE + token if token in special else token

    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden(piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden(token): index for token, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = hidden(model["unk_token"])
    if "merges" in model:
        model["merges"] = [pair for pair in files.merges if special.isdisjoint([*pair, "".join(pair)])]
    added = [token | {"content": hidden(token["content"])} for token in files.added_tokens.values()]
    return {"model": model, "added_tokens": added}
