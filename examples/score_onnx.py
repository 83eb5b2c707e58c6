"""Score the first window of a 16 kHz file without torch: python examples/score_onnx.py FILE.onnx AUDIO"""

import sys

import numpy as np
import onnxruntime
import soundfile

session = onnxruntime.InferenceSession(sys.argv[1])
samples, sample_rate = soundfile.read(sys.argv[2], frames=64_600, dtype="float32", always_2d=True)
assert sample_rate == 16_000, f"The sample rate is {sample_rate} Hz. Resample the audio to 16000 Hz."
waveform = np.resize(samples.mean(axis=1), (1, 64_600))  # repeats a shorter recording
score = session.run(["score"], {"waveform": waveform})[0][0]
threshold = float(session.get_modelmeta().custom_metadata_map["threshold"])
print("real" if score > threshold else "fake", score)
