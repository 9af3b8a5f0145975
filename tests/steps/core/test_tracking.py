"""Trackers get the numbers of `metrics.jsonl`, and can do a run no harm."""

import gzip
import json
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from executor.graph import Graph
from infra import InputError
from infra.storage import store_for
from steps import CheckpointConfig, TensorBoardConfig, WandbConfig, train_step
from steps.config.resolved_run import Tracking
from steps.core.loop import tracker_feeds as tracking
from tests.support.trackers import tensorboard_rows, wandb_endings, wandb_sessions
from tests.support.training import Runner, read_metrics, tiny_config


@pytest.fixture(autouse=True)
def own_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield
    wandb.teardown()


@pytest.fixture
def config(mixture):
    return tiny_config(data=mixture, run_id="mine", trainer={"checkpoints": CheckpointConfig(every_steps=3)})


@pytest.mark.slow
def test_both_give_back_the_metrics_across_a_resume_that_lost_steps(config, tmp_path):
    trackers = [WandbConfig(project="tests", tags=["a", "b"], group="one", name="tiny"), TensorBoardConfig()]
    runner = Runner(replace(config, tracker=trackers), folder := tmp_path / "run")
    assert runner.run(stop_after=4) == "stopped"
    runner.kept = runner.kept[:1]  # As if it was killed after its first commit.
    assert (runner.run(), runner.seen[0]) == ("success", 3)
    rows = read_metrics(folder)
    assert tensorboard_rows(folder / "tensorboard") == [pytest.approx(row, rel=1e-7) for row in rows]
    (first, _), (second, logged) = wandb_sessions(tmp_path)
    assert logged == rows
    assert first.run_id == second.run_id
    assert (second.project, list(second.tags), second.run_group, second.display_name) == (
        "tests",
        ["a", "b"],
        "one",
        "tiny",
    )


def test_tensorboard_in_a_bucket(bucket, tmp_path):
    rows = [{"step": step, "train/loss": 1 / step} for step in (1, 2, 4)]
    TensorBoardConfig().track(tracking.TrackedRun("id", "name", bucket, None), iter(rows))
    (name,) = store_for(bucket).children(f"{bucket}/tensorboard").files
    (tmp_path / name).write_bytes(store_for(bucket).read(f"{bucket}/tensorboard/{name}"))
    assert tensorboard_rows(tmp_path) == rows


@pytest.mark.slow
def test_no_login_no_package_an_error_and_a_hang_do_not_stop_training(config, tmp_path, monkeypatch, capsys):
    released = threading.Event()

    class Failing:
        def track(self, run, rows):
            raise RuntimeError(f"at step {next(rows)['step']}")

    class Hanging:
        def track(self, run, rows):
            released.wait()

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert Runner(replace(config, tracker=[WandbConfig(), TensorBoardConfig(), Failing()]), tmp_path).run() == "success"
    assert wandb_sessions(tmp_path)[0][1] == read_metrics(tmp_path)
    monkeypatch.setattr(tracking, "_PATIENCE_SECONDS", 0.1)
    tracking.close_feeds(tracking.open_feeds(str(tmp_path), Tracking((Hanging(),), "run", config), b""), "success")
    released.set()
    shown = capsys.readouterr().out
    for warning in (
        "later, run: wandb sync",
        "its [tensorboard] extra",
        "without it: at step 1",
        "Hanging has not finished",
    ):
        assert warning in shown


def test_a_tracker_moves_no_path_and_a_bad_one_is_refused(config):
    def key(tracker):
        return Graph([train_step("run", replace(config, tracker=tracker))], "/prefix").nodes[-1].key

    assert key(None) == key(WandbConfig(tags=["new"])) == key([WandbConfig(), TensorBoardConfig()])
    for tracker, message in [
        ("wandb", "a tracker is a"),
        (WandbConfig, "a tracker is a"),
        (WandbConfig(tags="moe"), "a list of strings"),
        (WandbConfig(group="g" * 129), "at most 128"),
        (WandbConfig(name=7), "name"),
        (TensorBoardConfig(folder="https://127.0.0.1/logs"), "a local one"),
    ]:
        with pytest.raises(InputError, match=message):
            key(tracker)


