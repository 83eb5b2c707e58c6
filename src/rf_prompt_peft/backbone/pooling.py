"""Statistics pooling: each unprompted layer's activations, summarized over a clip's frames."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from rf_prompt_peft.backbone.encoder import iterate_layer_outputs, repeat_over_padding
from rf_prompt_peft.backbone.families import Encoder

PoolingKind = Literal["two", "five"]
_LOG_EPSILON = 1e-3


def count_statistics(config: PretrainedConfig) -> int:
    return config.hidden_size + config.intermediate_size


def pool_layer_statistics(
    encoder: Encoder, states: Tensor, mask: Tensor | None, layers: range, feature_count: int, kind: PoolingKind
) -> Tensor:
    """Return float32 statistics, (batch, layer, feature). Saved memories depend on their order."""
    pool = _pool_two_statistics if kind == "two" else _pool_five_statistics
    statistics: list[Tensor] = []
    captured: list[Tensor] = []
    proxy: Any = _ModuleProxy(encoder, "layers", [partial(layer, activations=captured) for layer in encoder.layers])
    for index, output in enumerate(iterate_layer_outputs(proxy, states, mask, layers.stop)):
        activations = captured.pop()
        if index in layers:
            activations, output = repeat_over_padding(activations, mask), repeat_over_padding(output, mask)
            statistics.append(pool(activations, output, feature_count))
    return torch.stack(statistics, dim=1)


def enable_activation_capture(encoder: Encoder) -> None:
    """Add an `activations` argument to each layer's forward: a list that receives its last feed-forward block's."""
    for layer in encoder.layers:
        layer.forward = partial(_capture_activations, layer, layer.forward)


def disable_activation_capture(encoder: Encoder) -> None:
    """Undo `enable_activation_capture`, if it was called."""
    for layer in encoder.layers:
        vars(layer).pop("forward", None)


def _capture_activations(
    layer: nn.Module, forward: Callable[..., Any], *args: Any, activations: list[Tensor] | None = None, **kwargs: Any
) -> Any:
    if activations is None:
        return forward(*args, **kwargs)

    def record_activations(tensor: Tensor) -> Tensor:
        activations.append(tensor)
        return tensor

    name = "ffn2" if hasattr(layer, "ffn2") else "feed_forward"
    block = _ModuleProxy(getattr(layer, name), "intermediate_dropout", record_activations)
    return _ModuleProxy(layer, name, block)(*args, **kwargs)


class _ModuleProxy:
    """Runs a module with one child replaced. Unlike a hook, it leaves the module unmodified for other threads."""

    def __init__(self, module: nn.Module, child_name: str, child: Any) -> None:
        self._module, self._child_name, self._child = module, child_name, child

    def __getattr__(self, name: str) -> Any:
        return self._child if name == self._child_name else getattr(self._module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self, *args, **kwargs)

    __call__ = forward


def _pool_two_statistics(activations: Tensor, output: Tensor, feature_count: int) -> Tensor:
    """Return the output's mean, complete if it fits half of `feature_count`, then the activations' log std."""
    mean_count = min(output.shape[2], max(feature_count // 2, feature_count - activations.shape[2]))
    _, log_std = _compute_mean_and_log_std(_subsample_columns(activations, feature_count - mean_count).float())
    return torch.cat([_subsample_columns(output.float().mean(dim=1), mean_count), log_std], dim=1)


def _pool_five_statistics(activations: Tensor, output: Tensor, feature_count: int) -> Tensor:
    """Return format 1's statistics: the mean and log std of both inputs, and the output's log mean absolute delta."""
    moments = *_compute_mean_and_log_std(activations.float()), *_compute_mean_and_log_std(output.float())
    log_delta = (output.float().diff(dim=1).abs().mean(dim=1) + _LOG_EPSILON).log()
    return _subsample_columns(torch.cat([*moments, log_delta], dim=1), feature_count)


def _subsample_columns(columns: Tensor, count: int) -> Tensor:
    return columns.index_select(-1, torch.arange(count, device=columns.device) * columns.shape[-1] // count)


def _compute_mean_and_log_std(frames: Tensor) -> tuple[Tensor, Tensor]:
    # Several times as fast as `Tensor.std` along this axis.
    mean = frames.mean(dim=1)
    return mean, ((frames - mean[:, None]).square_().mean(dim=1).sqrt() + _LOG_EPSILON).log()
