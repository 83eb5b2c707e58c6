"""The real `huggingface_hub` client against a loopback mock of the Hub's dataset repositories."""

import io
import json
import subprocess
import sys

import loopback_hub
import pandas as pd
import pytest

# One process for all steps, because the client reads its endpoint at import time, and the import is slow.
SCRIPT = """
import json
from rf_prompt_cli import main
from rf_prompt_peft.data import load_tasks

def push_pool(*arguments):
    return main(["prepare", "--pool", "pool.csv", "--output_dir", "out", "--push_to_hub", *arguments])

cases = [["--seed", "1"], ["me/out"], ["me/open"], ["me/other"], ["me/new", "--public"], *[["me/licensed"]] * 2]
statuses = [push_pool(*arguments) for arguments in cases]
is_identical = load_tasks("me/out", "protocol_3", data_root=".") == load_tasks("out", "protocol_3")
(task,) = load_tasks("me/parquet")
assert (task.name, len(task.train), len(task.dev), len(task.eval)) == ("parquet", 6, 2, 2)
errors = []
for name in ("me/out", "me/other", "me/absent"):
    try:
        load_tasks(name, data_root="out")
    except ValueError as error:
        errors.append(str(error))
print(json.dumps([statuses, is_identical, errors]))
"""


@pytest.fixture
def hub():
    with loopback_hub.serve() as server:
        server.repos["me/open"] = loopback_hub.Repo(private=False)
        server.repos["me/other"] = loopback_hub.Repo(private=True, files={"README.md": b"another dataset"})
        server.repos["me/licensed"] = loopback_hub.Repo(True, {"README.md": b"---\nlicense: cc0-1.0\n---\n"})
        server.pending_failures["me/licensed", "commit"] = [loopback_hub.Failure(429, headers=[("Retry-After", 0)])]
        clips = pd.DataFrame({"audio": [b"%d" % index for index in range(10)], "label": ["real", "fake"] * 5})
        server.repos["me/parquet"] = loopback_hub.Repo(False, {"data/train-0.parquet": clips.to_parquet()})
        yield server


def test_pushed_dataset_loads_and_conflicting_repositories_are_rejected(hub, write_pool, tmp_path):
    write_pool(lambda rows: rows.assign(audio_path=f"{tmp_path}/" + rows["audio_path"]))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("user content")
    environment = hub.get_environment(tmp_path / "home")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    statuses, is_identical, errors = json.loads(process.stdout.splitlines()[-1])
    assert statuses == [0, 0, 1, 1, 0, 0, 0] and is_identical
    assert "me/open exists and is public" in process.stderr and not hub.repos["me/open"].files
    assert hub.repos["me/other"].files == {"README.md": b"another dataset"}
    for error, fragment in zip(errors, ("`data_root`", "is not prepared", "Check the name"), strict=True):
        assert fragment in error

    assert hub.repos["me/out"].private and not hub.repos["me/new"].private
    files = dict(hub.repos["me/out"].files)
    card = files.pop("README.md").decode()
    assert "\nlicense: unknown\n" in card
    assert hub.repos["me/licensed"].files["README.md"].decode() == card.replace("license: unknown", "license: cc0-1.0")
    assert f"Pushed {hub.address}/datasets/me/out\n" in process.stderr
    assert len(files) == 15 and all(name in card for name in files) and tmp_path.name not in card
    for content in files.values():
        assert pd.read_parquet(io.BytesIO(content))["path"].str.startswith("audio/").all()
