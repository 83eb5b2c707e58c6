"""The dataset card of a prepared dataset, whose metadata holds the format version and lists the data files."""

from pathlib import Path

import yaml
from huggingface_hub import DatasetCard, DatasetCardData

from rf_prompt_peft.data.names import DEFAULT_PROTOCOL
from rf_prompt_peft.errors import DatasetError, FormatVersionError, check_format_version

CARD_NAME = "README.md"
FORMAT_VERSION = 1
_VERSION_KEY = "rf_prompt_format"
_TEMPLATE_PATH = str(Path(__file__).with_name("card_template.md"))

# The relative path of each Parquet file, by protocol and Hub split name.
DataFiles = dict[str, dict[str, str]]


def render_card(data_files: DataFiles, provenance: str, counts: str) -> str:
    default = DEFAULT_PROTOCOL if DEFAULT_PROTOCOL in data_files else next(iter(data_files))
    metadata = DatasetCardData(
        task_categories=["audio-classification"],
        tags=["audio-deepfake-detection", "continual-learning", "rf-prompt"],
        configs=[
            {
                "config_name": protocol,
                "default": protocol == default,
                "data_files": [{"split": split, "path": path} for split, path in paths.items()],
            }
            for protocol, paths in data_files.items()
        ],
    )
    metadata[_VERSION_KEY] = FORMAT_VERSION
    card = DatasetCard.from_template(metadata, _TEMPLATE_PATH, provenance=provenance, protocol=default, counts=counts)
    return str(card)


def list_data_files(directory: Path) -> DataFiles | None:
    """Return the files that the card in `directory` lists, or `None` if it is not a prepared dataset."""
    path = directory / CARD_NAME
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    try:
        # An unrelated README is not parsed: it may have invalid metadata, or none, which logs a warning.
        if f"{_VERSION_KEY}:" not in text or _VERSION_KEY not in (metadata := DatasetCard(text).data):
            return None
        check_format_version(f"The prepared dataset {directory}", metadata[_VERSION_KEY], FORMAT_VERSION)
        return {
            config["config_name"]: {file["split"]: file["path"] for file in config["data_files"]}
            for config in metadata["configs"]
        }
    except FormatVersionError:
        raise
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise DatasetError(f"The metadata in {path} is corrupt ({error}). Delete it and prepare again.") from error
