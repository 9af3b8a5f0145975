"""A cached step that would now be made differently says so."""

import shutil

import pytest

from tests.support.project import output

HELPERS = """
LIMIT = 3
UNUSED = 1

def clip(number):
    'Keep it small.'
    return min(number, LIMIT)

def unused():
    return 1
"""
EXPERIMENT = """
import helpers

def clipped(config):
    write(config, "value", str(helpers.clip(10)))

executor_main([step("a", fn=clipped)])
"""


def test_a_changed_plain_field_is_drift_with_both_values(project):
    project.write("executor_main([step('b', step('a', plain=0.003))])")
    path = project.run()["a"]["output_path"]
    project.edit("0.003", "0.001")
    for result in (project.plan(), project.run(status=1)):
        assert (result["a"]["state"], result["a"]["output_path"]) == ("cached", path)
        assert result.drift("a") == ['["plain"]: 0.003 → 0.001']
        assert "0.003 → 0.001" in result.text
    project.plan("--strict", status=1)
    project.run("--strict", status=1)
    assert project.ran() == ["a", "b"]


def test_an_accepted_drift_stays_accepted_and_a_further_one_shows(project):
    project.write("executor_main([step('b', step('a', plain=1))])")
    project.run()
    project.edit("plain=1", "plain=2")
    project.plan("--accept", "^a")
    assert project.plan().drift("a")
    project.run("--accept", "^a")
    assert project.run("--strict").states == {"a": "cached", "b": "cached"}
    project.edit("plain=2", "plain=3")
    assert project.plan().drift("a") == ['["plain"]: 1 → 3']
    assert project.ran() == ["a", "b"]


def test_runtime_values_are_no_drift(project):
    project.write("executor_main([step('a', plain=unversioned(1))])")
    project.run()
    project.edit("(1)", "(2)")
    assert project.run("--strict").states == {"a": "cached"}
    project.edit("unversioned(2)", "3")
    assert project.plan().drift("a") == ['["plain"]: 1 → 3']


@pytest.mark.parametrize(
    ("file", "old", "new", "drift"),
    [
        ("helpers.py", "LIMIT = 3", "LIMIT = 4", ["code of LIMIT changed"]),
        ("helpers.py", "min(", "max(", ["code of clip changed"]),
        ("experiment.py", "clip(10)", "clip(2)", ["code of clipped changed"]),
        ("helpers.py", "'Keep it small.'", "# Another remark.", []),
        ("helpers.py", "min(number, LIMIT)", "min(\n  number,LIMIT,\n)", []),
        ("helpers.py", "clip(number)", "clip(number: int) -> int", []),
        ("helpers.py", "UNUSED = 1", "UNUSED = 2", []),
        ("helpers.py", "return 1", "return 2", []),
        ("experiment.py", "import helpers", "\n\nimport helpers  # moved down", []),
    ],
)
def test_edits_to_code(project, file, old, new, drift):
    project.write(HELPERS, "helpers.py")
    project.write(EXPERIMENT)
    project.run()
    project.edit(old, new, file)
    after = project.plan()
    assert (after["a"]["state"], after.drift("a")) == ("cached", drift)


def test_a_helper_imported_inside_the_function_is_seen(project):
    project.write(HELPERS, "library/helpers.py")
    project.write("""
        def clipped(config):
            from library.helpers import clip
            write(config, "value", str(clip(10)))
        executor_main([step("a", fn=clipped)])
    """)
    assert output(project.run()["a"]) == "3"
    project.edit("LIMIT = 3", "LIMIT = 4", "library/helpers.py")
    assert project.plan().drift("a") == ["code of LIMIT changed"]


def test_what_a_closure_or_a_partial_carries_is_seen(project):
    project.write("""
        from functools import partial
        def scaled(factor):
            return lambda config: write(config, "value", str(factor))
        def given(config, factor):
            write(config, "value", str(factor))
        executor_main([step("a", fn=scaled(11)), step("b", fn=partial(given, factor=11))])
    """)
    project.run()
    project.edit("11", "12")
    after = project.plan()
    assert after.drift("a")
    assert after.drift("b")


