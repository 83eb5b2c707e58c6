import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import tiny
import torch
import transformers
from detection.signals import ToneScorer, create_noise
from peft import AutoPeftModel, get_peft_model
from speech import create_labeled_speech, create_speech, write_speech_clip

from rf_prompt_peft import Detector, RFPromptConfig, RFPromptError
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.audio import standardize_window
from rf_prompt_peft.detection.pipeline import DetectionPipeline


def get_scores(results):
    return [result.score for result in results]


def test_reloaded_detector_reproduces_run_scores(run, detector):
    table = pd.read_csv(run / "scores.csv")
    results = detector.score(table.path, first_window=True)
    assert get_scores(results) == pytest.approx(table.score.tolist(), abs=1e-4)
    assert [result.verdict for result in results] == table.verdict.tolist()
    assert [result.fake_probability for result in results] == pytest.approx(table.fake_probability.tolist(), abs=1e-4)


def test_calibration_survives_peft_save(run, detector, tmp_path):
    AutoPeftModel.from_pretrained(run / "adapter").save_pretrained(tmp_path, save_embedding_layers=False)
    copy = Detector.from_pretrained(tmp_path, precision="float32")
    assert copy.score((create_speech(1, 0), 16_000)) == detector.score((create_speech(1, 0), 16_000))
    assert copy.score((create_speech(1, 0), 16_000))[0].score is not None


@pytest.mark.parametrize("family", ["xls-r", "w2v-bert"])
def test_uncalibrated_score_is_logit_difference(family):
    model = get_peft_model(tiny.create_backbone(family), RFPromptConfig())
    (result,) = Detector(CalibratedScorer(model).eval()).score(
        create_noise(9), sampling_rate=16_000, first_window=True
    )
    window = standardize_window(create_noise(9))
    inputs = torch.from_numpy(window)[None]
    if family == "w2v-bert":
        inputs = transformers.SeamlessM4TFeatureExtractor()(window, sampling_rate=16_000, return_tensors="pt")
        inputs = inputs.input_features
    real, fake = model(inputs).logits[0].tolist()
    assert result.score == pytest.approx(real - fake, abs=1e-6) and len(result.windows) == 1


def test_all_input_types_give_same_score(detector, tmp_path):
    pcm = (soxr.resample(create_speech(2, 0), 16_000, 44_100) * [[1], [0.5]] * 2**15).astype(np.int16)
    path, floats = tmp_path / "a.wav", pcm / 2**15
    soundfile.write(path, pcm.T, 44_100)
    rows = {"audio": [{"bytes": path.read_bytes(), "path": "x.wav"}, {"bytes": None, "path": str(path)}]}
    table = datasets.Dataset.from_dict(rows).cast_column("audio", datasets.Audio())
    inputs = [path, str(path), tmp_path, path.read_bytes(), (pcm, 44_100), (floats.T, 44_100)]
    inputs += [(torch.tensor(floats), 44_100), {"array": floats.mean(axis=0), "sampling_rate": 44_100}]
    results = [result for item in inputs for result in detector.score(item)]
    results += detector.score(inputs) + detector.score(table["audio"]) + detector.score(pcm, sampling_rate=44_100)
    results += detector.score(table.to_iterable_dataset()["audio"])
    assert get_scores(results) == pytest.approx([results[0].score] * 21, abs=1e-4)
    assert results[0].score is not None and results[0].seconds == 2


@pytest.mark.parametrize(
    ("audio", "message"), [(create_noise(1), "no sample rate"), ([3], "is a int"), (None, "NoneType")]
)
def test_unsupported_input_raises(detector, audio, message):
    with pytest.raises(RFPromptError, match=message):
        detector.score(audio)


def test_invalid_recordings_get_reason_and_others_get_score(detector, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "empty").mkdir()
    peak = create_noise(1) / np.abs(create_noise(1)).max()
    cases = [
        ("silent", np.zeros(90_000)),
        ("silent", np.full(16_000, 0.3)),
        ("silent", peak * 10 ** (-71 / 20)),
        ("no speech", peak * 10 ** (-68 / 20)),
        ("too short", create_speech(0.499, 1)),
        (None, create_speech(0.5, 1)),
        ("too short", np.zeros(0)),
        ("not finite", np.append(create_speech(12, 0), np.nan)),
        ("unreadable", tmp_path / "text.wav"),
        ("unreadable", tmp_path / "absent.wav"),
        ("unreadable", tmp_path / "empty"),
        (None, create_speech(1, 0)),
    ]
    results = detector.score([audio for _, audio in cases], sampling_rate=16_000)
    for (verdict, _), result in zip(cases, results, strict=True):
        if verdict:
            assert (result.verdict, result.score, result.fake_probability) == (verdict, None, None)
            assert result.path in result.reason
        else:
            assert result.verdict in ("real", "fake") and 0 < result.fake_probability < 1 and not result.reason


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_score_is_independent_of_batch_and_thread(run, precision):
    detector = Detector.from_pretrained(run / "adapter", precision=precision)
    clips = [(create_labeled_speech(seed % 2, seed, 1 + seed), 16_000) for seed in range(6)]
    batched = get_scores(detector.score(clips))
    with ThreadPoolExecutor(3) as pool:
        single = [results[0].score for results in pool.map(detector.score, clips)]
    assert single == pytest.approx(batched, abs=1e-4) and np.ptp(batched) > 1e-2


