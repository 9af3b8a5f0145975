"""All that a step reaches is recorded or named as untracked, and the step runs with what was recorded."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.project import ROOT, Project, output, snapshot

VALUES = ROOT / "tests/fixtures/hidden_values.py"
STEADY = {"logger", "project-path", "set", "unread-attribute"}
EXPECTED = """
import json, hidden_values
print(json.dumps({name: repr(function()) for name, function in hidden_values.GLOBALS.items()}))
"""


def with_values(project, *, imported):
    shutil.copy(VALUES, project.folder)
    project.write("import hidden_values; hidden_values.main()")
    project.target = ["experiment.py" if imported else "hidden_values.py"]
    return project


def drifted(run):
    return {step["name"] for step in run.json["steps"] if step["drift"]}


def untracked(run, name="a"):
    return [note.partition(": ")[0] for note in run[name]["untracked"]]


@pytest.mark.parametrize("imported", [False, True], ids=["script", "module"])
@pytest.mark.slow
def test_each_hidden_value_is_used_as_recorded_and_a_change_to_it_is_drift(project, imported, tmp_path_factory):
    run = with_values(project, imported=imported).run(NUMBER="1")
    assert not any(step["untracked"] for step in run.json["steps"])
    (project.folder / "expected.py").write_text(EXPECTED)
    expected = project.launch([sys.executable, "expected.py"], NUMBER="1").finish().json
    assert {name: output(run[name]) for name in expected} == expected

    # In another folder, with another hash seed, and imported where it was run, nothing has changed.
    with Project(tmp_path_factory.mktemp("moved"), project.prefix) as moved:
        assert drifted(with_values(moved, imported=not imported).plan(NUMBER="1", PYTHONHASHSEED="7")) == set()
    changed = project.plan(NUMBER="2")
    assert set(changed.states.values()) == {"cached"}
    assert drifted(changed) == changed.states.keys() - STEADY
    assert changed.drift("none") == ["NONE: None → 2"]
    assert changed.drift("same-name") == ['["x"]: <numpy.polynomial.polynomial.polyval> → <numpy.polyval>']


def test_records_of_the_first_release_show_no_drift_and_are_completed_by_a_run(project):
    with tarfile.open(ROOT / "tests/fixtures/prefix-1-values.tar.gz") as archive:
        archive.extractall(project.folder, filter="data")
    before = snapshot(project.prefix)
    plan = with_values(project, imported=True).plan("--strict", NUMBER="1")
    assert (set(plan.states.values()), snapshot(project.prefix)) == ({"cached"}, before)
    project.run("--strict", NUMBER="1")
    assert drifted(project.plan(NUMBER="2")) == plan.states.keys() - STEADY


@pytest.mark.slow
def test_values_of_other_libraries(project):
    project.write("""
        import jax, jax.numpy as jnp, numpy as np, optax, pyarrow
        from omegaconf import OmegaConf
        n = int(os.environ["NUMBER"])
        def scale(x):
            return x * n
        values = {
            "schedule": optax.cosine_decay_schedule(n * 1e-3, 100),
            "optimizer": optax.adamw(1e-3, b1=n / 10),
            "omegaconf": OmegaConf.create({"layers": [n, 3]}),
            "array": jnp.array([n]),
            "key": jax.random.key(n),
            "small-floats": versioned(np.zeros(2, jnp.float8_e4m3fn if n == 1 else jnp.float8_e4m3fnuz)),
            "jit": jax.jit(scale),
            "vmap": jax.vmap(jnp.sum, in_axes=n),
            "table": pyarrow.table({"a": [n]}),
        }
        executor_main([step(name, plain=value, fn=lambda config: 0) for name, value in values.items()])
    """)
    assert not any(step["untracked"] for step in project.run(NUMBER="1").json["steps"])
    project.plan("--strict", NUMBER="1")
    assert drifted(changed := project.plan(NUMBER="2")) == changed.states.keys()


def test_a_tensor_counts_by_its_values_and_not_by_its_address():
    torch = pytest.importorskip("torch", reason="this records PyTorch's tensors")
    from executor.identity.fingerprints import fingerprint

    tensors = [torch.ones(2), torch.ones(2), torch.zeros(2), torch.ones(2, dtype=torch.bfloat16), torch.ones(1, 2)]
    same, *different = (fingerprint(tensor) for tensor in tensors)
    assert same == different[0]
    assert len({each.text for each in different}) == 4
    assert not same.unseen


def test_what_cannot_be_recorded_is_named_until_it_is_marked(project):
    project.write("import json\nLATE = json.load(open('late.json'))\nPLAIN = 3", "late.py")
    project.write(
        """
        import importlib, sys, threading, numpy as np
        LOCK, LARGE = threading.Lock(), np.broadcast_to(0, 2**26)
        def act(config):
            from late import LATE, PLAIN
            os.environ["WRITTEN"] = "1"
            with LOCK:
                return LATE, PLAIN, LARGE, sys.argv, importlib.import_module("json"), os.getenv("MODE"), os.getenv("HF_TOKEN")
        """,
        "helpers.py",
    )
    (project.folder / "late.json").write_text("1")
    project.write("import helpers\nexecutor_main([step('a', fn=helpers.act)])")
    names = ["LARGE", "LATE", "LOCK", "importlib.import_module", "sys.argv"]
    run = project.run("--strict")
    assert untracked(run) == untracked(project.plan("--strict")) == names
    assert "untracked: LOCK: it holds a " in run.text
    assert "give the step unversioned=['LOCK']" in run.text
    project.edit("helpers.act", f"helpers.act, unversioned={names}")
    assert untracked(project.plan("--strict")) == []


@pytest.mark.parametrize(
    ("value", "options"), [("time.time()", "unversioned=['START']"), ("unversioned(time.time())", "")]
)
def test_a_global_that_is_marked_unversioned_is_no_drift(project, value, options):
    project.write(f"START = {value}\nexecutor_main([step('a', fn=lambda config: START, {options})])")
    project.run()
    project.edit("time.time()", "-time.time()")
    project.plan("--strict")


def test_flags_and_assignments_of_the_driver_reach_a_workers_modules(project):
    project.write(
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate", type=float, required=True)
        RATE, SCALE, MISSING, PID = parser.parse_known_args()[0].rate, 1, object(), os.getpid()
        def activation():
            return "relu"
        """,
        "settings.py",
    )
    project.write(
        """
        import settings
        from settings import MISSING
        def describe(_, given=MISSING):
            return settings.RATE, settings.SCALE, settings.ADDED, settings.activation(), given is settings.MISSING
        def fit(config):
            write(config, "value", repr([describe(0), *spread(describe, [0]), settings.PID == os.getpid()]))
        """,
        "library.py",
    )
    project.write("""
        import library, settings
        settings.SCALE, settings.ADDED, settings.activation = 3, [4], lambda: "gelu"
        executor_main([step("a", fn=library.fit, unversioned=["PID"])], options=lambda parser: parser.add_argument("--rate"))
    """)
    seen = (0.5, 3, [4], "gelu", True)
    assert output(project.run("--rate", "0.5")["a"]) == repr([seen, seen, True])
    assert project.plan("--rate", "0.25").drift("a") == ["RATE: 0.5 → 0.25"]


