"""Edits to Stepstone itself, in a checkout and elsewhere."""

import subprocess

import pytest

from executor.identity.own_source import OwnSource
from tests.support.project import copy_packages, output

WARNING = "Stepstone's own source has changed"
DOCUMENT_COUNT = '{description.documents:,} {unit}")'


@pytest.fixture
def project(project):
    """Two shipped steps and one of the user's, run from a committed copy of Stepstone."""
    project.env["PYTHONPATH"] = copy_packages(project.folder / "checkout")
    (project.folder / "corpus.txt").write_text("some words to count " * 50)
    project.write("""
        from steps import characters_step, tokenize_step
        tokenizer = characters_step("tokenizer", "corpus.txt", vocab_size=300)
        executor_main([step("own"), tokenize_step("tokens", "corpus.txt", tokenizer=tokenizer)])
    """)
    git(project, "init")
    commit(project)
    return project


def git(project, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", *identity, *arguments], cwd=project.folder / "checkout", check=True, capture_output=True)


def commit(project):
    git(project, "add", "--", "*.py")
    git(project, "commit", "-m", "A change")


def edit(project, old, new):
    (file,) = (path for path in (project.folder / "checkout").rglob("*.py") if old in path.read_text())
    file.write_text(file.read_text().replace(old, new))


def outline(plan):
    return sorted(step["name"] for step in plan.json["steps"] if step["drift"]), plan.text.count(WARNING)


def test_an_uncommitted_edit_is_drift_for_the_steps_that_run_it_and_a_committed_one_a_warning(project):
    project.run()
    assert outline(project.plan("--strict")) == ([], 0)
    edit(project, "PART_TOKENS = 2**23", "PART_TOKENS = 2**22")
    plan = project.plan("--strict", status=1)
    assert outline(plan) == (["tokens"], 1)
    assert plan.drift("tokens") == [
        "it would run an uncommitted edit to Stepstone's steps.data.tokens.shards.PART_TOKENS"
    ]
    commit(project)
    assert outline(project.run("--strict")) == ([], 1)
    project.run("--accept", ".")
    assert outline(project.plan("--strict")) == ([], 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("jax.nn.silu(gate)", "jax.nn.relu(gate)"),
        ("PART_TOKENS = 2**23", "PART_TOKENS = 2**23  # A remark."),
    ],
)
@pytest.mark.slow
def test_an_edit_that_no_step_runs_is_one_warning(project, old, new):
    project.run()
    edit(project, old, new)
    assert outline(project.plan("--strict")) == ([], 1)


@pytest.mark.slow
def test_what_an_edit_made_drifts_when_the_edit_is_undone_and_not_when_it_is_committed(project):
    edit(project, "PART_TOKENS = 2**23", "PART_TOKENS = 2**22")
    project.run()
    assert outline(project.plan("--strict")) == ([], 0)
    git(project, "stash")
    assert outline(project.plan()) == (["tokens"], 1)
    git(project, "stash", "pop")
    commit(project)
    assert outline(project.plan("--strict")) == ([], 0)


@pytest.mark.slow
def test_a_queued_step_runs_stepstone_as_it_was_at_planning(project):
    project.edit('"corpus.txt", tokenizer=tokenizer', '["corpus.txt", step("first") / "value"], tokenizer=tokenizer')
    run = project.start_held("first")
    edit(project, DOCUMENT_COUNT, '{description.documents:,} edited {unit}")')
    project.let_go("first")
    assert "in 2 documents" in run.finish().text
    assert output(run["tokens"], "cache.json")
    assert outline(project.plan())[0] == ["tokens"]


def test_a_fetched_model_does_not_drift_with_the_core():
    source = OwnSource()
    source._edited = {"steps.core.kernels.activations.ACTIVATIONS": "edited"}
    assert not source.edits_reached_from([("steps.weights.fetch", ("_fetch",))])
    assert source.edits_reached_from([("steps.training.train_step", ("_train",))])
