"""Upload of saved detectors to a Hub repository, with one commit and one tag for each task."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.checkpoint import DetectorCheckpoint, History
from rf_prompt_peft.checkpoint.detector_checkpoint import HISTORY_NAME
from rf_prompt_peft.checkpoint.method_state import METHOD_STATE_NAME
from rf_prompt_peft.errors import HubError, InvalidArgumentError
from rf_prompt_peft.hub.card import render_model_card
from rf_prompt_peft.hub.license import (
    CARD_NAME,
    is_new_repository,
    read_card,
    resolve_license,
    set_license_metadata,
    validate_license,
)
from rf_prompt_peft.utils.hub import (
    get_publishable_name,
    is_hub_id,
    open_repository,
    retry_transient_errors,
    split_revision,
    translate_hub_errors,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """A Hub repository, and what to publish there.

    Args:
        repo_id: The repository, such as `user/detector`. It is created if it does not exist.
        public: Whether the repository is public.
        backbone: The Hub id to record as the backbone, for a detector that was trained from a local directory. Its
            latest commit is recorded, or that of `HUB_ID@REVISION`.
        with_state: Upload the method's state to a public repository too. It can reveal features of training clips.
        token: A Hub token. The default is the one that `hf auth login` saved.
        license: The card's license identifier, such as `mit`. The default is the repository's, or else `unknown`.

    Raises:
        InvalidArgumentError: `repo_id` or `backbone` is not a Hub id, or `license` is malformed.
    """

    repo_id: str
    public: bool = False
    backbone: str | None = None
    with_state: bool = False
    token: str | None = field(default=None, repr=False)
    license: str | None = None

    def __post_init__(self) -> None:
        for name in (self.repo_id, split_revision(self.backbone or self.repo_id)[0]):
            if not is_hub_id(name):
                raise InvalidArgumentError(f"'{name}' is not a Hub id. Pass one like user/detector.")
        validate_license(self.license)

    def format_push_command(self, directory: Path) -> str:
        """Return the shell command that pushes `directory` to this repository."""
        options = ["--hub_model_id", self.repo_id, *["--public"] * self.public]
        options += ["--license", self.license] if self.license else []
        return shlex.join(["rf-prompt", "push", str(directory.absolute()), *options])


def push_detectors(directories: Sequence[Path], destination: Destination, overwrite_threshold: bool = False) -> str:
    """Publish detectors as the revisions `task-N`, skipping those that the repository already has.

    Args:
        directories: The adapter directories of successive tasks, oldest first.
        destination: The repository and its visibility.
        overwrite_threshold: Let the default threshold, 0, replace a fitted one on the main branch. A fitted threshold
            always does.

    Returns:
        The repository's full id.

    Raises:
        CheckpointError: A detector is missing or corrupt. Nothing is uploaded.
        FormatVersionError: A detector was written by a later release.
        InvalidArgumentError: The license conflicts with that of the pretrained detector.
        HubError: A request failed, or the repository has another model or another visibility.
    """
    api = HfApi(token=destination.token)
    checkpoints = [DetectorCheckpoint(directory) for directory in directories]
    metadata = [_read_publishable_metadata(api, checkpoint, destination) for checkpoint in checkpoints]
    with open_repository(api, destination.repo_id, destination.public) as repo_id:
        for checkpoint, (config, history) in zip(checkpoints, metadata, strict=True):
            sets_threshold = overwrite_threshold or config.threshold != 0
            _push_revision(api, replace(destination, repo_id=repo_id), checkpoint, config, history, sets_threshold)
    return repo_id


def _read_publishable_metadata(
    api: HfApi, checkpoint: DetectorCheckpoint, destination: Destination
) -> tuple[RFPromptConfig, History]:
    """Return the config, without the path of a local backbone, and the history."""
    config = checkpoint.read_config()
    # Tags never move, so a corrupt file could not be withdrawn.
    checkpoint.validate_tensors(checkpoint.has_method_state())
    history = checkpoint.read_history(config.num_experts)
    validate_license(destination.license, history)
    config.base_model_name_or_path = get_publishable_name(config.base_model_name_or_path)
    if destination.backbone not in (None, config.base_model_name_or_path):
        name, revision = split_revision(str(destination.backbone))
        with translate_hub_errors(f"The backbone {name}", revision):
            commit = retry_transient_errors(api.model_info)(name, revision=revision).sha
        config.base_model_name_or_path, config.revision = name, commit
    return config, history


@retry_transient_errors
def _push_revision(
    api: HfApi,
    destination: Destination,
    checkpoint: DetectorCheckpoint,
    config: RFPromptConfig,
    history: History,
    sets_threshold: bool,
) -> None:
    repo_id, info = destination.repo_id, api.model_info(destination.repo_id)
    if info.private and destination.public:
        raise HubError(f"{repo_id} exists and is private. Choose another name for the public copy.")
    remote_files = {file.rfilename for file in info.siblings or []}

    def download_file(file_name: str) -> DetectorCheckpoint:
        return DetectorCheckpoint(Path(api.hf_hub_download(repo_id, file_name, revision=info.sha)).parent, repo_id)

    remote_card = read_card(download_file(CARD_NAME).directory / CARD_NAME) if CARD_NAME in remote_files else None
    tasks = history.tasks
    remote_tasks = download_file(HISTORY_NAME).read_history().tasks if HISTORY_NAME in remote_files else []
    is_latest = len(remote_tasks) == len(tasks)
    has_other_files = not (remote_tasks or is_new_repository(remote_files, remote_card))
    has_conflict = has_other_files or remote_tasks[: len(tasks)] != tasks[: len(remote_tasks)]
    if has_conflict or (
        is_latest
        and download_file(SAFETENSORS_WEIGHTS_NAME).compute_weights_digest() != checkpoint.compute_weights_digest()
    ):
        raise HubError(f"{repo_id} holds another model, which this one would overwrite. Choose another name.")

    tag, has_state = f"task-{len(tasks)}", checkpoint.has_method_state()
    license_metadata = resolve_license(destination.license, history, remote_card)
    if len(remote_tasks) < len(tasks):
        card = render_model_card(repo_id, config, history, license_metadata, has_state)
        # No other file in the directory is uploaded.
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(SAFETENSORS_WEIGHTS_NAME, checkpoint.directory / SAFETENSORS_WEIGHTS_NAME),
            CommitOperationAdd(CONFIG_NAME, config.to_json()),
            CommitOperationAdd(HISTORY_NAME, history.to_json().encode()),
            CommitOperationAdd(CARD_NAME, card.encode()),
        ]
        # A method's state can reveal features of the training clips.
        if has_state and (destination.with_state or not destination.public):
            operations.append(CommitOperationAdd(METHOD_STATE_NAME, checkpoint.directory / METHOD_STATE_NAME))
        elif METHOD_STATE_NAME in remote_files:
            operations.append(CommitOperationDelete(METHOD_STATE_NAME))
        commit = api.create_commit(repo_id, operations, commit_message=f"Add {tag}", parent_commit=info.sha)
        api.create_tag(repo_id, tag=tag, revision=commit.oid)
        logger.info("Pushed %s to %s.", tag, repo_id)
        if not config.base_model_name_or_path:
            logger.info("Its backbone is a local directory, whose path was omitted: users must pass its location.")
    elif is_latest:
        remote_config = download_file(CONFIG_NAME).read_config()
        lacks_state = destination.with_state and has_state and METHOD_STATE_NAME not in remote_files
        if lacks_state or (destination.backbone and not _has_backbone(remote_config, config, destination.backbone)):
            missing = METHOD_STATE_NAME if lacks_state else f"the backbone {destination.backbone}"
            raise HubError(f"{repo_id} has {tag} without {missing}, and tags never move. Choose another name.")
        # An earlier push may have failed between its commit and its tag.
        api.create_tag(repo_id, tag=tag, revision=info.sha, exist_ok=True)
        updates = {}
        if sets_threshold and remote_config.threshold != config.threshold:
            remote_config.threshold = config.threshold
            updates["threshold"] = CommitOperationAdd(CONFIG_NAME, remote_config.to_json())
        if destination.license and remote_card and remote_card.data.get("license") != destination.license:
            set_license_metadata(remote_card, license_metadata)
            updates["license"] = CommitOperationAdd(CARD_NAME, str(remote_card).encode())
        if updates:
            message = f"Set the {' and the '.join(updates)}"
            api.create_commit(repo_id, updates.values(), commit_message=message, parent_commit=info.sha)
            logger.info("%s on the main branch of %s. The tag %s keeps its own.", message, repo_id, tag)
    elif config.threshold:
        logger.warning("The threshold was not pushed: %s has tasks after %s, and tags never move.", repo_id, tag)


def _has_backbone(remote_config: RFPromptConfig, config: RFPromptConfig, backbone: str) -> bool:
    """Compare the commits only if `backbone` has a revision, because its latest commit may change between pushes."""
    name, revision = split_revision(backbone)
    return remote_config.base_model_name_or_path == name and (
        not revision or remote_config.revision == config.revision
    )