def test_a_search_cannot_change_a_global_under_a_planned_step(project):
    project.write("""
        RATE = 1
        def decide():
            global RATE
            yield step("trial")
            RATE = 2
            return step("trial")
        executor_main([step("a", fn=lambda config: RATE), search_step("search", decide)])
    """)
    project.run("--run-only", "trial")
    assert "a search changed a global after the step was planned (RATE: 1 → 2)" in project.run(status=2).text


def test_wrappers_that_pickle_by_name_run_from_a_script(project):
    project.write("""
        import functools, typing
        Count = typing.NewType("Count", int)
        @functools.lru_cache(maxsize=9)
        def fibonacci(n: Count):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        class Lazy:
            @functools.cached_property
            def value(self):
                return fibonacci(50)
        def act(config):
            write(config, "value", str([Lazy().value, *spread(fibonacci, [10]), fibonacci.cache_info().maxsize]))
        executor_main([step("a", fn=act)])
    """)
    assert output(project.run()["a"]) == "[12586269025, 55, 9]"
    project.edit("n < 2", "n < 3")
    assert project.plan().drift("a") == ["code of fibonacci changed"]


def test_two_steps_that_differ_only_in_a_hidden_way_cannot_share_a_path(project):
    project.write("import numpy as np\nexecutor_main([step('a', value=x) for x in (np.dtype('<f4'), np.dtype('>f4'))])")
    assert 'they differ in ["value"]' in project.plan(status=2).text


