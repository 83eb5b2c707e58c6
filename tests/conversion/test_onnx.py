import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from peft import get_peft_model
from speech import write_speech_clip
from torch.testing import assert_close

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES
from rf_prompt_peft.conversion import onnx
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError, OutputError

ROOT = Path(__file__).parents[2]
MEMORY = {"prompts": "none", "head": "none", "memory": True}
# Neither centered nor of unit variance, and with a tone of another amplitude in each row.
WAVEFORMS = np.float32(
    np.random.default_rng(0).normal(0.1, 0.02, (5, WINDOW_SAMPLES))
    + np.outer(np.linspace(0, 0.2, 5), np.sin(np.arange(WINDOW_SAMPLES) ** 1.1 / 9))
)


def save_detector(directory, family, **settings):
    tiny.create_backbone(family).save_pretrained(directory / "backbone")
    config = RFPromptConfig(**{"num_layers": 1, "score_scale": 2.0, "score_offset": 0.5, "threshold": 0.25} | settings)
    model = get_peft_model(tiny.create_backbone(family), config)
    if model.layer.bank is not None:
        model.add_expert(tiny.create_inputs(family))
    if model.layer.memory is not None:
        model.layer.memory.weight.normal_()
    model.layer.config.base_model_name_or_path = str(directory / "backbone")
    model.save_pretrained(directory / "adapter")
    return directory / "adapter"


def run_session(path, waveforms):
    return onnxruntime.InferenceSession(path).run(["score"], {"waveform": waveforms})[0]


def assert_scores_equal_detector(path, adapter, tolerance=1e-3, relative_tolerance=0):
    """Also assert that a score is independent of the batch."""
    detector = Detector.from_pretrained(adapter, precision="float32", device="cpu")
    results = detector.score(list(WAVEFORMS), sampling_rate=SAMPLE_RATE, first_window=True)
    scores = run_session(path, WAVEFORMS)
    assert scores.dtype == np.float32 and scores == pytest.approx(
        [r.score for r in results], relative_tolerance, tolerance
    )
    assert run_session(path, WAVEFORMS[-1:]) == pytest.approx(scores[-1:], abs=tolerance / 10)


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("memory"), "w2v-bert", **MEMORY)


@pytest.fixture(scope="module")
def exported_memory(memory):
    path = memory.with_name("memory.onnx")
    assert main(["export", str(memory), "--output", str(path)]) == 0
    return path


def test_exported_memory_equals_detector(exported_memory, memory):
    assert_scores_equal_detector(exported_memory, memory)


def test_file_has_dynamic_batch_and_no_local_paths(exported_memory, memory):
    session = onnxruntime.InferenceSession(exported_memory)
    signature = [(value.name, value.shape) for value in (*session.get_inputs(), *session.get_outputs())]
    assert signature == [("waveform", ["batch", WINDOW_SAMPLES]), ("score", ["batch"])]
    assert not any(str(path).encode() in exported_memory.read_bytes() for path in (ROOT, memory.parent, sys.prefix))


def test_example_equals_first_window_score(exported_memory, memory, tmp_path, monkeypatch, capsys):
    write_speech_clip(path := tmp_path / "recording.wav", 1, seed=0)
    monkeypatch.setattr(sys, "argv", ["score_onnx.py", str(exported_memory), str(path)])
    namespace = runpy.run_path(str(ROOT / "examples/score_onnx.py"))
    (result,) = Detector.from_pretrained(memory, precision="float32", device="cpu").score(path, first_window=True)
    verdict, score = capsys.readouterr().out.split()
    assert (verdict, namespace["threshold"]) == (result.verdict, 0.25)
    assert float(score) == pytest.approx(result.score, abs=1e-3)


def test_int8_memory_approximates_detector(memory, tmp_path):
    onnx.export_onnx(memory, path := tmp_path / "int8.onnx", precision="int8")
    assert b"MatMulInteger" in path.read_bytes()
    assert_scores_equal_detector(path, memory, tolerance=0.2)


def test_exported_prompts_equal_detector(tmp_path):
    onnx.export_onnx(adapter := save_detector(tmp_path, "xls-r"), tmp_path / "prompts.onnx")
    assert_scores_equal_detector(tmp_path / "prompts.onnx", adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, MEMORY) for family in ("wav2vec2", "wavlm", "conformer", "conformer-rotary", "data2vec")),
        *(("xls-r", {"prompts": kind}) for kind in ("oiso_prompt", "smope", "lora")),
        ("xls-r", {"prompts": "ka_prompt", "num_layers": 3}),
        ("w2v-bert", {"memory": True}),
    ],
    ids=str,
)
def test_other_architectures_export_in_int8(family, settings, tmp_path):
    onnx.export_onnx(adapter := save_detector(tmp_path, family, **settings), tmp_path / "a.onnx", precision="int8")
    # The reference is float32, and the conformers' scores reach 30.
    assert_scores_equal_detector(tmp_path / "a.onnx", adapter, tolerance=0.2, relative_tolerance=0.05)


def test_torch_export_of_peft_model_has_dynamic_batch():
    model = get_peft_model(tiny.create_backbone("wav2vec2"), RFPromptConfig(num_layers=1)).eval()
    example, inputs = tiny.create_inputs(batch=2), tiny.create_inputs(batch=5)
    shapes = torch.export.ShapesCollection()
    shapes[example] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    assert_close(program.module()(inputs).logits, model(inputs).logits)


def test_mismatched_export_leaves_existing_file(exported_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "_serialize_module", lambda *_: exported_memory.read_bytes())
    (path := tmp_path / "existing.onnx").write_bytes(b"existing")
    with pytest.raises(CheckpointError, match="was not written"):
        onnx.export_onnx(save_detector(tmp_path, "w2v-bert", **MEMORY, score_offset=0.6), path)
    assert path.read_bytes() == b"existing"


@pytest.mark.parametrize(("limit", "remedy"), [(60_000, "Use `precision` int8"), (1000, "lower `num_layers`")])
def test_weights_above_protobuf_limit_are_rejected(limit, remedy, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_WEIGHT_BYTES", limit)
    with pytest.raises(InvalidArgumentError, match=f"2 GiB. .*{remedy}"):
        onnx.export_onnx(memory, tmp_path / "large.onnx")


def test_invalid_arguments_are_rejected(memory, tmp_path):
    with pytest.raises(OutputError, match=r"ends in \.onnx"):
        onnx.export_onnx(memory, memory / "adapter_model.safetensors")
    with pytest.raises(InvalidArgumentError, match="choose from float32, int8"):
        onnx.export_onnx(memory, tmp_path / "half.onnx", precision="bfloat16")
