"""Follow the generation settings of a harness task and of its model as transformers does, or refuse them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infra import InputError
from infra.errors import require_int, require_number
from steps.config.sampling import Sampling

_FOLLOWED = ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "suppress_tokens", "top_k", "top_p")
_READ_BY_THE_HARNESS = ("until", "max_gen_toks", "do_sample", "temperature")
_WITHOUT_EFFECT = ("use_cache", "pad_token_id", "length_penalty", "early_stopping")  # The last two are for beams.
# The settings that Stepstone lacks, each with the value at which it does nothing.
_LACKING_IN_SAMPLING: dict[str, Any] = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_LACKING: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "penalty_alpha", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"], ()),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}


@dataclass(frozen=True)
class Decoding:
    """What happens to the logits before a token is chosen. The defaults are those of transformers."""

    temperature: float
    stop_ids: Sequence[int]
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    suppress_tokens: Sequence[int] = ()
    top_k: int = 50
    top_p: float = 1.0

    @classmethod
    def of(cls, task: Mapping[str, Any], model: Mapping[str, Any], stop_ids: Sequence[int]) -> "Decoding":
        """The `task`'s settings override those in the `model`'s generation_config.json."""
        temperature = task.get("temperature", 1.0) if task["do_sample"] else 0.0
        lacking = _LACKING | (_LACKING_IN_SAMPLING if temperature else {})
        given = {key: value for key, value in model.items() if key in _FOLLOWED or key in lacking} | dict(task)
        known = (*_FOLLOWED, *_READ_BY_THE_HARNESS, *_WITHOUT_EFFECT, *(() if temperature else _LACKING_IN_SAMPLING))
        for key, value in given.items():
            if key not in known and value not in (None, [], lacking.get(key)):
                owner = "the task" if key in task else "the model's generation_config.json"
                raise InputError(f"{owner} sets {key} to {value!r:.40}, and Stepstone cannot decode so; drop that")
        found = cls(temperature, stop_ids, **{key: given[key] for key in _FOLLOWED if given.get(key) is not None})
        require_number("repetition_penalty", found.repetition_penalty, 1e-6)
        require_number("top_p", found.top_p, 0, 1)
        require_int("top_k", found.top_k, minimum=-1)
        for key in ("no_repeat_ngram_size", "min_new_tokens"):
            require_int(key, getattr(found, key), minimum=0)
        return found

    @property
    def changes_logits(self) -> bool:
        bans = self.no_repeat_ngram_size, self.min_new_tokens, self.suppress_tokens
        return self.repetition_penalty != 1 or any(bans)

    def sampling_of(self, tokens: int) -> Sampling:
        top_k = self.top_k if self.top_k > 0 else None
        return Sampling(
            tokens=tokens, temperature=self.temperature, top_k=top_k, top_p=self.top_p, stop_tokens=self.stop_ids
        )

    def adjust(self, logits: np.ndarray, ids: list[int], new: int) -> np.ndarray:
        """Return the logits of the token after `ids`, of which the last `new` were generated."""
        logits = logits.copy()
        seen = logits[ids]
        logits[ids] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        banned = [*self.suppress_tokens, *self._repeats(ids), *(self.stop_ids if new < self.min_new_tokens else ())]
        logits[[index for index in banned if index < len(logits)]] = -np.inf
        return logits

    def _repeats(self, ids: list[int]) -> list[int]:
        """Return the tokens that would complete an n-gram which `ids` already hold."""
        if not self.no_repeat_ngram_size:
            return []
        size = self.no_repeat_ngram_size - 1
        ending = ids[len(ids) - size :]
        return [ids[at] for at in range(size, len(ids)) if ids[at - size : at] == ending]
