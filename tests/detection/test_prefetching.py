import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from detection.signals import ToneScorer, create_noise
from speech import create_labeled_speech, create_speech
from tqdm import tqdm

from rf_prompt_peft import Detector
from rf_prompt_peft.audio import windows
from rf_prompt_peft.detection import prefetching
from rf_prompt_peft.utils.devices import get_encoding_batch_size

TIMEOUT_SECONDS = 60


def join_decoder_threads():
    for thread in threading.enumerate():
        if thread.name.startswith("rf-prompt-decoder"):
            thread.join(TIMEOUT_SECONDS)
            assert not thread.is_alive()


def test_results_are_independent_of_batch_size_and_prefetching():
    clips = [create_labeled_speech(seed % 2, seed, seconds) for seed, seconds in enumerate((1, 30, 12.2, 0.2, 5, 17))]
    clips[2:2] = [np.zeros(16_000), create_noise(2), np.append(create_speech(20, 0), np.nan)]
    expected = Detector(ToneScorer(), batch_size=1).score(iter(clips), sampling_rate=16_000)
    assert len({result.verdict for result in expected}) == 6
    for batch_size in (1, 3, 32):
        actual = Detector(ToneScorer(), batch_size=batch_size).score(clips, sampling_rate=16_000)
        assert [(r.path, r.verdict, r.seconds) for r in actual] == [(r.path, r.verdict, r.seconds) for r in expected]
        assert [r.score for r in actual] == pytest.approx([r.score for r in expected], abs=1e-5)


@pytest.mark.parametrize(("clip_count", "seconds"), [(40, 1), (1, 160)])
def test_decoding_overlaps_scoring_with_bounded_lookahead(monkeypatch, clip_count, seconds):
    decoder_threads, lookaheads, is_scoring, is_overlapping = [], [], threading.Event(), threading.Event()

    def record_window(samples):
        decoder_threads.append(threading.current_thread())
        # The first batch and the first chunks are complete, so only a concurrent decoder can pass this point.
        if len(decoder_threads) == 8:
            assert is_scoring.wait(TIMEOUT_SECONDS)
            is_overlapping.set()
        return windows.standardize_window(samples)

    class BlockingScorer(ToneScorer):
        def score_windows(self, batch):
            is_scoring.set()
            assert is_overlapping.wait(TIMEOUT_SECONDS)
            lookaheads.append(len(decoder_threads) - self.window_count)
            return super().score_windows(batch)

    monkeypatch.setattr(prefetching, "standardize_window", record_window)
    Detector(BlockingScorer(), batch_size=4).score([(create_speech(seconds, 0), 16_000)] * clip_count)
    assert len(decoder_threads) >= 35 and threading.current_thread() not in decoder_threads and max(lookaheads) <= 12


@pytest.mark.parametrize("wrap_iterable", [iter, tqdm])
def test_generator_runs_on_calling_thread_and_may_reuse_file(tmp_path, wrap_iterable):
    threads = set()

    def write_recordings():
        for label in (0, 1, 0, 1, 1, 0):
            threads.add(threading.current_thread())
            soundfile.write(tmp_path / "a.wav", create_labeled_speech(label, 0), 16_000)
            yield tmp_path / "a.wav"

    verdicts = [result.verdict for result in Detector(ToneScorer()).score(wrap_iterable(write_recordings()))]
    assert verdicts == ["real", "fake", "real", "fake", "fake", "real"] and threads == {threading.current_thread()}


def test_pipes_of_one_sequential_writer_are_read_in_order(tmp_path):
    soundfile.write(tmp_path / "a.wav", create_speech(30, 0), 16_000)
    pipes = [tmp_path / f"pipe-{index}" for index in range(3)]
    for pipe in pipes:
        os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as writer:
        for pipe in pipes:
            writer.submit(pipe.write_bytes, (tmp_path / "a.wav").read_bytes())
        assert [result.seconds for result in Detector(ToneScorer()).score(pipes)] == [30] * 3


def test_closing_stream_cancels_decoding(monkeypatch):
    stream_channels, block_indices = windows.stream_channels, []
    is_decoding, is_closed = threading.Event(), threading.Event()

    def stream_silence(recording, report):
        if recording.name == "<recording 0>":
            yield from stream_channels(recording, report)
            return
        is_decoding.set()
        is_closed.wait(TIMEOUT_SECONDS)
        for index in range(100):
            block_indices.append(index)
            yield np.zeros((2**15, 1), np.float32)

    monkeypatch.setattr(windows, "stream_channels", stream_silence)
    results = Detector(ToneScorer(), batch_size=1).stream([(create_speech(1, 0), 16_000)] * 2)
    assert next(results).verdict == "real" and is_decoding.wait(TIMEOUT_SECONDS)
    results.close()
    is_closed.set()
    join_decoder_threads()
    assert block_indices == [0]


def test_decoder_exception_propagates(monkeypatch):
    monkeypatch.setattr(prefetching, "standardize_window", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Detector(ToneScorer()).score((create_speech(1, 0), 16_000))


@pytest.mark.parametrize(("gigabytes", "expected"), [(2, 4), (8, 16), (16, 32), (80, 64)])
def test_default_batch_size_follows_gpu_memory(detector, monkeypatch, gigabytes, expected):
    assert detector.batch_size == 4
    monkeypatch.setattr(type(detector.model.layer), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 10**9))
    assert Detector(detector.scorer).batch_size == get_encoding_batch_size(torch.device("cuda")) == expected
