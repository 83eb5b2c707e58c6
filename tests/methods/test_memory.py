import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from peft import PeftModel, get_peft_model
from run_files import read_task_statistics, sum_weights
from safetensors.torch import load_file
from torch.testing import assert_close

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.data import Task, load_tasks
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.methods import Lesson, MemoryOnly, RFPromptMemory
from rf_prompt_peft.training import ContinualArguments
from rf_prompt_peft.training.learner import Learner, create_model

MEMORY_ONLY = {"memory": True, "head": "none", "prompts": "none"}


def test_new_memory_loads_only_its_layers(tmp_path):
    tiny.create_backbone(num_hidden_layers=7).save_pretrained(tmp_path)
    model = create_model(str(tmp_path), PromptSettings(), MemoryOnly(), seed=0)
    assert model.backbone.config.num_hidden_layers == model.layer.config.num_layers == 5


@pytest.mark.parametrize(("width", "means"), [(70, 32), (32, 16)])
def test_narrow_memory_gives_output_means_up_to_half_of_features(width, means):
    x, base, units = tiny.create_inputs(), tiny.create_backbone(), []
    base.encoder.layers[0].feed_forward.output_dense.register_forward_pre_hook(lambda _, inputs: units.extend(inputs))
    mean = base(x, output_hidden_states=True).hidden_states[1].mean(dim=1)
    model = get_peft_model(base, RFPromptConfig(**MEMORY_ONLY, num_layers=1, memory_width=width)).eval()
    log_std = (units[0].std(dim=1, correction=0) + 1e-3).log()
    kept = [column * 48 // (width - means) for column in range(width - means)]
    expected = torch.cat([mean[:, :: 32 // means], log_std[:, kept]], dim=1)
    assert_close(encode_frozen(model.backbone, x)[0]["statistics"][:, 0], expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_memory_supports_every_family(family, tmp_path):
    x, base = tiny.create_inputs(family), tiny.create_backbone(family)
    plain = base(x, output_hidden_states=True)
    model = get_peft_model(base, RFPromptConfig(**MEMORY_ONLY, num_layers=2, memory_first_layer=1)).eval()
    statistics = encode_frozen(model.backbone, x)[0]["statistics"]
    assert statistics.shape == (3, 2, 32 + 48)
    assert_close(statistics[:, 1, :32], plain.hidden_states[2].mean(dim=1))

    model.layer.memory.weight.normal_()
    model.save_pretrained(tmp_path)
    output = PeftModel.from_pretrained(tiny.create_backbone(family), tmp_path)(x, output_hidden_states=True)
    assert_close(output.logits, model(x).logits)
    assert output.logits.all() and len(output.hidden_states) == 3
    with model.disable_adapter():
        assert_close(model(x).last_hidden_state, plain.last_hidden_state)
    assert not any("forward" in vars(module) for module in model.unload().modules())


def test_memory_omits_layers_before_its_first():
    all_layers, last_layers = (
        get_peft_model(tiny.create_backbone(), RFPromptConfig(**MEMORY_ONLY, memory_first_layer=first)).eval()
        for first in (1, 2)
    )
    expected = encode_frozen(all_layers.backbone, tiny.create_inputs())[0]["statistics"][:, 1:]
    assert_close(encode_frozen(last_layers.backbone, tiny.create_inputs())[0]["statistics"], expected)


def test_statistics_are_independent_of_prompts_and_threads():
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig(memory=True))
    batches = [tiny.create_inputs(seed=seed) for seed in range(16)]
    expected = [encode_frozen(model.backbone, x)[0]["statistics"] for x in batches]
    model.add_expert(batches[0])
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: encode_frozen(model.backbone, x)[0]["statistics"], batches))
    assert_close(actual, expected)


def test_tasks_in_any_order_equal_joint_fit(tmp_path):
    a, b, c = tasks = load_tasks(str(tiny.write_dataset(tmp_path / "data", tasks=3)))
    merged = Task("all", a.train + b.train + c.train, a.dev + b.dev + c.dev, [])
    clips = [clip for task in tasks for clip in task.eval]
    digests = compute_audio_digests(clip.path for clip in merged.train + merged.dev + clips)
    start, scores = get_peft_model(tiny.create_backbone(), RFPromptConfig(**MEMORY_ONLY)), []
    for order in ([merged], [a, b, c], [c, a, b]):
        learner = Learner(copy.deepcopy(start), MemoryOnly(), ContinualArguments(tmp_path, use_cpu=True), digests)
        for index, task in enumerate(order):
            learner.learn_task(task, index, tmp_path)
        scores.append(learner.score_clips(clips))
    # The statistics' directions are rounded to float16.
    assert scores[1] == pytest.approx(scores[0], rel=1e-2) and np.array_equal(scores[1], scores[2])
    assert ((scores[0] > 0) == [clip.label == 0 for clip in clips]).all()


@pytest.fixture(scope="module", params=["memory", "rf_prompt_memory"])
def run(request, tiny_dataset, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, directory, "--method", request.param)) == 0
    return directory


@pytest.fixture
def learn(tmp_path):
    options = tiny.write_recordings(tmp_path, count=15)
    return lambda detector: main(tiny.build_learn_command("new", tmp_path / "output_dir", detector, *options))


def test_scoring_needs_no_method_state_but_learning_does(run, learn, tmp_path, capsys):
    detector = shutil.copytree(run / "adapter", tmp_path / "detector")
    (detector / "method.safetensors").unlink()
    (detector / "history.json").unlink()
    table = pd.read_csv(run / "scores.csv")
    results = Detector.from_pretrained(detector, precision="float32").score(table.path.tolist(), first_window=True)
    assert [result.score for result in results] == pytest.approx(table.score.tolist(), rel=1e-3, abs=1e-3)

    assert learn(detector) == 1
    assert "lacks method.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "output_dir").exists()


@pytest.mark.parametrize(("length", "message"), [(None, "another task"), (1000, "truncated or corrupt")])
def test_stale_or_corrupt_method_state_is_rejected(run, learn, tmp_path, capsys, length, message):
    detector = shutil.copytree(run / "adapter", tmp_path / "detector")
    (detector / "method.safetensors").write_bytes((run / "task-1/adapter/method.safetensors").read_bytes()[:length])
    assert learn(detector) == 1
    assert message in capsys.readouterr().err


def test_learn_accumulates_statistics(run, learn, tmp_path):
    assert learn(run / "adapter") == 0
    before, after = map(read_task_statistics, (run / "adapter", tmp_path / "output_dir"))
    assert [task.names for task in after] == [["t1"], ["t2"], ["new"]]
    assert (sum_weights(before), sum_weights(after)) == ([8, 8], [20, 20])
    assert json.loads((tmp_path / "output_dir/results.json").read_text())["eers"][0]["after"] == 0


def test_run_resumes_from_method_state(run, tiny_dataset, tiny_backbone, tmp_path):
    shutil.copytree(run / "task-1", tmp_path / "task-1")
    shutil.copy(run / "run.json", tmp_path)
    method = json.loads((run / "run.json").read_text())["settings"]["method"]
    assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, tmp_path, "--method", method)) == 0
    assert np.array_equal(*(pd.read_csv(directory / "scores.csv").score for directory in (run, tmp_path)))


