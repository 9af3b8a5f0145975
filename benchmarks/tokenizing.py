"""A whole `tokenize_step` process beside the tokenizers library's own batch call; its memory; and a late start.

./run -m benchmarks.tokenizing [--rounds 3]
"""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from infra.table import columns
from steps import Component, Mixture
from steps.config.resolved_run import RunData
from steps.config.run_length import Inherited, RunLength, Windowing
from steps.core.batches.reading import TrainingData

PREPARE = """
from executor import executor_main
from steps import bpe_step
from steps.data.python_text import python_text_step
executor_main([bpe_step("bpe", python_text_step(), vocab_size=32768)])
"""
TOKENIZE = """
import sys
from executor import executor_main
from steps import tokenize_step
executor_main([tokenize_step("tokens", sys.argv.pop(1), tokenizer=sys.argv.pop(1))])
"""


def write_corpus(lines: list[bytes], path: Path, megabytes: int) -> None:
    with path.open("wb") as file:
        for line in itertools.takewhile(lambda _: file.tell() < megabytes * 10**6, itertools.cycle(lines)):
            file.write(line)


def with_stepstone(corpus: Path, tokenizer: Path, prefix: Path) -> tuple[float, float]:
    """Seconds, and the most that any one process had resident, in MiB."""
    shutil.rmtree(prefix, ignore_errors=True)
    began, peak = time.perf_counter(), 0
    driver = psutil.Popen(
        [sys.executable, "-c", TOKENIZE, corpus, tokenizer, "--prefix", prefix], stdout=subprocess.DEVNULL
    )
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max([peak, *(process.memory_info().rss for process in driver.children(recursive=True))])
        time.sleep(0.1)
    if driver.returncode:
        sys.exit("tokenizing failed")
    return time.perf_counter() - began, peak / 2**20


def with_library(corpus: Path, tokenizer: Path, method: str) -> float:
    """Only the calls are timed: the text is in memory, and the ids are dropped."""
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    encode, began = getattr(Tokenizer.from_file(str(tokenizer / "tokenizer.json")), method), time.perf_counter()
    for start in range(0, len(texts), 4096):
        encode(texts[start : start + 4096], add_special_tokens=False)
    return time.perf_counter() - began


def first_batch_seconds(cache: Path, step: int) -> float:
    mixture = Mixture(components={name: Component(tokens=str(cache)) for name in "abc"})
    data = RunData(mixture, RunLength(1, 512, None, Windowing(4096), Inherited()), seed=0)
    return min(timeit.repeat(lambda: TrainingData(data).batch([step], range(512)), number=1, repeat=20))


def main(folder: Path, rounds: int) -> None:
    subprocess.run([sys.executable, "-c", PREPARE, "--prefix", folder], check=True, stdout=subprocess.DEVNULL)
    lines = [line for file in sorted(folder.glob("text/*/*/*.jsonl")) for line in file.read_bytes().splitlines(True)]
    tokenizer, small, large, prefix = next(folder.glob("bpe-*")), folder / "a.jsonl", folder / "b.jsonl", folder / "out"
    write_corpus(lines, small, 100)
    write_corpus(lines, large, 1000)
    methods = "encode_batch", "encode_batch_fast"
    runs = [
        (*with_stepstone(small, tokenizer, prefix), *(with_library(small, tokenizer, method) for method in methods))
        for _ in range(rounds)
    ]
    ours, memory, *theirs = map(statistics.median, zip(*runs, strict=True))
    print("100 MB is done", file=sys.stderr)
    _, memory_large = with_stepstone(large, tokenizer, prefix)
    rows = [
        ("", "MB/s", "Stepstone's ratio", "peak memory"),
        ("Stepstone, 100 MB", f"{100 / ours:.2f}", "", f"{memory:.0f} MiB"),
        ("Stepstone, 1 GB", "", "", f"{memory_large:.0f} MiB"),
        *(
            (method, f"{100 / each:.2f}", f"{each / ours:.2f}", "")
            for method, each in zip(methods, theirs, strict=True)
        ),
    ]
    print(*columns(rows), sep="\n")
    for step in (1, 1_000_000):
        seconds = first_batch_seconds(next(prefix.glob("tokens-*")), step)
        print(f"opening the data and reading step {step:,}: {seconds:.3f} s")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), parser.parse_args().rounds)
