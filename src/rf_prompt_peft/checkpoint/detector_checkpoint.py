"""The only reader and writer of a saved detector's files."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import xxhash
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from peft import PeftConfig, PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize_tensors
from torch import Tensor

from rf_prompt_peft.adapter.config import RFPromptConfig, RFPromptType
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.backbone.loading import find_cached_commit, load_backbone
from rf_prompt_peft.checkpoint.history import History, LearnedTask
from rf_prompt_peft.checkpoint.method_state import METHOD_STATE_NAME
from rf_prompt_peft.errors import CheckpointError, HubError, InvalidArgumentError, RFPromptError, add_error_context
from rf_prompt_peft.utils.atomic_io import replace_file
from rf_prompt_peft.utils.hub import translate_hub_errors

HISTORY_NAME = "history.json"
FILE_NAMES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, HISTORY_NAME, METHOD_STATE_NAME)
# The detector that ships in the package.
PRETRAINED_NAME = "pretrained"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / PRETRAINED_NAME


@dataclass(frozen=True)
class DetectorCheckpoint:
    """A directory with an adapter's config and weights and, optionally, its history and its method's state."""

    directory: Path
    # The Hub id that the directory was downloaded from.
    repo_id: str | None = None

    def __str__(self) -> str:
        return self.repo_id or str(self.directory)

    @classmethod
    def resolve(
        cls,
        name: str | os.PathLike[str] | None,
        revision: str | None = None,
        for_training: bool = False,
        with_history: bool = False,
    ) -> Self:
        """Validate a local directory, or download one commit of a Hub repository.

        Args:
            name: An adapter directory, a Hub id, or `None` for the shipped detector. `pretrained` names that one
                too, unless it is the path of an adapter.
            revision: A Hub revision, such as `task-2`.
            for_training: Also download the history and the method's state.
            with_history: Also download the history. Scoring does not need it, so a cache may lack it.

        Raises:
            CheckpointError: The config or the weights are missing or corrupt.
            HubError: The download failed.
        """
        checkpoint = cls(PRETRAINED_DIRECTORY if name is None else Path(name).expanduser())
        if name is None or (name == PRETRAINED_NAME and not checkpoint.exists()):
            if revision is not None:
                raise InvalidArgumentError(f"The detector {PRETRAINED_NAME} has no revisions. Omit `revision`.")
            checkpoint = cls(PRETRAINED_DIRECTORY)
        elif not checkpoint.directory.exists():
            optional_files = (HISTORY_NAME, METHOD_STATE_NAME) if for_training else (HISTORY_NAME,) * with_history
            checkpoint = cls(_download_files(str(name), revision, optional_files), str(name))
        elif not checkpoint.exists():
            raise CheckpointError(f"{name} has no {CONFIG_NAME}. Pass an adapter directory, such as a run's adapter/.")
        elif revision is not None:
            raise InvalidArgumentError(f"{name} is a directory, which has no revisions. A run has task-N/adapter.")
        # The config is read first, because a later format may store its weights differently.
        checkpoint.read_config()
        if not (checkpoint.directory / WEIGHTS_NAME).exists():
            checkpoint.validate_tensors()
        return checkpoint

    def exists(self) -> bool:
        """Return whether the config exists. It is the last file that is moved into a detector's directory."""
        return (self.directory / CONFIG_NAME).is_file()

    def has_method_state(self) -> bool:
        return (self.directory / METHOD_STATE_NAME).exists()

    def read_config(self) -> RFPromptConfig:
        try:
            with add_error_context(self):
                stored = dict(PeftConfig.from_json_file(str(self.directory / CONFIG_NAME)))
                if stored.get("peft_type") == RFPromptType.RF_PROMPT:
                    # Checks the version alone, before peft attributes unknown fields to its own version.
                    RFPromptConfig(format_version=stored.get("format_version", 1))
                config = PeftConfig.from_pretrained(str(self.directory))
        except RFPromptError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{self} cannot be read as an adapter ({error}). Copy the adapter again.") from error
        if not isinstance(config, RFPromptConfig):
            raise CheckpointError(f"{self} holds a {type(config).__name__}. Pass an RF-Prompt adapter.")
        return config

    def read_history(self, min_task_count: int = 0) -> History:
        """Return the history, padded with numbered tasks to `min_task_count`. A missing file is an empty history."""
        path = self.directory / HISTORY_NAME
        try:
            history = History.from_json(path.read_bytes(), path) if path.exists() else History()
        except RFPromptError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{path} is corrupt. Copy the adapter again.") from error
        history.tasks.extend(LearnedTask(f"task {index + 1}") for index in range(len(history.tasks), min_task_count))
        return history

    def read_method_state(self) -> dict[str, Tensor]:
        if not self.has_method_state():
            return {}
        with self.open_tensors(METHOD_STATE_NAME) as file:
            return file.get_tensors()

    @contextlib.contextmanager
    def open_tensors(self, file_name: str = SAFETENSORS_WEIGHTS_NAME) -> Iterator[Any]:
        """Yield the `safe_open` handle of `file_name`: the weights or the method's state."""
        path = self.directory / file_name
        try:
            # The plain open raises permission errors, which safetensors would report as a missing file.
            with path.open("rb"), safe_open(path, "pt") as file:
                yield file
        except (SafetensorError, FileNotFoundError) as error:
            cause = "truncated or corrupt" if path.exists() else "missing"
            raise CheckpointError(f"{self} cannot be read: {file_name} is {cause}. Copy the adapter again.") from error

    def validate_tensors(self, include_method_state: bool = False) -> None:
        """Raise `CheckpointError` if the weights or, with `include_method_state`, that file are missing or truncated.

        peft would search the Hub for a missing file.
        """
        for file_name in (SAFETENSORS_WEIGHTS_NAME, *[METHOD_STATE_NAME] * include_method_state):
            with self.open_tensors(file_name):
                pass

    def describe_detector(self) -> dict[str, Any]:
        """Return what `rf-prompt info` shows."""
        config = self.read_config()
        history = self.read_history(config.num_experts)
        return {
            "backbone": config.base_model_name_or_path,
            "revision": config.revision,
            "num_layers": config.num_layers,
            "memory_first_layer": config.memory_first_layer,
            "method": history.method,
            "tasks": [task.name for task in history.tasks],
            "generators": config.generator_names,
            "threshold": config.threshold,
            "format_version": PeftConfig.from_json_file(str(self.directory / CONFIG_NAME)).get("format_version", 1),
        }

    def compute_weights_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest((self.directory / SAFETENSORS_WEIGHTS_NAME).read_bytes())

    def locate_backbone(self, backbone: str | None = None) -> tuple[str, str | None]:
        """Return `backbone` or else the recorded location, and the recorded commit if it applies to that location."""
        config = self.read_config()
        saved_name = config.base_model_name_or_path or ""
        remedy = "Pass its location as `model_name_or_path`, or as backbone= to Detector.from_pretrained."
        if not backbone and not saved_name:
            raise CheckpointError(f"{self} does not name its backbone. {remedy}")
        if not backbone and Path(saved_name).is_absolute() and not Path(saved_name).exists():
            raise CheckpointError(f"The backbone of {self} is no longer at {saved_name}. {remedy}")
        location = backbone or saved_name
        return location, config.revision if location == saved_name else None

    def load_model(self, backbone: str | None = None, is_trainable: bool = False) -> AdaptedModel:
        """Load the adapter on the backbone layers that it uses.

        Args:
            backbone: The backbone's directory, Hub id or `HUB_ID@REVISION`, if it differs from the one in the config.
            is_trainable: Load the adapter in train mode.
        """
        config = self.read_config()
        if config.head == "own":
            raise CheckpointError(
                f"{self} is not a detector: it adapts a transformers task model with its own head. Load it in Python, "
                "with PeftModel.from_pretrained on that task model, or create a detector with `rf-prompt learn`."
            )
        location, revision = self.locate_backbone(backbone)
        is_saved_directory = Path(config.base_model_name_or_path or "").is_absolute()
        base = load_backbone(location, config.num_layers, revision)
        try:
            with add_error_context(self):
                # By default, peft reads the weights onto a GPU if there is one.
                model = PeftModel.from_pretrained(
                    base, str(self.directory), config=config, is_trainable=is_trainable, torch_device="cpu"
                )
        except RFPromptError:
            raise
        except (SafetensorError, ValueError, OSError) as error:
            raise CheckpointError(
                f"The weights of {self} cannot be read ({error}). Copy the adapter again."
            ) from error
        # A moved directory is recorded at its new path. A Hub id is kept, because it is valid on any machine.
        if is_saved_directory:
            model.active_peft_config.base_model_name_or_path = base.name_or_path
        if model.active_peft_config.base_model_name_or_path == base.name_or_path:
            model.active_peft_config.revision = find_cached_commit(location, revision)
        return cast(AdaptedModel, model)

    def load_weights_into(self, model: AdaptedModel) -> None:
        """Overwrite the weights of the active adapter of `model`. Frozen parameters stay frozen."""
        # peft runs the fingerprint check only when it creates an adapter.
        if self.read_config().backbone_fingerprint != model.layer.config.backbone_fingerprint:
            raise CheckpointError(
                f"{self} was trained on a backbone with other weights. Pass that one, or choose another `output_dir`."
            )
        frozen_parameters = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        model.load_adapter(str(self.directory), model.active_adapter, is_trainable=True, torch_device="cpu")
        for parameter in frozen_parameters:
            parameter.requires_grad_(False)

    def save(
        self, model: PeftModel, method_state: dict[str, Tensor] | None = None, history: History | None = None
    ) -> None:
        """Write `model`, `method_state` and `history` in place. For an atomic save, use a staging directory."""
        card = self.directory / "README.md"
        had_card = card.exists()
        # With "auto", peft queries the Hub for a change of vocabulary.
        model.save_pretrained(str(self.directory), save_embedding_layers=False)
        if not had_card:
            # peft's card is an empty template that contains the backbone's local path.
            card.unlink(missing_ok=True)
        self._write_learning_state(method_state, history)

    def write_files(
        self, config: RFPromptConfig, weights: dict[str, Tensor], method_state: dict[str, Tensor], history: History
    ) -> None:
        """Write `config`, `weights`, `method_state` and `history` in place, without a model."""
        self.write_config(config)
        # `save_file` would ignore the umask.
        (self.directory / SAFETENSORS_WEIGHTS_NAME).write_bytes(serialize_tensors(weights, {"format": "pt"}))
        self._write_learning_state(method_state, history)

    def write_config(self, config: RFPromptConfig) -> None:
        """Replace the config with `config` atomically."""
        replace_file(self.directory / CONFIG_NAME, config.to_json())

    def _write_learning_state(self, method_state: dict[str, Tensor] | None, history: History | None) -> None:
        if method_state:
            (self.directory / METHOD_STATE_NAME).write_bytes(serialize_tensors(method_state))
        if history is not None:
            (self.directory / HISTORY_NAME).write_text(history.to_json(), encoding="utf-8")


def _download_files(repo_id: str, revision: str | None, optional_files: tuple[str, ...]) -> Path:
    with translate_hub_errors(f"The adapter {repo_id}", revision):
        try:
            snapshot = Path(hf_hub_download(repo_id, CONFIG_NAME, revision=revision)).parent
            hf_hub_download(repo_id, SAFETENSORS_WEIGHTS_NAME, revision=snapshot.name)
        except RemoteEntryNotFoundError as error:
            raise HubError(f"{repo_id} holds no adapter. Pass the Hub id of a detector.") from error
        for file_name in optional_files:
            # The cache also records the files that a commit lacks, so a repeated call needs no network.
            if try_to_load_from_cache(repo_id, file_name, revision=snapshot.name) is None:
                with contextlib.suppress(RemoteEntryNotFoundError):
                    hf_hub_download(repo_id, file_name, revision=snapshot.name)
    return snapshot