def test_memory_does_not_change_rf_prompt_training(tiny_dataset, tiny_backbone, tmp_path):
    weights = []
    for method in ("rf_prompt", "rf_prompt_memory"):
        assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, tmp_path / method, "--method", method)) == 0
        weights.append(load_file(tmp_path / method / "adapter/adapter_model.safetensors"))
    baseline, ensembled = weights
    assert_close({key: ensembled[key] for key in baseline}, baseline, atol=0, rtol=0)
    assert ensembled["base_model.model.encoder.rf_prompt_memory.weight"].any()


@pytest.mark.parametrize(("sign", "is_used"), [(1, True), (-1, False)], ids=["correct", "inverted"])
def test_ensemble_uses_head_only_if_it_ranks_dev_split_correctly(tiny_dataset, tmp_path, monkeypatch, sign, is_used):
    task = load_tasks(str(tiny_dataset))[0]
    monkeypatch.setattr(Lesson, "score", lambda _, clips: sign * np.float32([1 - 2 * clip.label for clip in clips]))
    monkeypatch.setattr(RFPromptMemory, "learn", lambda *_: None)
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig(memory=True))
    digests = compute_audio_digests(clip.path for clip in task.train + task.dev)
    Learner(model, RFPromptMemory(), ContinualArguments(tmp_path, use_cpu=True), digests).learn_task(task, 0, tmp_path)
    assert bool(model.layer.memory.head_weight > 0) == is_used
