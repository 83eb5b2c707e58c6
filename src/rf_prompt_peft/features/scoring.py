"""Scoring of labeled clips from their frozen features, sharded over the ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, gather_object

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import DivergenceError
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.utils.distributed import get_local_shard


@torch.no_grad()
def score_clips(features: FeatureStore, clips: Sequence[Clip]) -> np.ndarray:
    """Return each clip's logit difference on every rank. Unlike `Trainer.predict`, it scores no clip twice."""
    model = features.model.eval()
    broadcast_head_buffers(model)
    shard, start = get_local_shard(clips), 0
    # Preallocated on the device: a copy per batch would synchronize, and small tensors would fragment the heap.
    logits = torch.empty(len(shard), 2, device=model.layer.device)
    for batch in features.batches(shard, "Scoring"):
        end = start + len(batch["labels"])
        logits[start:end], start = model(**batch).logits, end
    return compute_logit_differences(np.array(gather_object(logits.tolist()), np.float32))


def broadcast_head_buffers(model: AdaptedModel) -> None:
    """Copy the main rank's BatchNorm statistics, which are the ones that are saved, to the other ranks."""
    broadcast(list(model.layer.rf_prompt_head.buffers()))


def compute_logit_differences(logits: Any) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise DivergenceError("Training has diverged: the scores are not finite. Try a lower `learning_rate`.")
    return logits[:, REAL] - logits[:, FAKE]