SHOW = "def show(config):\n    write(config, 'value', str({}))\n"


@pytest.mark.parametrize(
    ("source", "options", "drifts"),
    [
        ("@dataclass\nclass Hyper:\n    rate: int = 111\n" + SHOW.format("Hyper().rate"), "fn=show", True),
        ("def build():\n    global N\n    N = 111\nbuild()\n" + SHOW.format("N"), "fn=show", True),
        ("import json\nC = json.load(open('numbers.json'))\n" + SHOW.format("C[0]"), "fn=show", True),
        (
            "R = {}\ndef register(f):\n    R['f'] = f\n@register\ndef f():\n    return 111\n" + SHOW.format("R['f']()"),
            "fn=show",
            True,
        ),
        ("@dataclass(slots=True)\nclass Job:\n    n: int\n    def __call__(self, config): pass\n", "fn=Job(111)", True),
        ("class Filter:\n    def __init__(self, n):\n        self._n = n\n", "plain=Filter(111)", True),
        ("", "plain='model-111', env_vars={'GROUP': 'model-111'}", True),
        ("os.environ['MODEL'] = 'model-111'\n", "plain='model-111', env_vars=['MODEL']", True),
        ("def show(config):\n    n: '111' = 3\n", "fn=show", False),
        ("import logging\nlog = logging.getLogger()\nlog.info('111')\n" + SHOW.format("log.level"), "fn=show", False),
    ],
    ids=["default", "global", "file", "registry", "slots", "private", "variable", "listed", "annotation", "logger"],
)
@pytest.mark.slow
def test_numbers_that_hide_from_a_plain_reading(project, source, options, drifts):
    for number in ("111", "222"):
        (project.folder / "numbers.json").write_text(f"[{number}]")
        project.write(f"{source}executor_main([step('a', {options})])".replace("111", number))
        run = project.run(status=int(drifts and number == "222"))
    assert (run["a"]["state"], bool(run.drift("a"))) == ("cached", drifts)


def test_a_queued_step_runs_the_code_that_was_planned(project):
    project.write(HELPERS, "helpers.py")
    project.write(EXPERIMENT.replace('step("a",', 'step("a", step("first"),'))
    run = project.start_held("first")
    project.edit("LIMIT = 3", "LIMIT = 4", "helpers.py")
    project.let_go("first")
    assert output(run.finish()["a"]) == "3"
    assert project.plan().drift("a") == ["code of LIMIT changed"]


def test_an_input_redone_by_another_experiment_is_drift(project):
    project.write("executor_main([step('b', step('a'))])")
    project.run()
    project.edit("step('b', step('a'))", "step('a', fn=lambda config: write(config, 'value', 'new'))")
    key = project.run("--force", "a")["a"]["output_path"].rpartition("/")[2]
    project.edit("[step('a'", "[step('b', step('a'"), project.edit("))])", ")))])")
    assert [step["name"] for step in project.stepstone("ls").json["steps"] if step["drift"]] == ["b"]
    assert project.plan().drift("b") == [f"input {key} was redone"]


def test_a_nonblocking_input_is_not_run_and_its_advance_is_drift(project):
    project.write("a = step('a'); executor_main([step('b', a.nonblocking())])")
    assert output(project.run()["b"]) == "b(0,nothing)"
    assert project.ran() == ["b"]
    project.edit("([step", "([a, step")
    project.run(status=1)
    assert "has advanced: nothing → finished" in project.plan().drift("b")[0]


