"""Convert tokenizers that have no tokenizer.json. Only their data is read; code that lies beside it never runs."""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from executor import ExecutorStep, IdentityConfig, InputError, local_input, runtime_field, this_output_path
from infra.storage import store_for
from infra.text import read_text
from steps.formats.tokens.tokenizer_files import QWEN_WORDS, SEPARATOR, TOKENIZER_FILES, write_json
from steps.shipped import shipped_step

# Qwen's first tokenizer has these after its 151,643 ordinary tokens. FlagScale ends a document with the last.
_QWEN_SPECIAL = [SEPARATOR, "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]


class Foreign(NamedTuple):
    """The files are a qwen.tiktoken; or a vocabulary, merges and perhaps special tokens; or a SentencePiece model."""

    kind: Literal["qwen", "bpe", "sentencepiece"]
    files: tuple[str, ...]


@dataclass(frozen=True)
class ConvertedTokenizerConfig(IdentityConfig):
    kind: str
    files: tuple[str, ...]
    output_path: str = runtime_field(default=this_output_path())


def converted_tokenizer_step(foreign: Foreign) -> ExecutorStep:
    config = ConvertedTokenizerConfig(foreign.kind, tuple(map(local_input, foreign.files)))
    return shipped_step(f"tokenizer/{foreign.kind}", _convert, config, {})


def count_ids(foreign: Foreign) -> int:
    counts: dict[str, Callable[..., int]] = {
        "qwen": lambda file: len(_read_ranks(file)) + len(_QWEN_SPECIAL),
        "bpe": lambda vocab, _, *special: len({*json.loads(read_text(vocab)), *_read_special(special)}),
        "sentencepiece": lambda file: len(_read_pieces(file).pieces),
    }
    return _explained(counts[foreign.kind], foreign.files)


def _convert(config: ConvertedTokenizerConfig) -> None:
    converters: dict[str, Callable[..., Any]] = {"qwen": _from_qwen, "bpe": _from_bpe, "sentencepiece": _from_pieces}
    tokenizer, roles = _explained(converters[config.kind], config.files)
    pipeline, settings = (f"{config.output_path}/{name}" for name in TOKENIZER_FILES)
    store_for(pipeline).write(pipeline, tokenizer.to_str().encode())
    write_json(settings, {"tokenizer_class": "PreTrainedTokenizerFast", **roles})


def _explained(read: Callable[..., Any], files: Sequence[str]) -> Any:
    try:
        return read(*files)
    except InputError:
        raise
    except Exception as error:  # The libraries raise nothing more specific.
        raise InputError(f"the tokenizer in {', '.join(files)} cannot be read ({error}); copy it again") from None


def _from_qwen(file: str) -> tuple[Any, dict[str, str]]:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    # Byte-level BPE spells a printable byte as itself, and each other byte as the next character from 256 on.
    printable = {ord(each) for each in pre_tokenizers.ByteLevel.alphabet()}
    spelling = {byte: 256 + n for n, byte in enumerate(byte for byte in range(256) if byte not in printable)}
    vocab = {token.decode("latin-1").translate(spelling): rank for token, rank in _read_ranks(file).items()}
    tokenizer = Tokenizer(models.BPE(vocab, _merges_by(vocab), ignore_merges=True))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), to_bytes])
    tokenizer.add_special_tokens(_QWEN_SPECIAL)
    return tokenizer, {"eos_token": _QWEN_SPECIAL[-1]}


def _from_bpe(vocab_file: str, merge_file: str, *special_files: str) -> tuple[Any, dict[str, str]]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    lines = [line for line in read_text(merge_file).split("\n") if line.strip() and not line.startswith("#version")]
    merges = [(left, right) for left, right in map(str.split, lines)]
    tokenizer = Tokenizer(models.BPE(json.loads(read_text(vocab_file)), merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    separator = "</s>" if special_files else SEPARATOR  # Aquila's, or GPT-2's.
    tokenizer.add_special_tokens(_read_special(special_files))
    if tokenizer.token_to_id(separator) is None:
        raise ValueError(f"it has no token {separator}")
    tokenizer.add_special_tokens([separator])
    return tokenizer, {"eos_token": separator}


def _from_pieces(file: str) -> tuple[Any, dict[str, str]]:
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    model = _read_pieces(file)
    spec, rules, vocab = model.trainer_spec, model.normalizer_spec, {p.piece: n for n, p in enumerate(model.pieces)}
    if spec.model_type != spec.BPE or rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise InputError(f"{file} is not a plain BPE model, as Llama 2's is; convert it to a tokenizer.json")
    order = {each.piece: -each.score for each in model.pieces if each.type == each.NORMAL}
    bpe = models.BPE(
        vocab, _merges_by(order), unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback
    )
    tokenizer, prefix = Tokenizer(bpe), "▁" if rules.add_dummy_prefix else ""
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(prefix), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", len(prefix))]
    )
    tokenizer.add_special_tokens([each.piece for each in model.pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    tokenizer.add_tokens([each.piece for each in model.pieces if each.type == each.USER_DEFINED])
    begin = spec.bos_piece
    tokenizer.post_processor = processors.TemplateProcessing(f"{begin} $A", special_tokens=[(begin, vocab[begin])])
    return tokenizer, {"bos_token": begin, "eos_token": spec.eos_piece, "unk_token": spec.unk_piece}


def _merges_by(order: dict[str, Any]) -> list[tuple[str, str]]:
    """These formats list tokens, and merge any two neighbours that make one, the first in `order` first."""
    pairs = [(token[:at], token[at:]) for token in order for at in range(1, len(token))]
    known = [pair for pair in pairs if pair[0] in order and pair[1] in order]
    return sorted(known, key=lambda pair: (order["".join(pair)], order[pair[0]], order[pair[1]]))


def _read_ranks(file: str) -> dict[bytes, int]:
    lines = (line.split() for line in read_text(file).splitlines() if line.strip())
    return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def _read_special(files: Sequence[str]) -> list[str]:
    return [token for file in files for token in read_text(file).split()]


def _read_pieces(file: str) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(Path(file).read_bytes())  # type: ignore[attr-defined]
