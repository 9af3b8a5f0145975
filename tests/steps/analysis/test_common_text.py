"""Runs are ranked on the same text, and in the direction of their metric."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from executor import Finished, InputError
from executor.graph import Graph
from executor.search import Search
from steps import HarnessTask, Portion, Source, best_step, compare_step, task_step, text_mixture, train_step
from steps.analysis.passages import bytes_at_ends, common_passages
from steps.formats.task_scores import TaskScores, write_task_scores
from steps.formats.tokens.token_reader import TokenCache
from tests.support.project import output
from tests.support.training import DENSE, counting_mixture, tiny_config, write_cache


def scoring_steps_of(runs):
    return [node.key for node in Graph([compare_step("c", runs)], "/prefix").nodes if "common-text/" in node.name]


def test_only_runs_that_disagree_are_scored_again_and_those_with_no_common_text_are_refused(tmp_path):
    config = tiny_config(data=counting_mixture(tmp_path))
    one = train_step("one", config)
    assert scoring_steps_of({"one": one, "other": train_step("other", replace(config, steps=20))}) == []
    for changes in ({"batch_size": 4}, {"overlap": 2}, {"model": replace(DENSE, max_seq_len=32)}):
        other = train_step("other", replace(config, **changes))
        assert len(keys := scoring_steps_of({"one": one, "other": other})) == 2
        assert sorted(keys) == sorted(scoring_steps_of({"a": other, "b": one}))
    elsewhere = replace(config, data=text_mixture(Source("gs://bucket/a.txt", revision="v1"), 300))
    for compare in (compare_step, best_step):
        with pytest.raises(InputError, match="none in common"):
            compare("c", {"one": one, "other": train_step("other", elsewhere)})


@pytest.mark.parametrize(("start", "end", "most"), [(0.9, 1, None), (0, 0.2, None), (0.3, 0.9, 1000), (0, 1, 1000)])
def test_two_tokenizers_get_the_same_bytes(tmp_path, start, end, most):
    """An id stands for that many bytes. The second tokenizer is better on the later half, so equal fractions differ."""
    portions = []
    for name, ids in {"fine": [1] * 40_000, "coarse": [2] * 10_000 + [5] * 4000}.items():
        portions.append(Portion(write_cache(tmp_path / name, ids, vocab_size=6), start, end))
        np.arange(6, dtype="<u2").tofile(tmp_path / name / "token_bytes.bin")

    def spans(own):
        whole = TokenCache(own.tokens)
        offsets = np.cumsum([0, *whole.read(0, len(whole))])
        passages = common_passages(own, portions, most, seq_len=4)
        assert all(start <= each.start < each.end <= end for each in passages)
        return np.array([[offsets[round(at * len(whole))] for at in (each.start, each.end)] for each in passages])

    fine, coarse = map(spans, portions)
    assert np.abs(fine - coarse).max() < 5
    assert len(fine) == (7 if most else 1)
    if not most:
        assert fine.tolist() == [[36_000, 40_000] if start else [0, 5600]]


def test_a_long_token_at_the_end_of_a_passage_is_allowed_for(tmp_path):
    cache = write_cache(tmp_path / "tokens", [1] * 50 + [200] + [1] * 49, vocab_size=201)
    np.arange(201, dtype="<u2").tofile(tmp_path / "tokens" / "token_bytes.bin")
    assert bytes_at_ends([Portion(cache, 0.5, 1)]) == (1 + 200) + 1


@pytest.mark.parametrize(
    ("metric", "stated", "winner"),
    [("acc", {}, "high"), ("ter", {}, "low"), ("slips,strict", {"slips": False}, "low"), ("loss", {}, "low")],
)
def test_a_metric_knows_its_direction(tmp_path, metric, stated, winner):
    pytest.importorskip("lm_eval")
    config = tiny_config(data=counting_mixture(tmp_path))
    steps = {
        name: task_step(name, train_step(f"{name}-run", config), {"t": HarnessTask("t")}) for name in ("high", "low")
    }
    graph = Graph([compare := compare_step("compare", steps)], str(tmp_path))
    for name, value in {"high": 0.9, "low": 0.1}.items():
        scores = TaskScores({metric: value, "odd": value}, {metric: None, "odd": None}, [], "same", stated)
        write_task_scores(graph.by_step[steps[name]].path, {"t": scores})

    def choose(metric):
        search = Search(best_step("best", steps, metric=metric))
        search.resume(lambda step: Finished(step, graph.by_step[step].path, "success"))
        return search.decision.step.name

    assert choose(f"t/{metric}") == f"{winner}-run"
    assert choose(lambda figures: -figures["t/odd"]) == "high-run"
    with pytest.raises(InputError, match="not known whether a higher t/odd is better"):
        choose("t/odd")
    compare.fn(replace((node := graph.by_step[compare]).config, runs=[]))
    found = json.loads(Path(node.path, "comparison.json").read_text())["tasks"]["t"]
    assert (found[metric]["lead"]["of"], found["odd"]["lead"]) == (winner, None)


@pytest.mark.slow
def test_runs_of_two_tokenizers_are_ranked_in_bits_per_byte_of_one_text(project):
    words = random.Random(0).choices(["alpha", "beta", "gamma", "delta", "epsilon"], k=2300)
    (project.folder / "train.txt").write_text(" ".join(words[:2000]))
    (project.folder / "held.txt").write_text(held := " ".join(words[2000:]))
    project.write("""
        from steps import *
        def run(name, size, sequences, rate=0.02):
            tokenizer = bpe_step(f"bpe{size}", "train.txt", vocab_size=size)
            train, held = (tokenize_step(f"{part}{size}", f"{part}.txt", tokenizer=tokenizer) for part in ("train", "held"))
            model = ModelConfig(vocab_size=size, hidden_dim=8, intermediate_dim=8, num_layers=1, num_heads=1, max_seq_len=8)
            data = Mixture(components={"text": Component(tokens=train)}, validation={"held": held})
            settings = {"optimizer": AdamConfig(learning_rate=rate), "eval": EvalConfig(max_eval_batches=sequences)}
            return train_step(name, TrainConfig(model=model, data=data, steps=8, batch_size=4, **settings))
        runs = {"fine": run("fine", 258, 1), "coarse": run("coarse", 275, None), "wild": run("wild", 258, 1, 1e30)}
        def judge(config):
            return {"wins": len(config["run"])}
        own = {name: ExecutorStep(f"judge/{name}", judge, {"run": runs[name]}) for name in ("fine", "coarse")}
        searches = {
            "default": best_step("default", runs),
            "worst": best_step("worst", runs, metric=lambda run: run["eval/bpb"], maximize=True),
            "own": best_step("own", own, metric="wins"),
        }
        chosen = [ExecutorStep(f"chose-{name}", print, search) for name, search in searches.items()]
        executor_main([compare_step("compare", runs), *chosen])
    """)
    done = project.run()
    found = json.loads(output(done["compare"], "comparison.json"))
    whole = json.loads(output(done["coarse"], "result.json"))["eval/bpb"]
    assert found["runs"]["coarse"]["bits_per_byte"] == pytest.approx(whole, rel=1e-5)
    assert (found["lead"]["of"], found["lead"]["measure"]) == ("coarse", "bits_per_byte")
    assert found["runs"]["wild"]["outcome"] == "diverged"
    for name in ("fine", "coarse"):
        scored = json.loads(output(done[f"common-text/{name}"], "common_scores.json"))["bytes"]["held"]
        assert len(held) - len("epsilon") <= scored < len(held)  # The first token is given.
    winners = {name: done[name]["reason"] for name in ("default", "worst", "own")}
    assert winners == {"default": "chose coarse", "worst": "chose fine", "own": "chose fine"}
