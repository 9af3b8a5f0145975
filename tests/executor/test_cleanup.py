"""Clean-up deletes only what was named or has not been used lately, and never the only copy of anything."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from executor.records.runs import RunRecord, last_references, read_runs
from executor.upkeep.cleanup import Choice, delete, find_garbage
from executor.upkeep.inventory import Inventory
from tests.support.ageing import let_days_pass

DAY = 86400
KEY = "q7Zx81mPa04LkT93vBn5"


def garbage(project, **choice):
    return find_garbage(Inventory(project.prefix), Choice(**choice))


def going(project, **choice):
    return sorted(
        each.step.state.name if each.step else "aside" for each in garbage(project, **choice) if not each.kept
    )


def follow_remedy(project, kept):
    (item,) = garbage(project, name=shlex.split(kept.kept.partition("pass --name")[2])[0])
    assert (item.path, item.kept) == (kept.path, None)
    delete(project.prefix, item)
    assert not [file for file in Path(item.path).rglob("*") if file.is_file() and "state" not in file.name]


def as_an_earlier_release_wrote_them(prefix):
    for file in Path(prefix).glob(".stepstone/aside/*/about"):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "found_files"}))


def test_patterns_match_names_and_whole_paths_but_no_hash(project):
    project.write("executor_main([step('big/x'), step('old', override_output_path='marin/x-7b3f00')])")
    path = project.run()["big/x"]["output_path"]
    inventory, key = Inventory(project.prefix), path.removeprefix(f"{project.prefix}/")
    for pattern in (key[-12:], key[:-3], r"\d|[a-f]{12}", "7b"):
        assert inventory.matching(pattern) == []
    for pattern in ("g/x$", key, f"^{key}$", f"{path}/"):
        assert [step.path for step in inventory.matching(pattern)] == [path]
    assert [step.state.name for step in inventory.matching("^marin/")] == ["old"]


def test_a_step_is_spared_for_30_days_after_any_variant_has_used_it(project):
    project.write("executor_main([step(name) for name in os.environ['NAMES']])")
    (project.folder / "fail-f").touch()
    project.run(NAMES="abf", status=1)
    let_days_pass(project.prefix, 20)
    project.run(NAMES="b")
    project.run(NAMES="c")
    assert going(project) == going(project, unreferenced=True) == []
    assert going(project, older_than_seconds=10 * DAY) == ["a", "f"]
    let_days_pass(project.prefix, 11)
    assert (going(project), going(project, unreferenced=True)) == (["f"], ["a", "f"])
    assert going(project, older_than_seconds=40 * DAY, unreferenced=True) == []
    assert going(project, older_than_seconds=DAY, unreferenced=True) == ["a", "b", "f"]
    assert going(project, older_than_seconds=DAY) == ["a", "b", "c", "f"]


def test_variants_that_run_at_once_lose_no_keys(tmp_path):
    def run(number):
        record = RunRecord.of_call(str(tmp_path), ["same"], None)
        record.write([{"key": f"step-{number}", "state": "done"}], {}, is_whole=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(24)))
    (record,) = read_runs(str(tmp_path))
    assert last_references([record]).keys() == {f"step-{number}" for number in range(24)}


def test_what_was_set_aside_stays_until_its_step_has_finished_again(project):
    project.write("executor_main([step('result'), step('saved', fn=commit_then_work), step('partial')])")
    failures = [project.folder / f"fail-{name}" for name in ("saved", "partial", "result")]
    for file in failures[:2]:
        file.touch()
    project.run(status=1)
    failures[2].touch()
    project.run("--force", ".", status=1)
    for _ in range(2):
        kept = {each.note.partition(":")[0]: bool(each.kept) for each in garbage(project)}
        assert kept == {"result": True, "saved": True, "partial": False}
        as_an_earlier_release_wrote_them(project.prefix)
    follow_remedy(project, next(each for each in garbage(project) if each.note.startswith("saved")))
    failures[2].unlink()
    path = project.run(status=1)["result"]["output_path"]
    assert going(project) == ["aside"] * 2
    Path(path, "value").unlink()
    assert going(project) == ["aside"]


def test_files_that_stepstone_never_made_go_only_by_exact_name(project):
    project.write("""
        given = [step(name, override_output_path=f"raw/{name}") for name in ("adopted", "found")]
        executor_main([*given, step("added"), step("unrecorded"), step("plain")])
    """)
    paths = {step["name"]: Path(step["output_path"]) for step in project.plan().json["steps"]}
    for name in ("adopted", "found", "unrecorded"):
        paths[name].mkdir(parents=True)
        (paths[name] / "labels").write_text("precious")
    project.run("--accept", "adopted")
    (paths["added"] / "labels").write_text("precious")
    (paths["plain"] / "value.1a2b3c4d.tmp").touch()
    assert going(project) == []
    assert going(project, name=".") == going(project, older_than_seconds=0) == ["plain", "unrecorded"]
    assert (going(project, name="found"), going(project, name="foun")) == (["found"], [])

    project.run("--force", "adopted|found|added")
    for _ in range(2):
        assert [bool(each.kept) for each in garbage(project)] == [True] * 4
        as_an_earlier_release_wrote_them(project.prefix)
    (paths["plain"] / "labels").write_text("precious")
    for kept in garbage(project) + garbage(project, name="^pl"):
        follow_remedy(project, kept)
    assert not list(Path(project.prefix).rglob("labels"))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_runs_record_shows_no_secret(tmp_path, is_old):
    flags = {"api_key": KEY, "data": f"https://me:{KEY}@host/a", "sort_key": "length", "password": "None"}
    record = RunRecord.of_script(str(tmp_path), [], None, flags)
    drift = [f'API_KEY: "{KEY[:16]}…" → "{KEY[::-1]}"', f'["hub_token"]: None → "{KEY}"', 'sort_key: "a" → "b"']
    record.content["arguments"] |= flags if is_old else {}
    record.write([{"key": "a", "state": "cached", "drift": drift if is_old else drift[2:]}], {}, is_whole=True)
    (run,) = read_runs(str(tmp_path))
    shown = json.dumps(run) if is_old else (tmp_path / ".stepstone/runs" / run["id"]).read_text()
    assert KEY[:16] not in shown and KEY[::-1] not in shown
    assert (run["arguments"]["sort_key"], run["arguments"]["password"]) == ("length", "None")
    assert run["steps"][0]["drift"][-1] == drift[-1]
