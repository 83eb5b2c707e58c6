"""Documented names keep their import paths, scoring has a small import graph, and CI tests the declared bounds."""

import configparser
import dataclasses
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from rf_prompt_cli import main

ROOT = Path(__file__).parents[1]
# Every name that the README, docs/ or examples/ of a release shows. Entries are added, and never removed.
PUBLIC_NAMES = {
    "rf_prompt_cli": "main",
    "rf_prompt_peft": """
        RFPromptConfig RFPromptError Detector.from_pretrained Detector.model Detector.pipeline Detector.score
        Detector.push_to_hub Detector.save_pretrained
        Detector.stream Detector.with_false_alarm_rate RFPromptModel.add_expert RFPromptModel.bank RFPromptModel.layer
        RFPromptModel.retention_losses RFPromptModel.routing_weights""",
    "rf_prompt_peft.adapter.prompts": "Prompts",
    "rf_prompt_peft.adapter.scoring": "CalibratedScorer",
    "rf_prompt_peft.adapter.speed": "speed_up",
    "rf_prompt_peft.audio": "read_window",
    "rf_prompt_peft.backbone.front_end": "model_inputs",
    "rf_prompt_peft.checkpoint": "DetectorCheckpoint.resolve",
    "rf_prompt_peft.conversion.onnx": "export_onnx",
    "rf_prompt_peft.data": "limit_fakes load_tasks",
    "rf_prompt_peft.detection.detector": "WindowScorer.score_windows",
    "rf_prompt_peft.detection.timeline": "draw_timeline",
    "rf_prompt_peft.errors": """
        CheckpointError DatasetError DivergenceError FormatVersionError HubError InvalidArgumentError
        InvalidAudioError OutputError RFPromptError""",
    "rf_prompt_peft.hub": "Destination push_detectors",
    "rf_prompt_peft.methods": """
        METHODS StatefulMethod EWC.strength LwF.temperature OWM.alpha RegO.quantile RegO.forgetting_threshold
        Lesson.shuffled_batches Method.prompts Method.adapter_config Method.before_task Method.learn Method.loss
        Method.after_backward Method.after_step Method.after_task Method.calibration Method.state_dict
        Method.load_state_dict""",
    "rf_prompt_peft.metrics": "act_dcf cllr eer_interval equal_error_rate evaluate_scores min_dcf",
    "rf_prompt_peft.metrics.eer": "EER",
    "rf_prompt_peft.report": "write_report",
    "rf_prompt_peft.studies": "as_markdown run_study",
    "rf_prompt_peft.training": "ContinualArguments RunArguments TaskTrainer TeachArguments run_continual teach",
}
PUBLIC_PARAMETERS = {
    "Detector.from_pretrained": "backbone batch_size device precision revision",
    "Detector.push_to_hub": "repo_id public token with_state",
    "Detector.score": "first_window sampling_rate",
    "Detector.stream": "first_window sampling_rate",
    "data.limit_fakes": "task unique seed",
    "data.load_tasks": "dataset protocol data_root",
    "metrics.evaluate_scores": "key",
    "report.write_report": "figures",
    "studies.run_study": "seeds",
}
PUBLIC_FIELDS = {
    "RFPromptConfig": """
        backbone_fingerprint final_layer_norm format_version head inherit_expert init_scale memory num_experts
        num_fake_tokens num_layers num_real_tokens orthogonal_init orthogonality_loss_layers orthogonality_loss_weight
        prompt_dropout prompts real_loss real_loss_layers real_loss_weight routing routing_temperature score_offset
        score_scale""",
    "detection.Result": """
        path verdict score fake_probability seconds suspect reason windows channel lost_seconds closest_generator""",
    "methods.Lesson": "model task index features",
    "training.RunArguments": "dataset",
    "training.TeachArguments": "detector fake name real",
}


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_documented_names_are_importable(module):
    for name in PUBLIC_NAMES[module].split():
        pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("path", PUBLIC_PARAMETERS)
def test_documented_parameters_exist(path):
    signature = inspect.signature(pkgutil.resolve_name(f"rf_prompt_peft.{path}"))
    assert set(PUBLIC_PARAMETERS[path].split()) <= set(signature.parameters)


@pytest.mark.parametrize("path", PUBLIC_FIELDS)
def test_documented_fields_exist(path):
    dataclass = pkgutil.resolve_name(f"rf_prompt_peft.{path}")
    attributes = {field.name for field in dataclasses.fields(dataclass)} | set(dir(dataclass))
    assert set(PUBLIC_FIELDS[path].split()) <= attributes


def test_importing_detector_loads_no_data_or_training_module():
    program = "import sys; from rf_prompt_peft import Detector; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    packages = {f"rf_prompt_peft.{name}" for name in ("data", "features", "methods", "tables", "training")}
    assert "rf_prompt_peft.detection" in loaded_modules
    assert loaded_modules & (packages | {"bs4", "datasets", "pandas", "pyarrow"}) == set()


def test_lowest_constraints_match_lower_bounds():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    requirements = setup["options"]["install_requires"].split() + setup["options.extras_require"]["serve"].split()
    expected = [requirement.split(",")[0].replace(">=", "==") for requirement in requirements]
    assert sorted(re.findall(r"^[^#\s]+", (ROOT / "constraints-lowest.txt").read_text(), re.M)) == sorted(expected)


def test_version_option_prints_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rf-prompt {version('rf-prompt-peft')}\n"
