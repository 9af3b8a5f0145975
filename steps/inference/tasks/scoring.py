"""Turn a task's items into requests to a model, and the model's answers into scores."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from infra import InputError
from infra.table import columns
from steps.data.tasks import Item
from steps.formats.task_scores import TaskScores
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.chat_template import ChatTemplate, chat_template_of

if TYPE_CHECKING:
    from steps.core.inference.continuations import Likelihood, Request

METRICS = ("acc", "acc_norm", "bits_per_byte")
_OPTIONS_AT_ONCE = 1024  # How many options are tokenized in one call.
_PROMPT_TAIL = 32  # How many tokens of a chat prompt are encoded again with each reply.

Score = Callable[[list["Request"]], list["Likelihood"]]


def score_items(
    tasks: dict[str, list[Item]], encoder: TextEncoder, score: Score, longest: int
) -> dict[str, TaskScores]:
    """Score all tasks in one call to the model, so that they share its compilations. `longest` is its context."""
    requests = [each for name, items in tasks.items() for each in _requests_of(name, items, encoder, longest)]
    answers, scores = iter(score(requests)), {}
    for name, items in tasks.items():
        judged = [_judge(item, list(itertools.islice(answers, len(item.options)))) for item in items]
        texts = [[part for part in item if part is not None] for item in items]
        scores[name] = TaskScores.of_items(judged, METRICS, digest_of(texts))
    return scores


def encode_pairs(pairs: Sequence[tuple[str, str]], encoder: TextEncoder) -> list["Request"]:
    """Tokenize each context with its continuation, and split the ids where those of the context alone would end."""
    requests: list[Request] = []
    for start in range(0, len(pairs), _OPTIONS_AT_ONCE):
        given = pairs[start : start + _OPTIONS_AT_ONCE]
        texts = list({text for context, ending in given for text in (context.rstrip(), context, context + ending)})
        ids = {text: each.ids for text, each in zip(texts, encoder.encode_pieces(texts), strict=True)}
        for context, ending in given:
            before, continuation = _split(context, ending, ids, encoder)
            requests.append((encoder.begin + before or [encoder.first_context_id], continuation))
    return requests


def digest_of(items: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(items)).encode()).hexdigest()


def scores_table(scores: dict[str, TaskScores]) -> list[str]:
    rows = [("task", "items", "metric", "value", "standard error")]
    for name, task in scores.items():
        for number, (metric, value) in enumerate(task.metrics.items()):
            about = ("", "") if number else (name, f"{len(task.items):,}" if task.items else "")
            error = task.errors[metric]
            rows.append((*about, metric, f"{value:.4f}", "" if error is None else f"{error:.4f}"))
    return columns(rows)


def _requests_of(name: str, items: list[Item], encoder: TextEncoder, longest: int) -> list["Request"]:
    numbers = [number for number, item in enumerate(items, 1) for _ in item.options]
    if items and items[0].earlier_messages is not None:
        template = chat_template_of(encoder.files)
        requests = [request for item in items for request in _chat_requests(item, template, encoder)]
    else:
        requests = encode_pairs([option for item in items for option in item.options], encoder)
    for number, (_, continuation) in zip(numbers, requests, strict=True):
        if items[number - 1].kind == "completion" and items[number - 1].options[0][1] == " ":
            raise InputError(f"item {number:,} of {name} has an empty continuation, so it has no score; fix that item")
        if len(continuation) > longest:
            raise InputError(
                f"item {number:,} of {name} has an answer of {len(continuation):,} tokens, and the model's context "
                f"has {longest:,}; use a task with shorter answers"
            )
    return requests


def _split(context: str, ending: str, ids: dict[str, list[int]], encoder: TextEncoder) -> tuple[list[int], list[int]]:
    """Return the ids of a context and of its continuation. `ids` has those of the texts that may be needed.

    If a token spans the join, the continuation is tokenized by itself, so that all of it is scored and nothing else.
    """
    whole = ids[context + ending]
    for before in (ids[context.rstrip()], ids[context]):
        if len(whole) > len(before) and whole[: len(before)] == before:
            return before, whole[len(before) :]
    kept, moved = _with_space_moved(context, ending)
    if whole == ids[kept] and not ending.strip():
        raise InputError(f"{ending!r} adds no token to {context[-60:]!r}, so it has no score; fix that item")
    return ids[kept], encoder.encode_after(ids[kept], moved)


def _chat_requests(item: Item, template: ChatTemplate, encoder: TextEncoder) -> Iterator["Request"]:
    """Each context is a user's message, and its continuation is the beginning of the reply."""
    prompts = {
        context: template.prompt_ids([*(item.earlier_messages or ()), {"role": "user", "content": context}])
        for context in dict(item.options)
    }
    for context, ending in item.options:
        prompt, reply = prompts[context], ending.removeprefix(" ")
        if not reply:
            raise InputError(f"an answer to {context[-60:]!r} is empty, so it has no score; fix that item")
        tail = encoder.decode(prompt[-_PROMPT_TAIL:], with_special=True)
        before, whole = (each.ids for each in template.encode([tail, tail + reply]))
        end = len(prompt)
        # As in the harness, the white space that ends a prompt is scored with the reply.
        while end > 1 and encoder.decode(prompt[end - 1 : end], with_special=True).isspace():
            end -= 1
        for moved in (0, len(prompt) - end):  # That white space may be a part of the reply's first token.
            kept = before[: len(before) - moved]
            if len(whole) > len(kept) and whole[: len(kept)] == kept:
                yield prompt[:end], prompt[end : len(prompt) - moved] + whole[len(kept) :]
                break
        else:
            yield prompt[:end], prompt[end:] + encoder.encode_after(prompt, reply)


def _with_space_moved(context: str, continuation: str) -> tuple[str, str]:
    """A tokenizer joins white space to the word after it, so what ends a context belongs to the continuation."""
    kept = context.rstrip()
    return kept, context[len(kept) :] + continuation


def _judge(item: Item, answers: list["Likelihood"]) -> dict[str, Any]:
    scores = [answer.log_probability for answer in answers]
    if not all(map(math.isfinite, scores)):
        raise InputError(f"the model's score for {item.solved[-60:]!r} is not finite; check its weights and precision")
    is_right = answers[0].is_greedy if item.kind == "completion" else _first_best(scores) == item.gold
    is_right_by_length = is_right
    if item.kind == "multiple choice":
        lengths = [len(ending) - 1 for _, ending in item.options]  # The space before a choice does not count.
        by_length = [score / length if length else -math.inf for score, length in zip(scores, lengths, strict=True)]
        is_right_by_length = _first_best(by_length) == item.gold
    context, answer = item.options[item.gold]
    is_chat = item.earlier_messages is not None
    answer_bytes = len((answer.removeprefix(" ") if is_chat else _with_space_moved(context, answer)[1]).encode())
    return {
        "logprobs": scores,
        "gold": item.gold,
        "acc": int(is_right),
        "acc_norm": int(is_right_by_length),
        "bits_per_byte": -scores[item.gold] / math.log(2) / answer_bytes,
    }


def _first_best(scores: list[float]) -> int:
    return scores.index(max(scores))
