"""Write a run's tokenizer so that transformers gives the ids that the run was trained on."""

import json
from collections.abc import Sequence
from typing import Any

from infra.storage import store_for
from steps.formats.tokens.tokenizer_files import QWEN_WORDS, TokenizerFiles, write_json

# Any other class in transformers builds a pipeline of its own, and takes little but the vocabulary from the file.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
_GPT2_CLASSES, _GPT2_TOKEN = ("gpt2", "GPT2Tokenizer", "GPT2TokenizerFast"), "<|endoftext|>"

# transformers 5 gives every "qwen2" model Qwen's own pipeline, unless the tokenizer has an `auto_map`. It then takes
# the class that the settings name, and runs the mapped file only if the caller passes `trust_remote_code=True`.
_MAPPED_MODULE = "tokenization_plain"
_MAPPED_SOURCE = f'''from transformers import {_PLAIN_CLASS}


class PlainTokenizer({_PLAIN_CLASS}):
    """Encodes text exactly as tokenizer.json says."""
'''


def write_tokenizer(files: TokenizerFiles, begin: Sequence[int], model_type: str | None, target: str) -> None:
    pipeline = files.pipeline | {"post_processor": _post_processor(files, begin)}
    settings = {key: value for key, value in files.settings.items() if key != "auto_map"}
    settings |= {key: value for key, value in _switches(files, begin).items() if value or key in settings}
    if settings.get("tokenizer_class") not in (_PLAIN_CLASS, "TokenizersBackend"):
        # A named class supplies these defaults, which the plain class lacks.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if settings.get("tokenizer_class", model_type) in _GPT2_CLASSES and _GPT2_TOKEN in files.ids:
            settings = {"bos_token": _GPT2_TOKEN, "unk_token": _GPT2_TOKEN} | settings
        settings["tokenizer_class"] = _PLAIN_CLASS
    if files.separator is not None and not settings.get("eos_token"):
        settings["eos_token"] = files.tokens[files.separator]
    if begin and not settings.get("bos_token"):
        settings["bos_token"] = files.tokens[begin[0]]
    if model_type == "qwen2" and not _is_qwens(files):
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_MAPPED_MODULE}.PlainTokenizer"]}
        store_for(target).write(f"{target}/{_MAPPED_MODULE}.py", _MAPPED_SOURCE.encode())
    write_json(f"{target}/tokenizer.json", pipeline)
    write_json(f"{target}/tokenizer_config.json", settings)


def _switches(files: TokenizerFiles, begin: Sequence[int]) -> dict[str, bool]:
    """Return the settings with which transformers would override parts of tokenizer.json."""
    prefix_space = bool((files.pipeline.get("pre_tokenizer") or {}).get("add_prefix_space"))
    return {"add_bos_token": bool(begin), "add_eos_token": False, "add_prefix_space": prefix_space}


def _post_processor(files: TokenizerFiles, begin: Sequence[int]) -> dict[str, Any] | None:
    """Return a post-processor that puts `begin` before a text, and nothing after it."""
    from tokenizers import Tokenizer, processors

    own = files.pipeline.get("post_processor")
    probe = Tokenizer.from_str(json.dumps({"model": {"type": "BPE", "vocab": {}, "merges": []}, "post_processor": own}))
    if tuple(probe.encode("").ids) == files.leading_ids == tuple(begin):
        return own
    names = [files.tokens[index] for index in begin]
    probe.post_processor = processors.TemplateProcessing(
        single=[*names, "$A"], pair=[*names, "$A", *names, "$B"], special_tokens=list(zip(names, begin, strict=True))
    )
    return json.loads(probe.to_str())["post_processor"]


def _is_qwens(files: TokenizerFiles) -> bool:
    splitting = json.dumps(files.pipeline.get("pre_tokenizer"))
    return files.pipeline.get("normalizer") == {"type": "NFC"} and json.dumps(QWEN_WORDS) in splitting
