"""What a user does at the terminal: debug, stop, follow, rename, and hand a result to a colleague."""

import re
import subprocess
import sys

import pexpect
import pytest

from executor.secrets import without_secrets
from tests.support.project import output, wait_until

BUGGY = """
def examine(config):
    hidden = 6 * 7
    if config["plain"] == "break":
        breakpoint()
    if config["plain"] == "raise":
        raise ValueError(f"no good: {hidden}")
    write(config, "value", str(hidden))

executor_main([step("buggy", step("first"), fn=examine, plain=os.environ["MODE"])])
"""
COUNTS_UNTIL_STOPPED = """
def count(config):
    attempt = current_attempt()
    if attempt.checkpoint:
        return
    stopped = attempt.catch_stop()
    note(config["name"])
    for number in range(1, 10**6):
        attempt.progress(number, 10**6, "loss 1.5")
        print("line", number)
        time.sleep(0.05)
        if stopped():
            attempt.commit(number)
            raise Preempted

executor_main([step("after", step("long", fn=count)), step("other")])
"""


def at_a_terminal(project, *flags, **env):
    arguments = ["experiment.py", *flags]
    return pexpect.spawn(
        sys.executable, arguments, cwd=project.folder, env=project.environment | env, timeout=60, encoding="utf-8"
    )


