"""Download of datasets from the Hugging Face Hub, and upload of prepared ones."""

from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from rf_prompt_peft.data.card import CARD_NAME, list_data_files
from rf_prompt_peft.data.prepared import DATA_FILE_PATTERNS
from rf_prompt_peft.errors import DatasetError, HubError
from rf_prompt_peft.hub.license import get_license_metadata, is_new_repository, read_card, set_license_metadata
from rf_prompt_peft.utils.hub import open_repository, retry_transient_errors, translate_hub_errors


def download_dataset(repo_id: str, config: str | None = None) -> Path:
    """Download a prepared dataset's rows, or else the directory `config` of the repository, or else all of it."""
    with translate_hub_errors(f"The dataset {repo_id}"):
        download = partial(snapshot_download, repo_id, repo_type="dataset")
        directory = Path(download(allow_patterns=[CARD_NAME, *DATA_FILE_PATTERNS]))
        if list_data_files(directory) is not None:
            return directory
        if config:
            directory = Path(download(allow_patterns=[CARD_NAME, f"{config}/*", f"data/{config}/*"]))
            if any(Path(directory, parent, config).is_dir() for parent in ("", "data")):
                return directory
        return Path(download())


def push_dataset(directory: Path, repo_id: str, public: bool = False) -> str:
    """Upload only the card and the data files of a prepared dataset, and return its URL."""
    if not (data_files := list_data_files(directory)):
        raise DatasetError(f"{directory} is not a prepared dataset. Run `rf-prompt prepare` first.")
    api = HfApi()
    with open_repository(api, repo_id, public, "dataset") as full_id:
        _commit_dataset(api, full_id, directory, [path for paths in data_files.values() for path in paths.values()])
    return f"{api.endpoint}/datasets/{full_id}"


@retry_transient_errors
def _commit_dataset(api: HfApi, repo_id: str, directory: Path, data_paths: list[str]) -> None:
    """Replace the repository's data files and its card, and keep its license."""
    remote_files, remote_card = api.list_repo_files(repo_id, repo_type="dataset"), None
    if CARD_NAME in remote_files:
        card_path = Path(api.hf_hub_download(repo_id, CARD_NAME, repo_type="dataset"))
        remote_card = read_card(card_path)
        if list_data_files(card_path.parent) is None and not is_new_repository(remote_files, remote_card):
            raise HubError(f"{repo_id} has a card that is not from `rf-prompt prepare`. Choose another name.")
    card = read_card(directory / CARD_NAME)
    set_license_metadata(card, get_license_metadata(remote_card))
    stale_paths = set(filter_repo_objects(remote_files, allow_patterns=DATA_FILE_PATTERNS)) - set(data_paths)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(CARD_NAME, str(card).encode()),
        *(CommitOperationAdd(path, directory / path) for path in data_paths),
        *map(CommitOperationDelete, sorted(stale_paths)),
    ]
    api.create_commit(repo_id, operations, commit_message="Upload the protocols", repo_type="dataset")
