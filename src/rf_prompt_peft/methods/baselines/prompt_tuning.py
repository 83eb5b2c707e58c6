"""The baselines that train prompts of their own kind: Oiso Prompt, KA-Prompt and SMoPE."""

from typing import Any

import torch.nn.functional as F
from accelerate.utils import reduce
from torch import Tensor

from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.prompts.keyed import KeyedPrefixes
from rf_prompt_peft.adapter.prompts.mixture import PrefixMixture
from rf_prompt_peft.methods.base import Lesson, Method
from rf_prompt_peft.methods.baselines.regularization import create_frozen_copy


class OisoPrompt(Method):
    """Prompt tokens at the encoder's input. After the first task, only they and the head's last layer are trained."""

    prompts = "oiso_prompt"

    def before_task(self, lesson: Lesson) -> None:
        head = lesson.model.layer.get_component(AASIST)
        head.requires_grad_(lesson.index == 0)
        head.classifier.requires_grad_()


class KAPrompt(Method):
    """KA-Prompt: adds the previous task's head's loss on the mean of the new prefix and the closest earlier one."""

    prompts = "ka_prompt"

    def before_task(self, lesson: Lesson) -> None:
        if lesson.index > 0:
            prefixes = lesson.model.layer.get_component(KeyedPrefixes)
            self.previous_head = create_frozen_copy(lesson.model.layer.get_component(AASIST))
            self.previous_shared = prefixes.shared.detach().clone()
            prefixes.add_expert(lesson.compute_mean_fake_query())

    def loss(self, model: AdaptedModel, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        layer, prefixes = model.layer, model.layer.get_component(KeyedPrefixes)
        if len(prefixes.experts) == 1:
            return outputs.loss
        mixed_prefix = (prefixes.get_closest_experts(inputs["query"], candidates=slice(-1)) + prefixes.experts[-1]) / 2
        with layer.autocast():
            states = inputs["frozen_states"].to(layer.dtype)
            frames = prefixes.run_with_expert(layer.base_layer, states, None, self.previous_shared, mixed_prefix)
            logits = self.previous_head(layer.apply_final_layer_norm(frames))
        return outputs.loss + F.cross_entropy(logits, inputs["labels"])


class SMoPE(Method):
    """A sparse mixture of prefix experts, whose routing penalizes the experts that earlier tasks used most."""

    prompts = "smope"

    def before_task(self, lesson: Lesson) -> None:
        if lesson.index > 0:
            lesson.model.layer.get_component(PrefixMixture).start_task()

    def after_step(self, model: AdaptedModel) -> None:
        """Add the other ranks' expert usage counts to this rank's."""
        mixture = model.layer.get_component(PrefixMixture)
        mixture.counts += reduce(mixture.unshared_counts, "sum") - mixture.unshared_counts
        mixture.unshared_counts.zero_()