def status_of(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


@pytest.mark.parametrize(("mode", "last_command", "status"), [("break", "continue", 0), ("raise", "quit", 1)])
def test_the_debugger_stops_at_a_breakpoint_or_an_error(project, mode, last_command, status):
    project.write(BUGGY)
    with at_a_terminal(project, "--debug", "buggy", MODE=mode) as terminal:
        terminal.expect(r"experiment.py\(\d+\)examine\(\)\s+-> (if config|raise ValueError)")
        terminal.expect_exact("(Pdb) ")
        terminal.sendline(
            "p __import__('time').sleep(0.5) or hidden + 1000"
        )  # Meanwhile the driver hears of the debugger.
        terminal.expect(r"1042\s+\(Pdb\) ")
        terminal.sendintr()
        terminal.expect(r"KeyboardInterrupt.*\(Pdb\) ")
        terminal.sendline(last_command)
        assert status_of(terminal) == status
    assert output(project.plan(MODE=mode)["buggy"]) == ("42" if status == 0 else None)


def test_without_debug_a_traceback_shows_the_users_lines_and_a_breakpoint_fails(project):
    project.write(BUGGY)
    text = project.run(status=1, MODE="raise").text
    assert re.search(r'experiment.py", line \d+, in examine\n.* raise ValueError\(f"no good', text)
    assert "run it with --debug" in project.run(status=1, MODE="break")["buggy"]["reason"]


@pytest.mark.slow
def test_a_step_is_listed_followed_and_stopped_while_the_others_go_on(anywhere):
    anywhere.write(COUNTS_UNTIL_STOPPED)
    run = anywhere.start_held("long")
    follower = anywhere.launch([sys.executable, "-m", "steps.command", "logs", "-f", "long", "--json"])

    def progress():
        return anywhere.stepstone("ls", "long").json["steps"][0]["progress"] or {}

    wait_until(lambda: progress().get("seconds_left"))
    assert re.fullmatch(r"\d+/1,000,000 loss 1.5, [\d.]+ [hd] left", progress()["summary"])
    assert "has not started" in anywhere.stepstone("stop", "after", status=2).text
    assert "no step 'lon'" in anywhere.stepstone("stop", "lon", status=2).text
    saved = anywhere.stepstone("stop", "long").json["checkpoint"]
    assert run.finish(130).states == {"long": "resume", "after": "blocked", "other": "done"}
    assert re.findall(r"line (\d+)", follower.finish().json["logs"][0]["text"]) == [
        str(number + 1) for number in range(saved)
    ]
    assert "is not running" in anywhere.stepstone("stop", "long", status=2).text
    assert anywhere.run().states == {"long": "done", "after": "done", "other": "cached"}


def test_a_renamed_step_is_recognised_and_keeps_its_dependents(project):
    project.write("""
        NAME = "old"
        made = ExecutorStep(NAME, work, {"name": "n", "inputs": [], "value": versioned(1), "out": this_output_path()})
        after = ExecutorStep(f"{NAME}-last", work, {"name": "l", "inputs": [step("user", made)], "value": 0, "out": this_output_path()})
        executor_main([after])
    """)
    before = project.run()
    project.edit('"old"', '"new"')
    plan = project.plan()
    assert plan["new"]["reason"] == "it is old under a new name"
    project.edit("NAME =", "\n".join([*re.findall("with: (.*)", plan.text), "NAME ="]))
    after = project.run("--strict")
    assert after.states == {"new": "cached", "user": "cached", "new-last": "cached"}
    assert after["new"]["output_path"] == before["old"]["output_path"]
    for name in ("^new$", "^old$"):
        (listed,) = project.stepstone("ls", name).json["steps"]
        assert (listed["name"], listed["output_path"]) == ("new", before["old"]["output_path"])


@pytest.mark.parametrize("is_killed", [False, True])
def test_following_a_queued_step_waits_for_it(project, is_killed):
    project.write("executor_main([step('later', step('first'), fn=lambda config: print('at last'))])")
    run = project.start_held("first")
    follower = project.launch([sys.executable, "-m", "steps.command", "logs", "-f", "later", "--json"])
    follower.until("Waiting for later to start")
    if is_killed:
        run.kill_everything()
        assert "has not started" in follower.finish(2).text
    else:
        project.let_go("first")
        assert follower.finish().json["logs"][0]["text"] == "at last\n"


def test_show_gives_a_diff_that_applies_and_no_secret(project):
    def git(*arguments, **options):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.run(
            ["git", *who, *arguments], cwd=project.folder, check=True, capture_output=True, text=True, **options
        ).stdout

    project.write("executor_main([step('a', value=1)])\n")
    git("init"), git("add", "experiment.py", "kit.py"), git("commit", "-m", "First")
    token = "hf_" + "Ab1" * 11
    project.edit("executor_main([step('a', value=1)])", f"KEY = {token!r}\nexecutor_main([step('a', value=2)])")
    project.run("--max-concurrent", 1, "--force", "a")
    repeat = project.stepstone("show", "a").json["repeat"]
    assert (repeat["commit"], repeat["command"]) == (
        git("rev-parse", "HEAD").strip(),
        "python experiment.py --max-concurrent 1 --json",
    )
    assert not any(
        token.encode() in path.read_bytes() for path in (project.folder / "outputs").rglob("*") if path.is_file()
    )
    git("checkout", "experiment.py"), git("apply", input=repeat["diff"])
    assert project.plan("--strict").states == {"a": "cached"}


def test_a_large_plan_folds_all_but_its_runs_and_totals_their_hours(project):
    project.target = ["-m", "experiments.exp4021"]
    plan = project.plan("--scale", "full", COLUMNS="100")
    table = plan.text[plan.text.index("STATE") :].splitlines()
    assert len(table) <= 24 < len(plan.json["steps"])
    assert max(len(line) for line in table[1:] if "WARNING" not in line) <= 100
    hours = sum(step["estimate"]["device_hours"] for step in plan.json["steps"] if "estimate" in step)
    assert list(plan.json["device_hours"]["to_pay"].values()) == [pytest.approx(hours)]
    assert table[-1].startswith(f"Still to pay: {hours:.3g} device-hours")
    unfolded = project.plan("--scale", "full", "--unfold").text
    assert all(step["name"] in unfolded for step in plan.json["steps"])


def test_what_was_spent_includes_the_attempts_of_earlier_runs(project):
    project.write("""
        def slow(config):
            time.sleep(0 if current_attempt().checkpoint else 1)
            commit_then_work(config)
        executor_main([step("a", fn=slow)])
    """)
    (project.folder / "fail-a").touch()
    (first,) = project.run(status=1).json["device_hours"]["spent"].values()
    (project.folder / "fail-a").unlink()
    hours = project.run().json["device_hours"]
    assert first > 1 / 3600
    assert list(hours["spent_in_all_attempts"].values()) == [pytest.approx(first + sum(hours["spent"].values()))]


@pytest.mark.parametrize(
    "line",
    ["export DB_PASSWORD=<hunter2.x>", "password: <hunter2>  # mine", "API_KEY=<0123456789abcdef>\r", "--token=<0123456789.abcdef>",
     'client("<sk-proj-Ab1_Ab1Ab1Ab1Ab1Ab1Ab1>")', "hf_llama3_checkpoint_dir = 1", 'key="eval/c4_en/loss"',
     'eos_token = "reserved_special_token_0"', "connect(password=password)", "password = arguments.password"],
)  # fmt: skip
def test_secrets_are_removed_and_ordinary_code_is_not(line):
    assert without_secrets(re.sub("[<>]", "", line)) == re.sub("<.*>", "[secret removed]", line)