def test_stream_yields_before_input_ends(detector):
    counter = itertools.count()
    recordings = ((create_speech(1, seed), 16_000) for seed in counter)
    assert next(detector.stream(recordings)).path == "<recording 0>" and next(counter) <= 9


def test_ten_second_splice_is_detected():
    detector, real = Detector(ToneScorer()), create_speech(120, 0)
    spliced = real.copy()
    spliced[50 * 16_000 : 60 * 16_000] = create_labeled_speech(1, 1, seconds=10)
    clean, found = detector.score([real, spliced], sampling_rate=16_000)
    assert (clean.verdict, clean.suspect, found.verdict, found.seconds) == ("real", (), "fake", 120)
    ((start, end, _),) = found.suspect
    assert 46 < start < 54 and 56 < end < 64


class GeneratorScorer(ToneScorer):
    """Real windows fit the first generator best, and fake windows get `fake_scores`."""

    generator_names = ("first", "second", "third")

    def __init__(self, fake_scores):
        super().__init__()
        self.fake_scores = fake_scores

    def score_windows(self, windows):
        scores, _ = super().score_windows(windows)
        return scores, np.where(scores[:, None] > 0, [100, -100, -100], self.fake_scores)


@pytest.mark.parametrize(("fake_scores", "expected"), [([-1, 2, 1], "second"), ([-3, -1, -2], None)])
def test_closest_generator_is_chosen_from_fake_windows(fake_scores, expected):
    real = create_speech(9, 0)
    recordings = [real, np.concatenate([real, create_labeled_speech(1, 1, seconds=12)])]
    results = Detector(GeneratorScorer(fake_scores)).score(recordings, sampling_rate=16_000)
    assert [(result.verdict, result.closest_generator) for result in results] == [("real", None), ("fake", expected)]


def test_memory_is_independent_of_duration(tmp_path):
    peaks = []
    # Load the voice activity detector before the measurement.
    Detector(ToneScorer()).score((create_speech(1, 0), 16_000))
    for minutes in (1, 4):
        soundfile.write(tmp_path / "a.wav", np.tile(create_speech(30, 0), 2 * minutes), 16_000)
        tracemalloc.start()
        assert Detector(ToneScorer()).score(tmp_path / "a.wav")[0].seconds == 60 * minutes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_false_alarm_rate_sets_threshold(detector):
    real = [(create_speech(1, seed), 16_000) for seed in range(19)]
    strict = detector.with_false_alarm_rate(0.2, [*real, (create_noise(1), 16_000)])
    # Four of the 20 intervals, and three of these clips, lie below the fourth lowest score.
    assert [result.verdict for result in strict.score(real)].count("fake") == 3
    assert detector.threshold == 0 and get_scores(strict.score(real)) == get_scores(detector.score(real))
    with pytest.raises(RFPromptError, match="at least 99 real recordings"):
        detector.with_false_alarm_rate(0.01, real[:2])
    with pytest.raises(RFPromptError, match="between 0 and 1"):
        detector.with_false_alarm_rate(5, real)


def test_pipeline_matches_detector(detector, run, tmp_path):
    paths = [str(tmp_path / f"{label}.wav") for label in (0, 1)]
    for label, path in enumerate(paths):
        write_speech_clip(path, label, seed=label)
    stock = transformers.pipeline(
        "audio-classification", AutoPeftModel.from_pretrained(run / "adapter"), pipeline_class=DetectionPipeline
    )
    for pipe in (detector.pipeline(), stock):
        for labels, result in zip(pipe(paths), detector.score(paths), strict=True):
            assert labels[0]["label"] == result.verdict
            fake = next(label["score"] for label in labels if label["label"] == "fake")
            assert fake == pytest.approx(result.fake_probability, abs=1e-4)
        assert len(pipe({"raw": create_speech(1, 0), "sampling_rate": 16_000}, top_k=1)) == 1
        assert pipe(np.zeros(16_000), sampling_rate=16_000)[0]["label"] == "silent"


def test_loading_errors_name_cause(run):
    with pytest.raises(RFPromptError, match="batch_size"):
        Detector(ToneScorer(), batch_size=0)
    with pytest.raises(RFPromptError, match="has no revisions"):
        Detector.from_pretrained(run / "adapter", revision="task-1")
    with pytest.raises(RFPromptError, match="Hub cannot be reached"):
        Detector.from_pretrained("me/detector")
    with pytest.raises(RFPromptError, match="not a directory, nor a Hub id"):
        Detector.from_pretrained(run / "absent")
    with pytest.raises(RFPromptError, match="device abacus"):
        Detector.from_pretrained(run / "adapter", device="abacus")
