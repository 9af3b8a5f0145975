"""What a step uses without declaring it is seen, and what bears on no result gives no drift."""

import shutil
import subprocess
from pathlib import Path

import pytest

from infra.storage import store_for
from tests.support.project import Project, output

READERS = """
import glob, multiprocessing, pathlib, sqlite3, subprocess, tempfile
from concurrent.futures import ThreadPoolExecutor
HERE = pathlib.Path(__file__).parent
NAME, SAME = "da" + "ta/", "same.txt"
def slurp(name):
    return open(NAME + name).read()
def compiled(config):
    import pyarrow.csv
    return pyarrow.csv.read_csv("data/table.csv").num_rows
def optional(config):
    try:
        return slurp("optional")
    except FileNotFoundError:
        return None
def forked(config):
    if (pid := os.fork()) == 0:
        slurp("list"), os._exit(0)
    os.waitpid(pid, 0)
def own_files(config):
    with open("counter", "a+") as file:
        file.write("x")
    open("counter").read()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(f"date > {folder}/now; date > scratch.txt", shell=True)
        return open(f"{folder}/now").read(), open("scratch.txt").read()
def traceback(config):
    import inspect, traceback
    return traceback.format_stack(), os.listdir("."), dict(os.environ) is None
def by_name(name):
    return os.environ.get(name)
READERS = {
    "open": lambda config: slurp("list"),
    "absolute": lambda config: (HERE / NAME / "list").read_text(),
    "thread": lambda config: list(ThreadPoolExecutor().map(slurp, ["list"])),
    "task": lambda config: spread(slurp, ["list"]),
    "program": lambda config: subprocess.check_output(f"wc -c < {NAME}list", shell=True).decode(),
    "listing": lambda config: os.listdir(NAME),
    "glob": lambda config: glob.glob("*.new"),
    "path-glob": lambda config: [*map(str, HERE.rglob("*.new"))],
    "variable": lambda config: os.environ.get("MODE"),
    "computed-variable": lambda config: by_name("MO" + "DE"),
    "secret-name": lambda config: os.environ["TEXT_KEY"],
    "looked-for": lambda config: os.path.exists(NAME + "optional") and slurp("optional"),
    "updated": lambda config: open(NAME + "list", "r+").read(),
    "in-home": lambda config: open(os.path.expanduser(f"~/.{os.environ['UNIQUE']}")).read(),
    "steady/same-name": lambda config: write(config, SAME, ""),
    "compiled": compiled, "optional": optional, "forked": forked,
    "steady/own": own_files, "steady/traceback": traceback,
    "steady/key": lambda config: len(slurp("token.txt") + os.environ["HF_TOKEN"] + by_name("MY_API_KEY")),
    "steady/machine": lambda config: (os.environ.get("CUDA_VISIBLE_DEVICES"), by_name("HOSTNAME")),
}
steps = [step(name, fn=fn) for name, fn in READERS.items()]
steps += [step("steady/marked", fn=lambda config: (slurp("list"), by_name("MODE")), unversioned=["data/list", "MODE"])]
steps += [step("steady/wrapped", plain=unversioned("data"), fn=lambda config: slurp("list"))]
executor_main(steps)
"""


def drifted(run):
    return {step["name"] for step in run.json["steps"] if step["drift"]}


