"""A step that fills the disk ends with a message."""

import pytest


@pytest.mark.slow
def test_a_full_disk_in_a_step_or_its_task_gives_no_traceback(project):
    project.write("""
        from executor import spread
        def write(config):
            with open("/dev/full", "w") as file:
                file.write("text")
        def in_a_task(config):
            spread(write, [1])
        def in_a_library(config):
            raise ValueError("RESOURCE_EXHAUSTED: cannot write [OS error 28: No space left on device]")
        executor_main([ExecutorStep(fn.__name__, fn, {}) for fn in (write, in_a_task, in_a_library)])
    """)
    run = project.start().finish(1)
    assert set(run.states.values()) == {"failed"}
    assert "Traceback" not in run.text and run.text.count("`stepstone gc` shows") >= 3
