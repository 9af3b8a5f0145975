"""Steps that are chosen by results, seen by what ran."""

import pytest

from tests.support.project import output, slow_in_buckets

COUNTING = """
def count():
    for number in range(1, 99):
        trial = yield step(f"try/{number}", data, value=number)
        if int(read(trial.path, "value").split("(")[1].split(",")[0]) >= int(os.environ.get("ENOUGH", 3)):
            return Decision(step("try/2", data, value=2), f"tried {number}", ["mind the edge"])

data = step("data")
best = search_step("search", count)
executor_main([step("after", best, step("other"))])
"""


@slow_in_buckets
def test_one_at_a_time_it_runs_to_the_end_and_what_follows_hashes_the_winner(anywhere):
    anywhere.write(COUNTING)
    plan = anywhere.plan()
    assert plan.states == dict.fromkeys(["data", "try/1", "other", "search", "after"], "todo")
    assert (plan["after"]["output_path"], plan["after"]["reason"]) == (None, "its path waits for search")
    run = anywhere.run("--max-concurrent", 1)
    assert anywhere.ran() == ["after", "data", "other", "try/1", "try/2", "try/3"]
    assert output(run["after"]) == "after(0,try/2(2,data(0)),other(0))"
    assert (run["search"]["state"], run["search"]["output_path"]) == ("done", run["try/2"]["output_path"])

    longer = anywhere.run(ENOUGH="4")
    assert (anywhere.ran(), longer["after"]["state"]) == (["try/4"], "cached")
    assert "tried 4\nWARNING: mind the edge" in longer.text
    anywhere.write("executor_main([step('after', step('try/2', step('data'), value=2), step('other'))])")
    assert set(anywhere.plan().states.values()) == {"cached"}


def test_a_killed_search_repeats_no_finished_trial(project):
    project.write(COUNTING)
    (project.folder / "hold-try").mkdir()
    project.start_held("try/3").kill_everything()
    assert project.ran() == ["data", "other", "try/1", "try/2", "try/3"]
    assert project.plan().states.items() >= {"try/2": "cached", "try/3": "resume", "search": "todo"}.items()
    project.let_go("try/3")
    project.run()
    assert project.ran() == ["after", "try/3"]
    assert set(project.run().states.values()) == {"cached"}


def test_a_search_waits_for_no_step_but_its_own(project):
    project.write(COUNTING)
    run = project.start_held("other")
    run.until("done      try/3")
    project.let_go("other")
    assert run.finish()["after"]["state"] == "done"


@pytest.mark.slow
def test_force_reaches_the_trials_that_are_not_known_yet(project):
    project.write(COUNTING)
    project.run(), project.ran()
    project.run("--force", "try/1")
    assert project.ran() == ["try/1"]
    project.run("--force", "data")
    assert project.ran() == ["data"]
    project.edit(
        'data = step("data")', 'data = step("data", fn=lambda config: (work(config), write(config, "more", "")))'
    )
    project.run("--force", "data")
    assert project.ran() == ["data", "try/1", "try/2", "try/3"]


def test_run_only_takes_a_trial_or_a_whole_search(project):
    project.write(COUNTING)
    assert project.run("--run-only", "try/1").states.items() >= {"try/2": "unneeded", "search": "unneeded"}.items()
    project.run("--run-only", "search")
    assert project.ran() == ["data", "try/1", "try/2", "try/3"]


@pytest.mark.slow
def test_an_input_that_was_cleaned_up_is_not_redone_for_a_step_that_turns_out_cached(project):
    project.write(COUNTING)
    project.run(), project.ran()
    assert not project.stepstone("gc", "--unreferenced", "--older-than", "0s").json["items"]
    project.stepstone("gc", "--name", "^other", "--delete")
    project.run(ENOUGH="4")
    assert project.ran() == ["try/4"]


def test_a_failed_trial_blocks_the_search_and_what_follows(project):
    project.write(COUNTING)
    (project.folder / "fail-try").mkdir()
    (project.folder / "fail-try/2").touch()
    run = project.run(status=1)
    assert [(run[name]["state"], run[name]["reason"]) for name in ("search", "after")] == [
        ("blocked", "try/2 failed")
    ] * 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("yield 'text'", "a search yields a step"),
        ("return None", "a search returns the step that it chose"),
        ("yield step('../outside')", "stays inside the prefix"),
        ("yield step('loop', best)", "cannot form a cycle"),
        ("yield step('large', resources=ResourceConfig.with_tpu('v5p-8'))", "this machine has no TPU"),
    ],
)
def test_a_search_that_goes_wrong_lets_other_work_finish(project, second, message):
    project.write(f"""
        def decide():
            yield step("first")
            {second}
        best = search_step("search", decide)
        executor_main([step("after", best), step("long")])
    """)
    run = project.start_held("long")
    run.until(message)
    project.let_go("long")
    assert run.finish(1).states.items() >= {"first": "done", "long": "done", "after": "blocked"}.items()


