"""Export of a detector as one ONNX file, from a window of audio to its calibrated score."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES, read_audio, standardize_window
from rf_prompt_peft.backbone.families import get_family
from rf_prompt_peft.backbone.kernels.attention import enable_matmul_attention
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.conversion.onnx_int8 import quantize_layers
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError, OutputError
from rf_prompt_peft.utils.atomic_io import replace_file

# protobuf's limit of 2 GiB, less an allowance for the graph and its constants.
MAX_WEIGHT_BYTES = 2**31 - 2**25
# The absolute and the relative part of the largest accepted difference from torch's float32 scores.
TOLERANCES = {"float32": (0.01, 0.001), "int8": (1.0, 0.1)}
_OPSET_VERSION = 18
_CHECK_CLIPS = ("en_agent-alreadyon_real.ogg", "en_agent-alreadyon_piper_cori.ogg", "en_auth-incorrect_real.ogg")


class WaveformScorer(nn.Module):
    """Maps windows that are not yet standardized, (batch, sample), to calibrated scores, (batch,)."""

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        self.scorer = CalibratedScorer(model)

    def forward(self, waveform: Tensor) -> Tensor:
        centered = waveform.double() - waveform.double().mean(dim=1, keepdim=True)
        variance = (centered * centered).sum(dim=1, keepdim=True) / (WINDOW_SAMPLES - 1)
        return self.scorer((centered / (variance + 1e-7).sqrt()).float())[0]


def export_onnx(
    detector: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    precision: Literal["float32", "int8"] = "float32",
    revision: str | None = None,
    backbone: str | None = None,
) -> float:
    """Write a detector and its backbone as one ONNX file, after comparing that file's scores with torch's.

    Args:
        detector: An adapter directory, a Hub id or `pretrained`.
        output: The file to write. Its name must end in `.onnx`.
        precision: The dtype of the matrix products in the encoder's layers.
        revision: A Hub revision, such as `task-2`.
        backbone: The backbone's directory or Hub id, if it differs from the one in the adapter's config.

    Returns:
        The largest absolute difference from torch's float32 scores, on three clips of the demo's corpus.

    Raises:
        InvalidArgumentError: `precision` is unsupported, or the weights exceed the 2 GB limit of an ONNX file.
        CheckpointError: The detector cannot be loaded, or the exported scores differ from torch's.
        OutputError: `output` is a directory, has another suffix or is on a full disk.
    """
    path = Path(output).expanduser()
    if precision not in TOLERANCES:
        raise InvalidArgumentError(f"`precision` is {precision!r}; choose from {', '.join(TOLERANCES)}.")
    if path.suffix != ".onnx" or path.is_dir():
        raise OutputError(f"`output` is {path}; it must name a file that ends in .onnx.")
    model = DetectorCheckpoint.resolve(detector, revision).load_model(backbone)
    module = WaveformScorer(model).eval().requires_grad_(False)
    _validate_size(model, precision)
    waveforms = _read_check_waveforms()
    expected, _ = module.scorer.score_windows(np.stack([standardize_window(row) for row in waveforms]))
    if precision == "int8":
        quantize_layers(model.layer.base_layer)
    if get_family(model.backbone.config).uses_filter_banks:
        enable_matmul_attention(model.backbone)
    content = _serialize_module(module, {"threshold": model.layer.config.threshold, "sample_rate": SAMPLE_RATE})
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (scores,) = session.run(["score"], {"waveform": waveforms})
    difference, (absolute, relative) = float(np.abs(scores - expected).max()), TOLERANCES[precision]
    if not difference <= absolute + relative * np.abs(expected).max():
        remedy = "Use `precision` float32." if precision == "int8" else "Score with `rf-prompt score` instead."
        raise CheckpointError(
            f"{path} was not written: the exported {detector} scores {scores.tolist()}, and torch scores "
            f"{expected.tolist()}. {remedy}"
        )
    replace_file(path, content)
    return difference


def _validate_size(model: AdaptedModel, precision: str) -> None:
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    layer_bytes = sum(tensor.nbytes for tensor in model.layer.base_layer.layers.state_dict().values())  # type: ignore[attr-defined]
    sizes = {"float32": weight_bytes, "int8": weight_bytes - layer_bytes // 2}
    if sizes[precision] > MAX_WEIGHT_BYTES:
        remedy = "Use `precision` int8" if sizes["int8"] <= MAX_WEIGHT_BYTES else "Train with a lower `num_layers`"
        raise InvalidArgumentError(
            f"The weights take {sizes[precision] / 2**30:.2f} GiB in {precision}, and protobuf limits an ONNX file "
            f"to 2 GiB. {remedy}."
        )


def _read_check_waveforms() -> np.ndarray:
    paths = (files("rf_prompt_peft") / "demo_corpus" / "audio" / name for name in _CHECK_CLIPS)
    return np.stack([np.resize(read_audio(str(path), WINDOW_SAMPLES), WINDOW_SAMPLES) for path in paths])


def _serialize_module(module: WaveformScorer, metadata: dict[str, float]) -> bytes:
    with _suppress_exporter_messages():
        program = torch.onnx.export(
            module,
            # A batch of one would become a constant. The check has another size, so that it detects this.
            (torch.zeros(2, WINDOW_SAMPLES),),
            input_names=["waveform"],
            output_names=["score"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    # The nodes' metadata has stack traces, with local paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update({name: repr(value) for name, value in metadata.items()})
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """The exporter warns about its own deprecations, and about optional packages such as torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
