"""Error responses of the mock Hub: which are retried, how they are reported, and that none stops training."""

from types import SimpleNamespace

import loopback_hub
import pytest
import tiny
from formats import make
from fresh_process import run_steps
from loopback_hub import Failure

ADAPTER = make.HERE / "v2/run/adapter"
PRINT_DELAYS = "import time; time.sleep = lambda seconds: print('sleep', seconds)"
# The Xet client needs a storage service, so its upload function is replaced.
BREAK_XET = """
from unittest import mock

mock.patch("huggingface_hub._commit_api.is_xet_available", lambda: True).start()
mock.patch("huggingface_hub._commit_api._upload_xet_files", side_effect=RuntimeError("CAS service\\nerror")).start()
"""
# By repository name: the failing action, its responses, and the expected delays in seconds.
TRANSIENT_FAILURES = {
    "backoff": ("commit", [Failure(503), Failure(429), Failure(503)], [1, 2, 4]),
    "retry-after": ("commit", [Failure(429, headers=[("Retry-After", 7)])], [7]),
    "rate-limit": ("commit", [Failure(429, headers=[("RateLimit", '"api";r=0;t=55')])], [55]),
    "applied-commit": ("commit", [Failure(503, is_applied=True)], [1]),
    "applied-tag": ("tag", [Failure(503, is_applied=True)], [1]),
    "create": ("create", [Failure(429)], [1]),
}
# By repository name: the failing action, its responses, the expected delays, and the expected message.
PERMANENT_FAILURES = {
    "bad-request": ("commit", [Failure(400, "Too many files.")], [], "400: Too many files). Correct that"),
    "forbidden": ("commit", [Failure(403, "Quota exceeded.")], [], "403: Quota exceeded). Check the token"),
    "forbidden-lfs": ("upload", [Failure(403, "Expired.")], [], "403: Expired). Check the token"),
    "unavailable": ("commit", [Failure(503)] * 5, [1, 2, 4, 8], "503: Injected failure). Try again later"),
    "long-delay": ("commit", [Failure(429, headers=[("Retry-After", 3600)])], [], "Wait for the rate limit"),
}
DOWNLOAD_MESSAGES = {400: "Correct that", 403: "Check the token", 429: "Wait for the rate limit"}


def get_delays(outcome):
    return [int(line.split()[1]) for line in outcome.out.splitlines() if line.startswith("sleep")]


@pytest.fixture(scope="module")
def scenario(low_frame_rate_backbone, tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("failures")

    def build_train_command(name, backbone=low_frame_rate_backbone):
        options = "--method", "sequential", "--max_steps", 1, "--push_to_hub", "--hub_model_id", f"me/{name}"
        return tiny.build_train_command(tiny_dataset, backbone, name, *options)

    with loopback_hub.serve() as hub:
        steps = {"print delays": PRINT_DELAYS}
        for name, (action, failures, *_) in (TRANSIENT_FAILURES | PERMANENT_FAILURES).items():
            hub.pending_failures[f"me/{name}", action] = list(failures)
            steps[name] = ["push", str(ADAPTER), "--hub_model_id", f"me/{name}"]
        for status in DOWNLOAD_MESSAGES:
            hub.repos[f"me/status-{status}"] = loopback_hub.Repo(private=False)
            hub.pending_failures[f"me/status-{status}", "resolve"] = [Failure(status, "The reason.")] * 100
            steps[f"adapter {status}"] = ["info", f"me/status-{status}"]
            steps[f"backbone {status}"] = build_train_command("unused", f"me/status-{status}")
        hub.pending_failures["me/lfs", "upload"] = [Failure(403)]
        steps |= {"lfs": build_train_command("lfs"), "break xet": BREAK_XET, "xet": build_train_command("xet")}
        environment = hub.get_environment(directory / "home") | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return SimpleNamespace(outcomes=run_steps(steps, directory, environment), repos=hub.repos, directory=directory)


@pytest.mark.parametrize("name", TRANSIENT_FAILURES)
def test_transient_failure_is_retried_and_commits_once(scenario, name):
    outcome, repo = scenario.outcomes[name], scenario.repos[f"me/{name}"]
    assert outcome.status == 0, outcome.err
    assert get_delays(outcome) == TRANSIENT_FAILURES[name][2]
    assert len(repo.commits) == 2 and repo.refs["task-2"] == repo.refs["main"]


@pytest.mark.parametrize("name", PERMANENT_FAILURES)
def test_failed_push_reports_server_reason(scenario, name):
    outcome, (*_, delays, message) = scenario.outcomes[name], PERMANENT_FAILURES[name]
    assert outcome.status == 1 and get_delays(outcome) == delays
    assert message in outcome.err.splitlines()[-1] and "network" not in outcome.err


@pytest.mark.parametrize("status", DOWNLOAD_MESSAGES)
@pytest.mark.parametrize("subject", ["adapter", "backbone"])
def test_failed_download_reports_server_reason(scenario, subject, status):
    outcome = scenario.outcomes[f"{subject} {status}"]
    assert outcome.status == 1 and f"The {subject} me/status-{status}" in outcome.err
    assert f"{status}: The reason). {DOWNLOAD_MESSAGES[status]}" in outcome.err and "network" not in outcome.err


def test_failed_lfs_upload_is_repeated_after_next_task(scenario):
    outcome = scenario.outcomes["lfs"]
    assert outcome.status == 0 and "Training continues" in outcome.err
    assert list(scenario.repos["me/lfs"].refs) == ["main", "task-1", "task-2"]


def test_xet_error_does_not_stop_training(scenario):
    outcome = scenario.outcomes["xet"]
    assert outcome.status == 1 and (scenario.directory / "xet/results.json").exists()
    assert outcome.err.count("(RuntimeError: CAS service error)") == 2 and "rf-prompt push" in outcome.err