def rows_to(last, loss=1.0):
    return iter({"step": step, "train/loss": loss} for step in range(1, last + 1))


@pytest.mark.parametrize(
    "settings",
    [{"project": f"a{character}b"} for character in "/\\#?%:-. é"]
    + [{"project": "p" * length} for length in (128, 129)]
    + [{"tags": ["a", "t" * length]} for length in (0, 64, 65)],
)
def test_the_plan_refuses_just_what_wandbs_client_does(settings):
    try:
        wandb.Settings(project=settings.get("project"), run_tags=settings.get("tags"))
    except (wandb.Error, ValueError):
        with pytest.raises(InputError, match="W&B"):
            WandbConfig(**settings).check_config()
    else:
        WandbConfig(**settings).check_config()


@pytest.mark.slow
def test_trackers_are_told_how_each_attempt_ended(config, tmp_path):
    told = []

    class Own:
        def track(self, run, rows):
            told.append((len(list(rows)) > 0, run.outcome()))

    def full_disk(step, kept):
        raise OSError("the disk is full")

    config = replace(config, model=replace(config.model, num_layers=1), steps=6, tracker=[WandbConfig(), Own()])
    runner = Runner(config, tmp_path / "run")
    runner.run(stop_after=2)
    runner.run()
    Runner(replace(config, optimizer=replace(config.optimizer, learning_rate=1e30)), tmp_path / "wild").run()
    runner = Runner(config, tmp_path / "failing")
    runner.commit = full_disk
    with pytest.raises(OSError, match="full"):
        runner.run()
    assert told == [(True, outcome) for outcome in ("preempted", "success", "diverged", "failed")]
    assert wandb_endings(tmp_path) == [(1, True), (0, False), (1, False), (1, False)]


class WandbServer(BaseHTTPRequestHandler):
    """Keeps one run's rows, and answers what the client asks when it starts or resumes that run."""

    def do_POST(self):
        data, rows = self.rfile.read(int(self.headers["Content-Length"])), self.server.rows
        request = json.loads(gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data)
        rows += request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        project = {"id": "1", "name": "stepstone", "entity": {"id": "2", "name": "us"}}
        run = {"id": "3", "name": "id", "project": project, "config": "{}", "wandbConfig": '{"t": 1}'}
        run |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
        run |= {"historyTail": json.dumps(rows[-1:]), "summaryMetrics": rows[-1] if rows else "{}"}
        answers = {
            "upsertBucket": {"upsertBucket": {"bucket": run}},
            "RunResumeStatus": {"model": project | {"bucket": run if rows else None}},
            "createRunFiles": {"createRunFiles": {"runID": "3", "uploadHeaders": [], "files": []}},
            "": {"viewer": {"id": "4", "entity": "us", "flags": "{}"}, "serverInfo": {"features": []}},
        }
        answer = json.dumps({"data": next(answers[word] for word in answers if word in request.get("query", ""))})
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())


@pytest.mark.slow
def test_a_resume_sends_wandb_only_the_rows_that_it_lacks(config, monkeypatch):
    sent, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row, **more: (sent.append(more["step"]), log(run, row, **more)))
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbServer) as server:
        server.rows = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for last in (3, 5):
            WandbConfig(mode="online").track(tracking.TrackedRun("id", "name", ".", config), rows_to(last))
            wandb.teardown()
        server.shutdown()
    assert sent == [json.loads(row)["_step"] for row in server.rows] == [1, 2, 3, 4, 5]


def test_an_open_tensorboard_follows_resumes_and_old_files_go(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    run, folder = tracking.TrackedRun("id", "name", str(tmp_path), None), tmp_path / "tensorboard"
    board = EventAccumulator(str(folder))
    for last, loss, now in [(6, 1.0, 2e9), (4, 2.0, 2e9), (8, 3.0, 2e9 + 5), (9, 4.0, 2e9 + 9000)]:
        monkeypatch.setattr("time.time", lambda now=now: now)
        TensorBoardConfig().track(run, rows_to(last, loss))
        for viewer in (board, EventAccumulator(str(folder))):
            shown = [(each.step, *each.tensor_proto.float_val) for each in viewer.Reload().Tensors("train/loss")]
            assert shown == [(step, loss) for step in range(1, last + 1)]
    assert len(list(folder.iterdir())) == 2
