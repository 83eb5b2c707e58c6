"""The differences between devices that the model's code depends on."""

import math

import torch
from torch import Tensor

# On a CPU, larger batches are no faster and use more memory.
DEFAULT_BATCH_SIZE = 4
ACCELERATOR_BATCH_SIZE = 64
# A window's activations take up to about 0.1 GB, so a GPU's batch uses at most a quarter of its memory.
_GPU_BYTES_PER_WINDOW = 400_000_000


def convert_to_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64. From MPS, which lacks that dtype, it is first copied to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def choose_batch_size(device: torch.device) -> int:
    """Return `DEFAULT_BATCH_SIZE` or, for a CUDA device, the largest power of two that suits its memory."""
    if device.type != "cuda":
        return DEFAULT_BATCH_SIZE
    capacity = torch.cuda.get_device_properties(device).total_memory / _GPU_BYTES_PER_WINDOW
    return min(2 ** int(math.log2(max(capacity, 1))), ACCELERATOR_BATCH_SIZE)


def get_encoding_batch_size(device: torch.device) -> int:
    """Return the number of clips that the frozen modules encode at once.

    On a CPU a batch is no faster, and its other clips would change the rounding of a clip's cached features.
    """
    return 1 if device.type == "cpu" else choose_batch_size(device)