@pytest.mark.parametrize(
    ("again", "drifts"),
    [
        ("def helper(): return Limits.most + SIZE", False),
        ("def helper(): return Limits.most - SIZE", True),
        ("SIZE = 2", True),
        ("class Limits: most = 6", True),
        ("def act(config): helper() + 1", True),
    ],
)
def test_in_the_repl_a_redefinition_is_drift(project, again, drifts):
    plan = "executor_main([ExecutorStep('a', act, {})], argv=['--json'])"
    lines = ["from executor import *", "SIZE = 1", "class Limits: most = 5", "def helper(): return Limits.most + SIZE"]
    typed = "\n\n".join([*lines, "def act(config): helper()", plan, again, plan, ""])
    shown = subprocess.run(
        [sys.executable, "-i"], input=typed, cwd=project.folder, env=project.environment, capture_output=True, text=True
    )
    first, second = (json.loads(line)["steps"][0] for line in shown.stdout.splitlines())
    assert (first["state"], second["state"], bool(second["drift"])) == ("done", "cached", drifts)


def test_a_script_that_is_edited_while_it_starts_is_not_recorded_as_edited(project):
    project.write("""
        def act(config):
            write(config, "value", "old")
        text = open(__file__).read()
        open(__file__, "w").write(text.replace('"o' + 'ld"', '"new"'))
        executor_main([step("a", fn=act)])
    """)
    assert output(project.run()["a"]) == "old"
    assert project.plan().drift("a")


LIBRARY = """
import functools, random, threading
MISSING = object()
OPTIONS = {"rate": MISSING, "tags": set("abcdefgh")}
CHANGED = {"rate": MISSING}
REGISTRY, SIZE, LOCAL = {}, 0, threading.local()
def draw(source=random.random):
    random.seed(0)
    return source()
def add_decay():
    CHANGED["decay"] = 10 * CHANGED["size"]
@functools.singledispatch
def describe(value):
    return "anything"
"""


def test_a_worker_keeps_which_names_share_an_object_and_what_its_own_imports_add(project):
    project.write(LIBRARY, "library.py")
    project.write("import library\nlibrary.REGISTRY['late'] = DOUBLED = 2 * library.SIZE", "late.py")
    project.write("""
        import library, random
        from library import CHANGED
        CHANGED["size"], library.SIZE, library.LOCAL.n = 1, 3, 4
        def act(config):
            import late
            library.add_decay()
            kept = [options["rate"] is library.MISSING for options in (library.OPTIONS, CHANGED)]
            seen = kept, CHANGED["decay"], library.REGISTRY, library.LOCAL.n, library.draw() == random.Random(0).random()
            write(config, "value", repr(seen))
        executor_main([step("a", fn=act)])
    """)
    assert output(project.run()["a"]) == repr(([True, True], 10, {"late": 6}, 4, True))
    project.plan("--strict")
    project.edit("2 *", "3 *", "late.py")
    assert project.plan().drift("a")


def test_a_value_that_cannot_reach_the_worker_stops_the_step(project):
    project.write(LIBRARY, "library.py")
    project.write("""
        import library
        class FoundByName:
            def __reduce__(self):
                return "ONLY"
        library.SIZE = ONLY = FoundByName()
        library.describe.register(int, lambda value: "a number")
        executor_main([step("describe", fn=lambda config: library.describe(1)), step("SIZE", fn=lambda config: library.SIZE)])
    """)
    run = project.run(status=1)
    for name in ("describe", "SIZE"):
        assert f"{name} is not in a worker what it is in the driver" in run[name]["reason"]


def test_an_unversioned_global_hides_nothing_else_of_its_name(project):
    project.write("size = unversioned(4)\ndef helper():\n    return size", "library.py")
    project.write("""
        import library
        size = int(os.environ["N"])
        Config = dataclass(type("Config", (), {"__annotations__": {"size": int}}))
        field = ExecutorStep("field", lambda config: library.helper(), Config(size))
        executor_main([field, step("global", fn=lambda config: (size, library.helper()))])
    """)
    project.run(N="1")
    changed = project.plan(N="2")
    assert changed.drift("field") == changed.drift("global") == ["size: 1 → 2"]


def test_computed_members_and_defaults_and_code_loaded_from_a_file(project):
    project.write("N = int(os.environ['N'])\ndef get():\n    return N", "loaded.py")
    project.write("""
        import enum, runpy, typing, numpy as np
        class Size(enum.Enum):
            SMALL = int(os.environ["N"])
        class Point(typing.NamedTuple):
            x: int = int(os.environ["N"])
        get = runpy.run_path("loaded.py")["get"]
        functions = {"enum": lambda config: Size.SMALL.value, "tuple": lambda config: Point(), "file": lambda config: get()}
        executor_main([step(name, fn=fn, plain=np.random.normal) for name, fn in functions.items()])
    """)
    project.run(N="1")
    project.plan("--strict", N="1")
    assert drifted(project.plan(N="2")) == {"enum", "tuple", "file"}