def test_a_search_that_raises_holds_up_no_other_now_or_later(project):
    project.write("""
        def broken():
            yield step("first")
            raise InputError("nothing will do")
        def sound():
            yield step("first")
            return (yield step("second", value=os.environ.get("VALUE"))).step
        executor_main([search_step("broken", broken), search_step("sound", sound)])
    """)
    for value in "12":
        run = project.run(status=1, VALUE=value)
        assert run.states.items() >= {"broken": "failed", "sound": "done"}.items()
        assert run.text.count("error: step 'broken': nothing will do") == 1


def test_a_force_that_is_cut_short_is_remembered_for_the_trials_that_it_hid(project):
    project.write(COUNTING)
    project.run()
    (project.folder / "hold-try").mkdir()
    project.start_held("try/1", "--force", "try/1", "--force", "try/[23]").kill_everything()
    project.let_go("try/1"), project.ran(), project.run()
    assert project.ran() == ["try/1", "try/2", "try/3"]


def test_gc_spares_what_an_undecided_search_may_come_back_to(project):
    project.write(COUNTING)
    project.run()
    (project.folder / "hold-try").mkdir()
    project.start_held("try/4", ENOUGH="4").kill_everything()
    assert not project.stepstone("gc", "--unreferenced", "--older-than", "0s").json["items"]


def test_every_trial_keeps_the_checkpoint_that_a_branch_of_the_winner_will_need(project):
    project.write("""
        from steps.training.given_runs import after_searches

        def tell(config):
            write(config, "value", str(current_attempt().held_checkpoints()))

        def decide():
            yield step("one", fn=tell)
            return (yield step("two", fn=tell)).step

        @dataclass(frozen=True)
        class Twig:
            parent: str
            at: int
            out: str = this_output_path()
            def starts_from(self):
                return {self.parent: self.at}

        @after_searches
        def twig(name, parent, *, at):
            return ExecutorStep(name, lambda config: tell(vars(config)), Twig(parent, at))

        executor_main([twig("last", parent=twig("next", search_step("best", decide), at=4), at=9)])
    """)
    run = project.run()
    assert [output(run[name]) for name in ("one", "two", "next", "last")] == ["{4}", "{4}", "{9}", "set()"]


def test_a_parent_that_is_forced_is_not_judged_by_the_checkpoints_that_it_had(project):
    project.write("""
        @dataclass(frozen=True)
        class Twig:
            parent: str
            advise: str = "a field, and no method"
            def starts_from(self):
                return {self.parent: 7}
            def check_inputs(self):
                if read(self.parent, "value") == "set()":
                    raise InputError("it has no such checkpoint")

        parent = step("parent", fn=lambda config: write(config, "value", str(current_attempt().held_checkpoints())))
        executor_main([ExecutorStep("twig", print, Twig(parent))] if "TWIG" in os.environ else [parent])
    """)
    project.run()
    assert "no such checkpoint" in project.run(status=2, TWIG="1").text
    assert project.run("--force", "parent", TWIG="1")["twig"]["state"] == "done"


@pytest.mark.slow
def test_a_step_that_a_branch_starts_from_outlives_gc_for_as_long_as_the_branch(project):
    project.write("""
        @dataclass(frozen=True)
        class Twig:
            parent: str
            def starts_from(self):
                return {self.parent: 7}

        def tell(config):
            write(config, "value", str(current_attempt().held_checkpoints()))

        parent = step("parent", fn=tell)
        executor_main([ExecutorStep("twig", print, Twig(parent))])
    """)
    assert output(project.run("--run-only", "parent")["parent"]) == "{7}"
    for _ in ("before the branch has run", "and after"):
        (item,) = project.stepstone("gc", "--name", "parent", "--delete").json["items"]
        assert "starts from its checkpoint" in item["kept"]
        assert project.run()["parent"]["state"] == "cached"
    assert [item["kept"] for item in project.stepstone("gc", "--name", ".", "--delete").json["items"]] == [None, None]