def test_partial_output_is_kept_for_the_same_config_and_set_aside_for_another(project):
    project.write("""
        def append(config):
            write(config, "tries", read(config["out"], "tries") + "+")
            work(config)
        executor_main([step("a", plain=1, fn=append)])
    """)
    (project.folder / "fail-a").touch()
    project.run(status=1)
    assert output(project.run(status=1)["a"], "tries") == "nothing++"
    (project.folder / "fail-a").unlink()
    project.edit("plain=1", "plain=2")
    run = project.run()
    assert output(run["a"], "tries") == "nothing+"
    assert 'starting clean, since ["plain"]: 1 → 2' in run.text


@pytest.mark.parametrize(("flag", "saved"), [("--accept", "1"), ("--force", "2")])
def test_committed_progress_is_never_spliced_in_silence(project, flag, saved):
    project.write("executor_main([step('a', plain=1, fn=commit_then_work)])")
    project.start_held("a").kill_everything()
    project.let_go("a")
    project.ran()
    project.edit("plain=1", "plain=2")
    refused = project.run(status=1)
    assert "--accept" in refused["a"]["reason"]
    assert (project.ran(), output(refused["a"], "saved")) == ([], "1")
    assert output(project.run(flag, "a")["a"], "saved") == saved
    project.run("--strict")


def test_drift_that_was_accepted_in_parts_is_not_accepted_as_a_whole(project):
    project.write("executor_main([step('a', plain=[int(digit) for digit in os.environ['DIGITS']])])")
    for digits in ("11", "21", "12"):
        project.run("--accept", "a", DIGITS=digits)
    assert project.plan(DIGITS="22").drift("a") == ['["plain"][0]: 1 → 2']


def test_a_value_that_changes_after_its_source_was_accepted_is_drift(project):
    project.write("N = int(os.environ['N'])\nexecutor_main([step('a', fn=lambda config: N)])")
    project.run(N="1")
    project.edit("int(", "1 + int(")
    project.run("--accept", "a", N="1")
    assert project.plan(N="2").drift("a") == ["N: 2 → 3"]


UNSTEADY = "a = step('a', fn=lambda config: write(config, 'value', str(time.time())))\n"


def test_an_input_that_is_made_again_differently_blocks_what_was_made_from_it(project):
    project.write(
        UNSTEADY + "b = step('b', a); executor_main([b, *[step('c', a), step('d', b)] * ('MORE' in os.environ)])"
    )
    key = (path := project.run()["a"]["output_path"]).rpartition("/")[2]
    shutil.rmtree(path)
    project.ran()
    assert "must come out the same" in project.plan("--strict", MORE="1").text
    run = project.run(status=1, MORE="1")
    assert (run.drift("b"), run.states["d"], project.ran()) == ([f"input {key} was redone"], "blocked", ["c"])
    shutil.rmtree(path)
    project.run("--accept", "^[bc]", MORE="1")
    assert project.run("--strict", MORE="1").states == dict.fromkeys("bcd", "cached") | {"a": "unneeded"}


def test_an_input_that_vanishes_during_a_run_is_judged_when_it_has_been_remade(project):
    project.write(UNSTEADY + "executor_main([step('b', a), step('c', a, step('slow'))])")
    path = project.run("--run-only", "b")["a"]["output_path"]
    run = project.start_held("slow")
    shutil.rmtree(path)
    project.let_go("slow")
    assert run.finish(1).drift("b") == [f"input {path.rpartition('/')[2]} was redone"]


def test_an_input_that_is_gone_with_all_record_of_it_is_named(project):
    project.write("executor_main([step('b', step('a'))])")
    shutil.rmtree(project.run()["a"]["output_path"])
    shutil.rmtree(f"{project.prefix}/.stepstone")
    assert "cannot be checked" in project.plan("--strict")["a"]["untracked"][0]
    project.run("--accept", "^a")
    assert project.plan("--strict")["a"]["untracked"] == []
    project.edit("step('a')", "step('a', plain=1)")
    assert project.plan().drift("a") == ['["plain"]: None → 1']
