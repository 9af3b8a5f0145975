"""Greedy continuations of prompts of unequal length, beside transformers' single batch, as whole processes.

./run -m benchmarks.generating
"""

import argparse
import json
import random
import subprocess
import sys
import time


def prompts_of(count: int, most_words: int) -> list[str]:
    """Take passages of Python's own reference, which every installation has."""
    from pydoc_data.topics import topics

    chance, words = random.Random(0), " ".join(topics.values()).split()
    starts = [chance.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[start : start + chance.randint(3, most_words)]) for start in starts]


def with_stepstone(name: str, prompts: list[str], tokens: int) -> list[str]:
    from steps import load_model

    return load_model(name).generate(prompts, tokens=tokens, temperature=0)


def with_transformers(name: str, prompts: list[str], tokens: int) -> list[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    ids = model.generate(**batch, max_new_tokens=tokens, do_sample=False)
    return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def timed(side: str) -> tuple[float, list[str]]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.generating", *sys.argv[1:], "--only", side]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)


def main() -> None:
    sides = {"stepstone": with_stepstone, "transformers": with_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--words", type=int, default=60, help="the most words in a prompt")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--only", choices=list(sides), help="print one side's texts")
    given = parser.parse_args()
    if given.only:
        print(json.dumps(sides[given.only](given.model, prompts_of(given.prompts, given.words), given.tokens)))
        return
    (seconds, ours), (peer_seconds, theirs) = map(timed, sides)
    equal = sum(one == other for one, other in zip(ours, theirs, strict=True))
    print(f"{seconds:.1f} s against {peer_seconds:.1f} s, ratio {peer_seconds / seconds:.2f}; {equal} texts equal")


if __name__ == "__main__":
    main()
