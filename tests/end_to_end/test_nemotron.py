"""exp4021's full-scale data graph, with its caps scaled down, against a stand-in for Common Crawl and the hub."""

import gzip
import itertools
import json
import random
import threading

import pytest
from tokenizers import Tokenizer

from steps.data.nemotron import PALOMA_SUBSETS
from tests.support.corpus import documents, ids_in, packed, tokenizer_files
from tests.support.project import output
from tests.support.web import TOKEN, Site

ROOT = "contrib/Nemotron/Nemotron-CC/data-jsonl"
SPLITS = {
    "high-actual": "quality=high/kind=actual/kind2=actual",
    "high-synthetic": "quality=high/kind=synthetic/kind2=distill",
    "medium-high": "quality=medium-high/kind=actual/kind2=actual",
    "medium": "quality=medium/kind=actual/kind2=actual",
    "medium-low": "quality=medium-low/kind=actual/kind2=actual",
    "low-actual": "quality=low/kind=actual/kind2=actual",
    "low-synthetic": "quality=low/kind=synthetic/kind2=wrap_medium",
}
EXPERIMENT = """
from experiments.exp4021 import LOCAL
from steps import *
data = nemotron_mixture(scale=4e-6, mirror=os.environ["MIRROR"])
model = replace(LOCAL.model, vocab_size=320, num_experts=0, shared_expert_intermediate_dim=0, num_layers=1, max_seq_len=32)
run = train_step("run", replace(LOCAL, model=model, data=data, steps=5))
executor_main([evaluate_step("scores", run, {"ptb": data.validation["paloma/ptb"]})])
"""


@pytest.fixture
def site():
    with Site() as site:
        for split, folder in SPLITS.items():
            for part in range(3):
                name = f"{ROOT}/{folder}/CC-MAIN-2020-05-part-0000{part}.jsonl.zstd"
                site.files[name] = packed(name, documents(400, f"<{split}/{part}>"))
        site.files[f"{ROOT}.paths.gz"] = gzip.compress("\n".join(site.files).encode())
        starcoder, proofs = (
            "datasets/bigcode/starcoderdata/resolve/9fc30b5",
            "datasets/EleutherAI/proof-pile-2/resolve/901a927",
        )
        site.files[f"{starcoder}/README.md"] = b"not data"
        for language in ("python", "c"):
            site.files[f"{starcoder}/{language}/train-00000-of-00001.parquet"] = packed(
                "a.parquet", documents(200), "content"
            )
        for split in ("train", "test"):
            site.files[f"{proofs}/arxiv/{split}/arXiv_000.jsonl.zst"] = packed("a.zst", documents(200, f"<{split}>"))
        for subset in PALOMA_SUBSETS:
            site.files[f"datasets/allenai/paloma/resolve/65cd6fc/{subset}/val/val-00000000.jsonl.gz"] = packed(
                "a.gz", documents(5, subset)
            )
        for name, data in tokenizer_files().items():
            site.files[f"meta-llama/Llama-3.1-8B/resolve/d04e592bb4f6aa9cfee91e2e20afa771667e1d4b/{name}"] = data
        site.gated = {"meta-llama/Llama-3.1-8B", "bigcode/starcoderdata", "allenai/paloma"}
        yield site


@pytest.mark.slow
def test_through_gates_dropped_connections_and_a_kill(project, site):
    project.write(EXPERIMENT)
    project.env |= {"MIRROR": site.url, "HF_ENDPOINT": site.url, "HF_HOME": str(project.folder / "hub"), "HF_TOKEN": ""}
    project.plan()
    assert site.fetched == []
    for gated in ("meta-llama/Llama-3.1-8B", "bigcode/starcoderdata"):
        assert f"{gated} is gated; accept its terms" in (error := project.run(status=2).json["error"])
        assert "HF_TOKEN" in error
        site.gated.remove(gated)

    rng, requests, reached = random.Random(0), itertools.count(), threading.Event()
    site.cut_after = lambda path: rng.randint(500, 4000) if "tokenizer" not in path and rng.random() < 0.3 else None
    site.before_sending = lambda path: reached.set() if ROOT in path and next(requests) == 12 else None
    first = project.start(HF_TOKEN=TOKEN)
    first.until(reached.is_set)
    first.kill_everything()
    run = project.run(HF_TOKEN=TOKEN)

    assert {"cached", "done"} == set(run.states.values())
    tokenizer = Tokenizer.from_str(tokenizer_files()["tokenizer.json"].decode())
    for split in SPLITS:
        text = tokenizer.decode(ids_in(run[f"tokens/nemotron-cc/{split}"]))
        assert [text.count(f"file<{split}/{part}> doc0 ") for part in range(3)] == [1, 1, 1]
        assert text.count("file<") <= text.count(f"file<{split}") + 3  # A cap may cut a label short.
    assert [len(ids_in(run[f"tokens/{name}"])) for name in ("nemotron-cc/medium", "starcoderdata")] == [20_000, 2000]
    assert "<test>" not in tokenizer.decode(ids_in(run["tokens/proof-pile-2"]))
    result, scores = json.loads(output(run["run"], "result.json")), json.loads(output(run["scores"], "evaluation.json"))
    assert all(result[f"eval/paloma/{subset}/bpb"] > 0 for subset in PALOMA_SUBSETS)
    assert scores["eval/ptb/bpb"] == pytest.approx(result["eval/paloma/ptb/bpb"], rel=1e-5)
