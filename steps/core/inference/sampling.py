"""Continue many prompts at once, on any mesh. When a text ends, the next prompt takes its slot in the batch."""

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from infra import InputError, machine
from steps.config.sampling import Sampling
from steps.core.inference.decoders import Decoder, Ids, RememberingDecoder, RereadingDecoder
from steps.core.inference.drawing import draw
from steps.core.inference.passes import Passes
from steps.core.mesh.devices import hardware_of
from steps.core.mesh.hosts import largest_among_hosts
from steps.core.model.sharded import ShardedModel

_SHORTEST_LENGTH = 32
_SHORT_LENGTH = 256  # Texts up to this length share a batch. Longer ones share it with those of a quarter their length.
_MOST_SLOTS = 256  # On each device.
_SHARE_OF_MEMORY = {"cpu": 0.15, "gpu": 0.5, "tpu": 0.5}  # Of what the weights leave. Other steps share a CPU's memory.
_COPIES_OF_LOGITS = 6
_TOLERANCE = 3e-5  # Relative to the largest logit, in float32.


class Request(NamedTuple):
    prompt: Ids
    key: int = 0  # It has 64 bits, and decides all of the text's random numbers.


@dataclass
class Sample:
    prompt: Ids
    ids: list[int] = field(default_factory=list)  # All that was drawn, with the token that ended the text.
    log_probabilities: list[float] = field(default_factory=list)  # At the temperature, before top-k and top-p.
    has_stopped: bool = False  # False if the text was cut at a limit.


Adjust = Callable[[np.ndarray, list[int], int], np.ndarray]  # New logits, given the ids and how many were generated.