def test_files_folders_and_variables_are_seen_however_they_are_read(project, tmp_path_factory):
    def supply(number):
        files = {"list": str(number), "table.csv": f"a\n{number}\n", "token.txt": f"hf_{str(number) * 20}\n"}
        for name, text in files.items():
            (project.folder / "data" / name).write_text(text)
        for path in (project.folder / "same.txt", Path.home() / f".{project.folder.name}"):
            path.write_text(str(number))
        secrets = {
            "HF_TOKEN": f"hunter{number}",
            "MY_API_KEY": f"hunter{number}x",
            "HOSTNAME": str(number),
            "UNIQUE": project.folder.name,
        }
        return secrets | {"MODE": str(number), "TEXT_KEY": ["content", "summary"][number]}

    (project.folder / "data").mkdir()
    project.write(READERS)
    names = project.run(**supply(0)).states.keys()
    project.edit("executor_main", "# A remark.\nexecutor_main")
    (project.folder / "scratch.txt").write_text("another step's")
    assert drifted(project.plan(**supply(0))) == set()
    shutil.copytree(project.folder, moved := tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    with Project(moved) as copy:
        assert drifted(copy.plan(**supply(0))) == set()

    for name in ("data/optional", "x.new"):
        (project.folder / name).write_text("1")
    changed = project.plan(**supply(1))
    assert drifted(changed) == {name for name in names if not name.startswith("steady/")}
    assert [changed.drift(name) for name in ("absolute", "optional", "listing", "computed-variable")] == [
        ["data/list changed"],
        ["data/optional is new"],
        ["data has other files"],
        ["the variable MODE changed"],
    ]
    project.run("--accept-drifted", **supply(1))
    project.plan("--strict", **supply(1))


def test_a_file_that_is_edited_while_a_step_runs_is_not_built_on(project):
    project.write("executor_main([step('b', step('a', fn=lambda config: (open('list').read(), work(config))))])")
    (project.folder / "list").write_text("old")
    run = project.start_held("a")
    (project.folder / "list").write_text("new")
    project.let_go("a")
    assert (run.finish(1).drift("a"), run.states["b"]) == (["list changed"], "blocked")


@pytest.mark.slow
def test_a_file_in_a_bucket_is_seen(project, bucket):
    project.write(f"executor_main([step('a', fn=lambda config: open_file('{bucket}/list').read())])")
    store_for(bucket).write(f"{bucket}/list", b"old")
    project.run(), project.plan("--strict")
    store_for(bucket).write(f"{bucket}/list", b"new")
    assert project.plan().drift("a") == [f"{bucket}/list changed"]


def test_an_upgraded_package_stops_a_resume_and_leaves_finished_steps_cached(project):
    def install(version):
        shutil.rmtree(site := project.folder / "site-packages", ignore_errors=True)
        (about := site / f"word_tools-{version}.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: word-tools\nVersion: {version}\n")
        (about / "top_level.txt").write_text("splitter\n")
        (site / "splitter.py").touch()

    install("1.0")
    project.env["PYTHONPATH"] += f":{project.folder}/site-packages"
    project.write("""
        def split(config):
            import splitter
            commit_then_work(config)
        executor_main([step("late", step("early", fn=split), fn=split)])
    """)
    run = project.start_held("late")
    run.until(lambda: "splitter" in next((project.folder / "outputs").glob("late-*/.stepstone/*/state")).read_text())
    run.kill_everything(), project.let_go("late"), project.ran()
    install("2.0")
    run = project.run(status=1)
    assert (drifted(run), run.drift("late")) == ({"late"}, ["it was begun with splitter 1.0, and this is 2.0"])
    assert (project.ran(), project.run("--accept-drifted").states) == ([], {"early": "cached", "late": "done"})


ORDERS = """
import functools
PAIRS = [("x", 1), ("y", 2)][:: int(os.environ["ORDER"])]
RULES = dict([("x", 1), ("y", 2)][:: int(os.environ["ORDER"])])
TABLE = {word: len(word) for word in set("a dict that was made from a set".split())}
@dataclass
class Config:
    rules: dict
def apply(rules):
    return list(rules)
def look_up(word, table):
    return table[word]
def closure(rules):
    return lambda config: [rule for rule in rules]
class Holder:
    def __init__(self):
        self.rules = dict(PAIRS)
    def __call__(self, config):
        return apply(self.rules)
executor_main([
    step("identity", value=dict(PAIRS), fn=lambda config: list(config["value"].items())),
    step("nested", plain=[{"k": dict(PAIRS)}], fn=lambda config: apply(config["plain"][0]["k"])),
    ExecutorStep("dataclass", lambda config: apply(config.rules), Config(dict(PAIRS))),
    ExecutorStep("whole", lambda config: apply(config), dict(PAIRS)),
    step("global", fn=lambda config: apply(RULES)),
    step("closure", fn=closure(dict(PAIRS))),
    step("partial", fn=functools.partial(lambda config, rules: apply(rules), rules=dict(PAIRS))),
    step("object", fn=Holder()),
    step("steady/lookup", plain=dict(PAIRS), fn=lambda config: (config["plain"]["x"], TABLE.get("a"), "a" in TABLE, len(TABLE))),
    step("steady/sorted", plain=dict(PAIRS), fn=lambda config: sorted(config["plain"].items())),
    step("steady/unversioned", plain=unversioned(dict(PAIRS)), fn=lambda config: apply(config["plain"])),
    step("steady/helper", fn=lambda config: look_up("a", table=TABLE)),
    ExecutorStep("steady/settings", lambda config: len(str(config)), {**RULES, "out": this_output_path()}),
])
"""


def test_the_order_of_a_dict_is_drift_where_code_can_see_it(project):
    project.write(ORDERS)
    names = project.run(ORDER="1", PYTHONHASHSEED="1").states.keys()
    assert drifted(project.plan(ORDER="1", PYTHONHASHSEED="2")) == set()
    changed = project.plan(ORDER="-1", PYTHONHASHSEED="3")
    assert (changed.states.keys(), set(changed.states.values())) == (names, {"cached"})
    assert drifted(changed) == {name for name in names if not name.startswith("steady/")}
    assert changed.drift("global") == ["RULES: the order of its keys changed"]


def test_a_step_that_a_function_holds_counts_by_its_settings(project):
    project.write(
        "scorer = step('scorer', step('data', value=1))\nexecutor_main([step('a', fn=lambda config: repr(scorer))])"
    )
    project.run()
    project.edit("value=1", "value=2")
    assert project.plan().drift("a")


STEADY = """
import attrs, logging, loguru, rich.console
N = int(os.environ["N"])
@attrs.frozen(cache_hash=True)
class Settings:
    least: int = attrs.field(default=N, validator=attrs.validators.in_({1, 2, "x", "y", "z"}))
LOGGERS = {"plain": logging.getLogger(f"{time.time()}"), "loguru": loguru.logger.bind(a=1), "console": rich.console.Console}
"""


def test_attrs_classes_and_loggers_give_no_drift_and_hide_no_change(project):
    project.write(STEADY, "library.py")
    project.write(
        STEADY
        + """
import library
def closure(logger, n):
    return lambda config: (logger.debug, n)[1]
executor_main([
    step("attrs", fn=lambda config: Settings().least),
    step("module", fn=lambda config: (library.Settings().least, len(library.LOGGERS))),
    step("global", fn=lambda config: (len(LOGGERS), N)),
    step("config", plain=[logging.getLogger(), loguru.logger, N], fn=lambda config: 0),
    step("closure", fn=closure(loguru.logger, N)),
])"""
    )
    names = project.run(N="1", PYTHONHASHSEED="1").states.keys()
    for seed in "23":
        assert drifted(project.plan(N="1", PYTHONHASHSEED=seed)) == set()
    assert drifted(project.plan(N="2")) == names


def test_only_the_edits_that_a_step_reaches_are_stored(project):
    project.write("import used, unused\nexecutor_main([step('a', fn=lambda config: used.N), step('b')])")
    for name in ("used.py", "unused.py", "notes.md"):
        (project.folder / name).write_text("N = 1\n")
    for command in ("init", "add *.py *.md", "-c user.name=test -c user.email=test@localhost commit -m First"):
        subprocess.run(f"git {command}", shell=True, cwd=project.folder, check=True, capture_output=True)
    for name in ("used.py", "unused.py", "notes.md"):
        (project.folder / name).write_text(f"N = 'edit of {name}'\n")
    assert output(project.run()["b"])
    repeat = project.stepstone("show", "a").json["repeat"]
    assert ("edit of used.py" in repeat["diff"], repeat["other_edits"]) == (True, ["notes.md", "unused.py"])
    assert project.stepstone("show", "b").json["repeat"]["diff"] is None
    stored = b"".join(path.read_bytes() for path in (project.folder / "outputs").rglob("*") if path.is_file())
    assert b"edit of unused" not in stored
    assert b"edit of notes" not in stored
