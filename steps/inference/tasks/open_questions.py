"""Let a model write its answers to a task's open questions, and score them."""

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from steps.data.answers import Answers
from steps.data.tasks import Item
from steps.formats.task_scores import TaskScores
from steps.inference.tasks.scoring import digest_of
from steps.inference.writer import Encoded, Writer

if TYPE_CHECKING:
    from steps.core.inference.sampling import Sampler


def are_open(items: list[Item]) -> bool:
    return items[0].kind == "open question"


def score_answers(
    items: list[Item],
    answers: Answers,
    writer: Writer,
    sampler: "Sampler",
    progress: Callable[[int], None] = lambda done: None,
) -> TaskScores:
    # A prompt that leaves no room for the answer loses its beginning, but keeps at least half of the context.
    room = max(sampler.context_length + 1 - answers.tokens, math.ceil(sampler.context_length / 2))
    prompts = [_prompt_of(item, writer) for item in items]
    asked = [prompt._replace(ids=prompt.ids[-room:]) for prompt in prompts for _ in range(answers.samples)]
    written, judged = writer.write(sampler, asked, answers, progress=progress), []
    for number, (item, prompt) in enumerate(zip(items, prompts, strict=True)):
        own = written[number * answers.samples : (number + 1) * answers.samples]
        cuts = {
            "prompt_cut": int(len(prompt.ids) > room),
            "answers_cut": sum(not each.sample.has_stopped for each in own),
        }
        judged.append(_judge([each.text for each in own], item.options[0][1], answers) | cuts)
    if cut := sum(each["prompt_cut"] for each in judged):
        print(
            f"warning: {cut:,} of {len(items):,} prompts lost their beginning, to leave room for an answer in a "
            f"context of {sampler.context_length:,} tokens; lower shots, or the tokens of Answers",
            file=sys.stderr,
        )
    return TaskScores.of_items(judged, answers.metrics, digest_of([list(item) for item in items]))


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of the samples hold a right one (Chen et al., arXiv 2107.03374). It has no bias."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _prompt_of(item: Item, writer: Writer) -> Encoded:
    question = item.options[0][0]
    if item.earlier_messages is None:
        return writer.encode(question)
    return writer.encode([*item.earlier_messages, {"role": "user", "content": question}])


def _judge(texts: list[str], solution: str, answers: Answers) -> dict[str, Any]:
    found, verdicts = zip(*(answers.judge(text, solution) for text in texts), strict=True)
    passes = {f"pass@{k}": pass_at(k, len(texts), sum(verdicts)) for k in answers.ks}
    return {"responses": texts, "answers": list(found), "acc": sum(verdicts) / len(texts), **passes}
