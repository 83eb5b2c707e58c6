"""Loading a backbone from a directory, a Hub id or `HUB_ID@REVISION`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import CONFIG_NAME, AutoConfig, AutoModel, PretrainedConfig
from transformers.utils import logging

from rf_prompt_peft.backbone.families import Backbone, get_family
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError, RFPromptError
from rf_prompt_peft.utils.hub import split_revision, translate_hub_errors
from rf_prompt_peft.utils.text import get_first_line

_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
# fairseq's name for the feature projection.
_FAIRSEQ_MODULE_NAME = "post_extract_proj"


def load_backbone(name_or_path: str, num_layers: int | None = None, revision: str | None = None) -> Backbone:
    """Load the model without a task head, in float32, and with only its first `num_layers` layers.

    A revision in `name_or_path` has precedence over `revision`.
    """
    name, revision = _parse_location(name_or_path, revision)
    config = load_backbone_config(name, num_layers, revision)
    with _translate_loading_errors(name, revision), _disable_safetensors_conversion():
        backbone, loading_info = AutoModel.from_pretrained(
            name, config=config, revision=revision, dtype=torch.float32, output_loading_info=True
        )
    # SpecAugment never runs, so its embedding may be absent.
    if missing := sorted(set(loading_info["missing_keys"]) - {"masked_spec_embed"}):
        if fairseq_keys := sorted(key for key in loading_info["unexpected_keys"] if _FAIRSEQ_MODULE_NAME in key):
            raise CheckpointError(
                f"{name} is a fairseq model: transformers cannot load its weights, which have names such as "
                f"{fairseq_keys[0]!r}. Convert them to transformers' format, or pass a transformers model."
            )
        raise CheckpointError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
    return backbone


def load_backbone_config(name: str, num_layers: int | None = None, revision: str | None = None) -> PretrainedConfig:
    """Load the config that `load_backbone` uses, with all of its validation that needs no weights."""
    name, revision = _parse_location(name, revision)
    with _translate_loading_errors(name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    get_family(config, name)
    if num_layers is not None:
        validate_num_layers(num_layers, config.num_hidden_layers)
        config.num_hidden_layers = num_layers
    return config


def find_cached_commit(name_or_path: str, revision: str | None = None) -> str | None:
    """Return the commit of a Hub backbone that was just loaded, which names its snapshot directory in the cache.

    An adapter records it, and so stays loadable after the backbone's repository is updated.
    """
    name, revision = _parse_location(name_or_path, revision)
    config_path = None if Path(name).is_dir() else try_to_load_from_cache(name, CONFIG_NAME, revision=revision)
    return Path(config_path).parent.name if isinstance(config_path, str) else None


def resolve_model_name(name_or_path: str) -> str:
    """Return a directory's absolute path, or a Hub id unchanged."""
    directory = Path(name_or_path).expanduser()
    return str(directory.resolve()) if name_or_path and directory.is_dir() else name_or_path


def validate_num_layers(requested: int, available: int) -> None:
    if not 1 <= requested <= available:
        raise InvalidArgumentError(
            f"`num_layers` is {requested}, but the backbone has {available} layers. "
            f"Choose from 1 to {available}, or load the backbone that the adapter was trained on."
        )


def _parse_location(name_or_path: str, default_revision: str | None) -> tuple[str, str | None]:
    name, revision = split_revision(name_or_path)
    if revision and Path(name).is_dir():
        raise InvalidArgumentError(f"The backbone {name} is a directory, which has no revisions. Omit @{revision}.")
    return resolve_model_name(name), revision or default_revision


@contextlib.contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """For a repository with only `pytorch_model.bin`, transformers would download a converted copy in a thread.

    That thread also delays the process's exit. The environment variable is its only switch.
    """
    previous_value = os.environ.get(_CONVERSION_VARIABLE)
    os.environ[_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(_CONVERSION_VARIABLE, None)
        else:
            os.environ[_CONVERSION_VARIABLE] = previous_value


@contextlib.contextmanager
def _translate_loading_errors(name: str, revision: str | None) -> Iterator[None]:
    """Also suppress transformers' progress bar and load report, because unused layers and task heads are expected."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        with translate_hub_errors(f"The backbone {name}", revision):
            yield
    except RFPromptError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(
            f"The backbone {name} cannot be loaded ({get_first_line(error)}). Pass a complete model's path or Hub id."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
