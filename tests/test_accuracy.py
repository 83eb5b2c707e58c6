"""The accuracy of the memory on the demo corpus and a pretrained backbone, which this test downloads."""

import json
import os
import statistics
import subprocess
import sys

import pytest

from rf_prompt_peft.demo import CORPUS_DIRECTORY


@pytest.mark.slow
def test_memory_keeps_its_accuracy_on_demo_corpus(tmp_path):
    # Only three fakes per task, so that a weaker memory makes errors.
    options = ["--dataset", CORPUS_DIRECTORY, "--method", "memory", "--unique_fakes", "3", "--precision", "float32"]
    options += ["--model_name_or_path", "facebook/wav2vec2-base-960h", "--num_layers", "2", "--output_dir", tmp_path]
    command = [sys.executable, "-c", "import sys, rf_prompt_cli; sys.exit(rf_prompt_cli.main())", "train", *options]
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    subprocess.run(command, env=environment, check=True)
    results = json.loads((tmp_path / "results.json").read_bytes())
    # One error among the 160 eval clips is tolerated. The other bounds are 1.5 times the measured 0.076 and 21.7.
    assert results["pooled_eer"] <= 1.25 and results["eval"]["cllr"] < 0.115
    assert statistics.mean(row[-1] for row in results["full_eer_matrix"][:-1]) < 32.5  # on the unseen last task
