"""A detector's `PeftModel` in transformers' own pipeline, which applies neither windows nor calibration."""

import warnings

import pytest
import tiny
import torch
import transformers
from peft import AutoPeftModel, get_peft_model
from speech import create_speech

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.detection.pipeline import DetectionPipeline
from rf_prompt_peft.labels import REAL


@pytest.fixture
def model(run):
    return AutoPeftModel.from_pretrained(run / "adapter")


def test_stock_pipeline_warns_and_names_replacement(model):
    feature_extractor = transformers.Wav2Vec2FeatureExtractor()
    pipe = transformers.pipeline("audio-classification", model, feature_extractor=feature_extractor, device="cpu")
    with pytest.warns(UserWarning, match=f"pipeline_class={DetectionPipeline.__module__}.DetectionPipeline"):
        pipe(create_speech(1, 0))


def test_calibrated_scoring_and_training_do_not_warn(model, recwarn):
    warnings.simplefilter("always")
    pipe = transformers.pipeline("audio-classification", model, pipeline_class=DetectionPipeline)
    assert pipe({"raw": create_speech(1, 0), "sampling_rate": 16_000})[0]["score"] is not None
    inputs = tiny.create_inputs().to(model.device)
    model(inputs, labels=torch.full((len(inputs),), REAL, device=model.device))
    model.train()(inputs)
    get_peft_model(tiny.create_backbone(), RFPromptConfig()).eval()(inputs.cpu())
    assert not [warning for warning in recwarn if "calibration" in str(warning.message)]
