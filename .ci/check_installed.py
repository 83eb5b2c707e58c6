"""Use an installed rf-prompt-peft, without extras, as the README does, in an empty directory.

Usage: ENVIRONMENT/bin/python -I .ci/check_installed.py
"""

import contextlib
import csv
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import av
import soundfile

CHECKOUT = Path(__file__).resolve().parents[1]
FIXTURES = CHECKOUT / "tests/formats/v1"
BACKBONE = "facebook/wav2vec2-base-960h"


def check_files() -> None:
    """Assert that exactly the tracked files under src/ are installed, and import each module that needs no extra."""
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=CHECKOUT / "src", text=True)
    tracked = set(filter(None, listing.split("\0")))
    files = map(str, importlib.metadata.files("rf-prompt-peft"))
    installed = {name for name in files if not re.search(r"^\.\./|\.dist-info/|__pycache__/", name)}
    assert installed == tracked, f"Missing: {sorted(tracked - installed)}. Unexpected: {sorted(installed - tracked)}."
    for name in sorted(installed):
        if name.endswith(".py") and not name.startswith("rf_prompt_peft/serving/"):
            module = importlib.import_module(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
            assert Path(module.__file__).is_relative_to(sys.prefix), f"{module} is not the installed one."
    print(f"All {len(tracked)} tracked files are installed.", flush=True)


def check_missing_extra() -> None:
    """Assert that `serve` names the extra to install. check_service.py runs it with the extra."""
    assert importlib.util.find_spec("fastapi") is None, "The environment already has the serve extra."
    process = subprocess.run([Path(sys.executable).with_name("rf-prompt"), "serve"], capture_output=True, text=True)
    assert process.returncode == 1 and "pip install '.[serve]'" in process.stderr, process.stderr


def run_command(arguments: str) -> str:
    print(f"$ rf-prompt {arguments}", flush=True)
    return subprocess.check_output([Path(sys.executable).with_name("rf-prompt"), *shlex.split(arguments)], text=True)


def check_commands() -> None:
    # A local directory with the Hub id's name substitutes a tiny backbone for the real one.
    shutil.copytree(FIXTURES / "backbone", BACKBONE)
    corpus = Path(importlib.util.find_spec("rf_prompt_peft").origin).with_name("demo_corpus")
    for task, directory in (("1_formant", "first"), ("4_vits", "second")):
        with (corpus / task / "dev.csv").open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                source = corpus / task / row["audio_path"]
                target = Path(directory, "real" if source.stem.endswith("_real") else "fake")
                target.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
    soundfile.write("recording.wav", *soundfile.read(min(Path("first/real").iterdir())))

    assert "Average EER" in run_command("demo --max_steps 1 --disable_tqdm")
    (result,) = json.loads(run_command("score runs/demo/adapter recording.wav --json"))
    assert result["verdict"] in ("real", "fake")
    # The tiny backbone's detectors rank this audio at random.
    options = "--max_steps 1 --disable_tqdm --allow_contradiction"
    run_command(f"learn runs/demo/adapter --real first/real --fake first/fake --name new --output_dir new {options}")
    tasks = read_tasks("new")
    assert len(tasks) == 5 and tasks[-1] == "new"

    for name in ("first", "second"):
        recordings = f"--real {name}/real --fake {name}/fake"
        run_command(f"learn {recordings} --name {name} --model_name_or_path {BACKBONE} --output_dir {name}-memory")
    run_command("merge first-memory second-memory --output_dir merged")
    run_command("unlearn merged --name first --output_dir unlearned")
    assert read_tasks("unlearned") == ["second"]
    weights = [Path(name, "adapter_model.safetensors").read_bytes() for name in ("unlearned", "second-memory")]
    assert weights[0] == weights[1]


def check_pretrained() -> None:
    """Score an M4A file with no other step. This alone uses the network, to download the backbone."""
    samples, rate = soundfile.read("recording.wav", dtype="float32")
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = rate
    with av.open("recording.m4a", "w") as container:
        stream = container.add_stream("aac", rate=rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode()])
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="0"):
        (result,) = json.loads(run_command("score recording.m4a --json"))
    assert result["verdict"] == "real"


def check_export() -> None:
    """Export a prompt detector and a memory, and score with each file as the example does."""
    for detector in ("new", "merged"):
        run_command(f"export {detector} --output {detector}.onnx")
        example = [sys.executable, "-I", CHECKOUT / "examples/score_onnx.py", f"{detector}.onnx", "recording.wav"]
        _, score = subprocess.check_output(example, text=True).split()
        (result,) = json.loads(
            run_command(f"score {detector} recording.wav --first_window --precision float32 --json")
        )
        assert abs(float(score) - result["score"]) < 0.01


def read_tasks(detector: str) -> list[str]:
    return json.loads(run_command(f"info {detector} --json"))["tasks"]


def check_snippets() -> None:
    snippets = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(encoding="utf-8"), re.S)
    output = subprocess.check_output([sys.executable, "-I", "-c", "\n".join(snippets)], text=True)
    assert re.search(r"(real|fake) \d", output) and Path("adapter/adapter_model.safetensors").is_file()
    print(f"The README's {len(snippets)} snippets ran.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in ("PYTHONPATH", "RFPROMPT_DATA_ROOT"):
            os.environ.pop(name, None)
        os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "RF_PROMPT_CACHE": f"{directory}/cache"}
        check_files()
        check_missing_extra()
        check_commands()
        check_pretrained()
        check_export()
        check_snippets()
