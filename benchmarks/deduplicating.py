"""A whole MinHash `dedup_step` process beside datatrove's four stages, and its memory on ten times the text.

./run -m benchmarks.deduplicating [--peer-megabytes 20]

datatrove 0.10.1 needs spacy, orjson and xxhash<4 for this.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from infra.table import columns

OURS = """
import sys
from executor import executor_main
from steps import dedup_step
executor_main([dedup_step("unique", sys.argv[1], "minhash")], argv=["--prefix", sys.argv[2]])
"""
THEIRS = """
import os, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
source, out = sys.argv[1:]
stages = [
    ([JsonlReader(source), minhash.MinhashDedupSignature(f"{out}/signatures")], 2),
    ([minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], 14),
    ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
    ([JsonlReader(source), minhash.MinhashDedupFilter(f"{out}/remove"), JsonlWriter(f"{out}/unique")], 2),
]
for number, (stage, tasks) in enumerate(stages):
    workers = min(tasks, len(os.sched_getaffinity(0)))
    LocalPipelineExecutor(stage, tasks, workers, f"{out}/log-{number}", start_method="fork").run()
"""


def write_corpus(folder: Path, megabytes: int) -> Path:
    """Two files of documents with 100 to 900 words of Zipf's frequencies. Each tenth repeats the one before."""
    random = np.random.default_rng(0)
    words = np.array(["".join(map(chr, random.integers(97, 123, 2 + n % 8))) for n in range(50_000)], object)
    folder.mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        with (folder / name).open("w") as file:
            while file.tell() < megabytes * 500_000:
                ranks = [len(words) ** random.random(random.integers(100, 900)) for _ in range(9)]
                texts = [" ".join(words[each.astype(int)]) for each in ranks]
                file.writelines(json.dumps({"text": text}) + "\n" for text in (*texts, f"{texts[-1]} again"))
    return folder


def measure(program: str, corpus: Path) -> tuple[float, float]:
    """Return the seconds, and the most that any one process had resident, in MiB."""
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryFile("w+") as log:
        began, peak = time.perf_counter(), 0
        main = psutil.Popen([sys.executable, "-c", program, corpus, output], stdout=log, stderr=subprocess.STDOUT)
        while main.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, *(each.memory_info().rss for each in (main, *main.children(recursive=True))))
            time.sleep(0.1)
        if main.returncode:
            log.seek(0)
            sys.exit(log.read())
        return time.perf_counter() - began, peak / 2**20


def main(folder: Path, peer_megabytes: int) -> None:
    rows = [("", "MB", "seconds", "MB/s", "peak memory")]
    for megabytes in (peer_megabytes, 100, 1000):
        corpus = write_corpus(folder / str(len(rows)), megabytes)
        for name, program in {"Stepstone": OURS, **({"datatrove": THEIRS} if len(rows) == 1 else {})}.items():
            seconds, peak = measure(program, corpus)
            rows.append((name, str(megabytes), f"{seconds:.1f}", f"{megabytes / seconds:.2f}", f"{peak:.0f} MiB"))
    print(*columns(rows), sep="\n")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer-megabytes", type=int, default=20)
with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), parser.parse_args().peer_megabytes)
