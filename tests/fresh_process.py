"""Runs commands in a subprocess, for settings that are read at import. Imports are slow, so one runs many."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace


def run_steps(steps, directory, environment=None):
    """Run each named step, a command's arguments or Python code. Return the `status`, `out` and `err` of each."""
    process = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps(steps),
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    outcomes = dict(map(json.loads, process.stdout.splitlines()))
    assert process.returncode == 0, f"Status {process.returncode} after {list(outcomes)[-1:]}: {process.stderr}"
    return {name: SimpleNamespace(**outcome) for name, outcome in outcomes.items()}


@contextlib.contextmanager
def _capture_stream(stream, outcome, key):
    """Redirect the file descriptor, which also captures log handlers that libraries created earlier."""
    with tempfile.TemporaryFile("w+") as file:
        saved_descriptor = os.dup(stream.fileno())
        os.dup2(file.fileno(), stream.fileno())
        try:
            yield
        finally:
            stream.flush()
            os.dup2(saved_descriptor, stream.fileno())
            os.close(saved_descriptor)
        file.seek(0)
        outcome[key] = file.read()


if __name__ == "__main__":
    from rf_prompt_cli import main

    for name, step in json.load(sys.stdin).items():
        outcome = {}
        with _capture_stream(sys.stdout, outcome, "out"), _capture_stream(sys.stderr, outcome, "err"):
            outcome["status"] = exec(step, {}) or 0 if isinstance(step, str) else main(step)
        print(json.dumps([name, outcome]), flush=True)
