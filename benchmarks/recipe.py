"""The authors' recipe without optimizations: the speed benchmark's baseline, and an oracle for the tests.

It runs in float32 on unmodified transformers layers. It decodes every clip and reruns the front end in every
epoch, and passes the prompt tokens through each layer. It shares only the head and audio input with the library.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.audio import read_window
from rf_prompt_peft.backbone.families import Backbone
from rf_prompt_peft.backbone.front_end import model_inputs
from rf_prompt_peft.data import Clip
from rf_prompt_peft.labels import FAKE, REAL


class Recipe(nn.Module):
    """Initialized with the weights of `adapted`. `backbone` is a separate, unadapted instance of its backbone."""

    def __init__(self, backbone: Backbone, adapted: AdaptedModel) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval()
        self.head = copy.deepcopy(adapted.layer.head)
        self.old_experts: list[Tensor] = []
        self.has_prompts = (bank := adapted.layer.bank) is not None
        if bank is None:
            return
        self.real, self.new_expert = (nn.Parameter(p.detach().clone()) for p in (bank.real, bank.experts[-1]))
        self.old_experts = [expert.detach().clone() for expert in list(bank.experts)[:-1]]
        self.anchor, self.bases = bank.anchor.clone(), bank.bases.clone()

    def train(self, mode: bool = True) -> "Recipe":
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.has_prompts:
            with torch.no_grad():
                frames = self.backbone(inputs).last_hidden_state
            return self.head(frames)
        query, hidden = self._run_front_end(inputs)
        experts = torch.stack([*self.old_experts, self.new_expert])
        signatures = F.normalize(experts.mean(dim=(1, 2)), dim=-1)
        fake = torch.einsum("bk,klmd->blmd", (query @ signatures.T / 0.1).softmax(dim=-1), experts)
        prompts = F.dropout(torch.cat([self.real.expand(len(hidden), -1, -1, -1), fake], dim=2), 0.1, self.training)

        encoder, layer_kwargs = self.backbone.encoder, {}
        for index, layer in enumerate(encoder.layers):
            prompted = torch.cat([prompts[:, index], hidden], dim=1)
            if getattr(encoder, "embed_positions", None) is not None:
                layer_kwargs["relative_position_embeddings"] = encoder.embed_positions(prompted)
            output = layer(prompted, **layer_kwargs)
            if isinstance(output, tuple):
                output, layer_kwargs["position_bias"] = output
            hidden = output[:, prompts.shape[2] :]
        return self.head(hidden)

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(self(inputs), labels)
        if self.old_experts:
            loss = loss + (1 - F.cosine_similarity(self.real, self.anchor, dim=-1)).mean()
            new_basis = torch.linalg.qr((self.new_expert - self.bases[-1]).mT).Q
            old_residuals = torch.stack(self.old_experts) - self.bases[:-1]
            old_basis = torch.linalg.qr(torch.cat(list(old_residuals), dim=1).mT).Q
            loss = loss + 0.1 * (new_basis.mT @ old_basis).square().mean()
        return loss

    def create_optimizer(self) -> torch.optim.Adam:
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-4, weight_decay=5e-4)

    def train_epoch(self, optimizer: torch.optim.Adam, clips: Sequence[Clip], batch_size: int) -> None:
        self.train()
        for inputs, labels in self._iterate_batches(clips, batch_size):
            optimizer.zero_grad()
            self.compute_loss(inputs, labels).backward()
            optimizer.step()

    @torch.no_grad()
    def score(self, clips: Sequence[Clip], batch_size: int) -> Tensor:
        self.eval()
        logits = torch.cat([self(inputs) for inputs, _ in self._iterate_batches(clips, batch_size)])
        return (logits[:, REAL] - logits[:, FAKE]).cpu()

    def _iterate_batches(self, clips: Sequence[Clip], batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(clips), batch_size):
            batch = clips[start : start + batch_size]
            inputs = model_inputs(self.backbone.config, [read_window(clip.path) for clip in batch])
            labels = torch.tensor([clip.label for clip in batch])
            yield inputs.to(self.backbone.device), labels.to(self.backbone.device)

    @torch.no_grad()
    def _run_front_end(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the query and the first layer's input, by interrupting transformers' forward pass at that layer."""
        captured = []

        def capture_and_stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            captured.append(arguments[0])
            raise StopIteration

        encoder = self.backbone.encoder
        with (
            encoder.register_forward_pre_hook(lambda _, arguments: captured.append(arguments[0])),
            encoder.layers[0].register_forward_pre_hook(capture_and_stop),
            contextlib.suppress(StopIteration),
        ):
            self.backbone(inputs)
        return F.normalize(captured[0].mean(dim=1), dim=-1), captured[1]