class Sampler:
    """Lengths and batch sizes are rounded up to a few values, so later calls mostly reuse what was compiled.

    All hosts call it together, with the same requests.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._passes = model, Passes(model)
        self.context_length, self.vocab_size = model.config.max_seq_len, model.config.vocab_size
        self._replicated = jax.jit(lambda values: values, out_shardings=model.replicated)
        self._remembers_enough: dict[int, bool] = {}

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        ends: Callable[[Sample], bool] = lambda sample: False,
        adjust: Adjust | None = None,
        progress: Callable[[int], None] = lambda done: None,
    ) -> list[Sample]:
        """Return a sample for each request. A text stops after one of `sampling.stop_tokens`, or if `ends` says so."""
        longest, samples = self.context_length, [Sample(request.prompt) for request in requests]
        for prompt in (request.prompt for request in requests):
            self._model.check_ids(prompt)
            if len(prompt) > longest:
                raise InputError(f"a prompt has {len(prompt):,} tokens, and the context {longest:,}; shorten it")

        def is_finished(sample: Sample) -> bool:
            sample.has_stopped = sample.ids[-1] in sampling.stop_tokens or ends(sample)
            is_cut = len(sample.ids) == sampling.tokens or len(sample.prompt) + len(sample.ids) > longest
            if sample.has_stopped or is_cut:
                progress(next(counter))
            return sample.has_stopped or is_cut

        counter = iter(range(1, len(requests) + 1))
        waiting = sorted(zip(requests, samples, strict=True), key=lambda pair: (-len(pair[0].prompt), pair[0].prompt))
        while waiting:
            length = min(_rounded_up(max(len(waiting[0][0].prompt) + sampling.tokens - 1, _SHORTEST_LENGTH)), longest)
            fewest = length // 4 - sampling.tokens if length > _SHORT_LENGTH else 0
            count = max(sum(len(request.prompt) >= fewest for request, _ in waiting), 1)
            self._run(self.decoder_for(count, length), deque(waiting[:count]), sampling, is_finished, adjust)
            del waiting[:count]
        return samples

    def decoder_for(self, texts: int, length: int) -> Decoder:
        if self._model.config.has_own_block and length not in self._remembers_enough:
            is_exact = set(self._model.transformer.precision) == {"float32"}
            problem = (self if is_exact else Sampler(self._model.in_float32(1)))._why_memory_fails(length)
            self._remembers_enough[length] = problem is None
            if problem and jax.process_index() == 0:
                print(
                    f"warning: each new token passes the whole text through the model, since {problem}", file=sys.stderr
                )
        if not self._remembers_enough.get(length, True):
            return RereadingDecoder(self._passes, length)
        shards = self._model.shape.batch_shards
        slots = min(_rounded_up(math.ceil(texts / shards)), self._slots_that_fit(length))
        return RememberingDecoder(self._passes, slots * shards, length)

    def _run(
        self,
        decoder: Decoder,
        waiting: deque[tuple[Request, Sample]],
        sampling: Sampling,
        is_finished: Callable[[Sample], bool],
        adjust: Adjust | None,
    ) -> None:
        texts: list[list[int]] = [[] for _ in range(decoder.slots)]
        active: dict[int, Sample] = {}
        keys, counts = np.zeros((decoder.slots, 2), np.uint32), np.zeros(decoder.slots, np.int32)
        while waiting or active:
            free = deque(slot for slot in range(decoder.slots) if slot not in active)
            while waiting and len(free) >= min(decoder.prompts_at_once, len(waiting)):
                prompts: dict[int, Ids] = {}
                distinct = set[tuple[int, ...]]()
                while waiting and free and len(distinct | {tuple(waiting[0][0].prompt)}) <= decoder.prompts_at_once:
                    slot, (request, sample) = free.popleft(), waiting.popleft()
                    distinct.add(tuple(request.prompt))
                    prompts[slot], texts[slot], active[slot] = request.prompt, list(request.prompt), sample
                    keys[slot], counts[slot] = divmod(request.key, 2**32), 0
                decoder.admit(prompts)
            logits = decoder.next_logits(texts)
            if adjust:
                rows = zip(np.asarray(self._replicated(logits)), texts, counts.tolist(), strict=True)
                logits = self._passes.by_row([adjust(row, text, count) if text else row for row, text, count in rows])
            tokens, log_probabilities = self._draw(logits, keys, counts, sampling)
            counts = counts + 1
            for slot, sample in list(active.items()):
                if not math.isfinite(log_probabilities[slot]):
                    raise InputError("the model's logits are not finite; check its weights and precision")
                texts[slot].append(tokens[slot])
                sample.ids.append(tokens[slot])
                sample.log_probabilities.append(log_probabilities[slot])
                if is_finished(sample):
                    texts[slot] = []
                    del active[slot]

    def _draw(
        self, logits: Array, keys: np.ndarray, counts: np.ndarray, sampling: Sampling
    ) -> tuple[list[int], list[float]]:
        is_random = sampling.temperature > 0
        found = draw(
            logits,
            self._passes.by_row(keys),
            self._passes.by_row(counts),
            (float(sampling.temperature), float(sampling.top_k or 0), float(sampling.top_p)),
            is_greedy=not is_random,
            has_top_k=is_random and sampling.top_k is not None,
            has_top_p=is_random and sampling.top_p < 1,
        )
        tokens, log_probabilities = jax.device_get(self._replicated(found))
        return tokens.tolist(), log_probabilities.tolist()

    def _slots_that_fit(self, length: int) -> int:
        """Return how many texts one device can hold, as a power of two."""
        model, devices = self._model, list(self._model.mesh.devices.flat)
        kept = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(self._passes.shapes(1, length)))
        # Prompts that are being read have a cache of their own, and the compiler may copy a part of each cache.
        per_text = 2 * kept / model.shape.tensor + _COPIES_OF_LOGITS * 4 * model.padded_vocab
        weights = sum(
            math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize
            for each in jax.tree.leaves(model.weights)
        )
        hardware = hardware_of(devices)
        memory = machine.memory_bytes() / jax.local_device_count() if hardware.kind == "cpu" else hardware.memory_bytes
        fitting = -largest_among_hosts(-_SHARE_OF_MEMORY[hardware.kind] * (memory - weights) / per_text, devices)
        return min(2 ** int(math.log2(max(fitting, 1))), _MOST_SLOTS)

    def _why_memory_fails(self, length: int) -> str | None:
        """A user's own part may mix tokens in a way that it does not remember, or mix rows, so both ways are tried."""
        shards = self._model.shape.batch_shards
        ids, other = np.random.default_rng(0).integers(0, self.vocab_size, (2, length)).tolist()
        first, whole = max(length - 3, 1), RereadingDecoder(self._passes, length)

        def first_row(decoder: Decoder, texts: list[list[int]]) -> np.ndarray:
            return np.asarray(self._replicated(decoder.next_logits(texts)))[0]

        expected = np.array([first_row(whole, [ids[:end]] * shards) for end in range(first, length + 1)])
        try:
            stepwise = RememberingDecoder(self._passes, 2 * shards, length)
            texts = [ids[:first], other[: (first + 1) // 2]]  # The neighbour is at another position.
            stepwise.admit(dict(enumerate(texts)))
            found = []
            for end in range(first, length + 1):
                found.append(first_row(stepwise, texts + [[]] * (2 * shards - 2)))
                texts = [ids[: end + 1], other[: len(texts[1]) + 1]]
        except Exception as error:  # This is the user's code, which may need a whole sequence.
            return f"its own parts fail on a few tokens ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        if np.max(np.abs(np.array(found) - expected)) <= _TOLERANCE * np.max(np.abs(expected)):
            return None
        return "its own parts mix tokens other than by attention, context.shift, or context.recall and remember"


def _rounded_up(count: int) -> int:
    """Round up to a power of two, or to one and a half times one."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power
