"""Steps that share the import of a slow library."""

from executor.records.state import read_state
from tests.support.project import output

SCRIPT = """
    from executor.hooks import HooksOfClass

    def note_import(config):
        import importlib
        write(config, "value", importlib.import_module("slow").IMPORTED)

    def sharing(name, library="slow", **options):
        return step(name, fn=note_import, hooks=HooksOfClass(config_class=dict, preloads=(library, "yaml")), **options)

    executor_main([sharing("a"), sharing("b"), sharing("other", env_vars={"TASTE": "sweet"}), sharing("broken", "absent")])
"""


def test_steps_share_an_import_unless_their_variables_differ(project):
    project.write(SCRIPT)
    (project.folder / "slow.py").write_text("import os\nIMPORTED = f'{os.getpid()} {os.environ.get(\"TASTE\")}'")
    run = project.run()
    first, second, other, broken = (output(run[name]).split() for name in ("a", "b", "other", "broken"))
    assert first == second and len({first[0], other[0], broken[0]}) == 3
    assert (first[1], other[1]) == ("None", "sweet")
    assert "package yaml" in read_state(run["b"]["output_path"]).spec.observed
