"""A workload's matrix-product FLOPs, the machine's limit, and the table that relates timings to both."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from harness import DEVICE, measure_seconds
from peft import get_peft_model
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.audio import WINDOW_SAMPLES
from rf_prompt_peft.backbone.front_end import model_inputs
from rf_prompt_peft.backbone.kernels.attention import enable_matmul_attention
from rf_prompt_peft.backbone.kernels.cpu import PackedLinear
from rf_prompt_peft.backbone.kernels.int8 import Int8Linear
from rf_prompt_peft.backbone.loading import load_backbone

_MATRIX_SIZE = 2048


class FlopCounts(NamedTuple):
    """One clip's FLOPs in the cached modules, in the rest of the forward pass, and in the backward pass."""

    frozen: int
    forward: int
    backward: int

    @property
    def scoring(self) -> int:
        return self.frozen + self.forward


class Comparison(NamedTuple):
    """The seconds of one workload, for a baseline and for this checkout, and this checkout's FLOPs."""

    workload: str
    precision: str
    baseline_seconds: float
    seconds: float
    flops: float
    note: str = ""


def count_flops(backbone: str, config: RFPromptConfig) -> FlopCounts:
    model = get_peft_model(load_backbone(backbone, config.num_layers), config)
    # The counter omits the fused attention kernel.
    enable_matmul_attention(model.backbone)
    inputs = model_inputs(model.config, [np.ones(WINDOW_SAMPLES, np.float32)])
    with FlopCounterMode(display=False) as counter:
        features, _ = encode_frozen(model.backbone, inputs)
        frozen = counter.get_total_flops()
        logits = model(**features).logits
        scoring = counter.get_total_flops()
        if logits.requires_grad:
            logits.sum().backward()
        return FlopCounts(frozen, scoring - frozen, counter.get_total_flops() - scoring)


@cache
def measure_matmul_rate(precision: str) -> float:
    """Return the operations per second of one large matrix product, with torch's fastest kernel."""
    rows, weight = torch.randn(2, _MATRIX_SIZE, _MATRIX_SIZE, device=DEVICE)
    if precision == "int8":
        linear, rows = Int8Linear(weight, None), torch.randint(256, rows.shape, dtype=torch.uint8)
        kernels = [lambda: linear.multiply_quantized(rows)]
    else:
        rows, weight = (tensor.to(getattr(torch, precision)) for tensor in (rows, weight))
        kernels = [lambda: rows @ weight]
        if DEVICE.type == "cpu":
            packed = PackedLinear(weight, None, weight.dtype)
            kernels.append(lambda: packed(rows))
    return 2 * _MATRIX_SIZE**3 / min(measure_seconds(kernel) for kernel in kernels for _ in range(10))


def format_comparisons(comparisons: Iterable[Comparison]) -> str:
    """Return a Markdown table. The ratio at the limit is the one that the matrix products alone would give."""
    rows = []
    for workload, precision, baseline_seconds, seconds, flops, note in comparisons:
        ratio, share = baseline_seconds / seconds, flops / seconds / measure_matmul_rate(precision)
        timings = (f"{value:.3f} s" for value in (baseline_seconds, seconds))
        rows.append([workload, precision, *timings, f"{ratio:.2f}x", f"{share:.0%}", f"{ratio / share:.1f}x", note])
    columns = "workload", "precision", "baseline", "this checkout", "ratio", "share of limit", "ratio at limit", "note"
    return tabulate(rows, columns, tablefmt="github", disable_numparse=True)
