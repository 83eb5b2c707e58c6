"""The license metadata of a repository's card."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import RepoCard

from rf_prompt_peft.checkpoint.detector_checkpoint import PRETRAINED_NAME
from rf_prompt_peft.checkpoint.history import History
from rf_prompt_peft.errors import InvalidArgumentError

logger = logging.getLogger(__name__)

CARD_NAME = "README.md"
# The Hub's identifier for an unspecified license. It grants no rights, whatever the training data's terms are.
DEFAULT_LICENSE = "unknown"
PRETRAINED_LICENSE = "cc-by-sa-4.0"
_LICENSE_KEYS = ("license", "license_name", "license_link")
# The files besides the card that the Hub's form for a new repository can create.
_INITIAL_FILES = {".gitattributes", "LICENSE", "LICENSE.md"}

LicenseMetadata = dict[str, Any]


def read_card(path: str | Path) -> RepoCard:
    return RepoCard(Path(path).read_text(encoding="utf-8", errors="replace"))


def is_new_repository(file_names: Collection[str], card: RepoCard | None) -> bool:
    """Return whether a repository with these files and this card holds at most a license."""
    has_content = card is not None and bool(card.text.strip() or card.data.to_dict().keys() - set(_LICENSE_KEYS))
    return not has_content and set(file_names) <= {CARD_NAME, *_INITIAL_FILES}


def get_license_metadata(card: RepoCard | None) -> LicenseMetadata:
    """Return the license fields of `card`, or the default license if it has none."""
    metadata = card.data.to_dict() if card else {}
    return {"license": DEFAULT_LICENSE} | {key: metadata[key] for key in _LICENSE_KEYS if key in metadata}


def set_license_metadata(card: RepoCard, metadata: LicenseMetadata) -> None:
    for key in _LICENSE_KEYS:
        card.data[key] = metadata.get(key)


def includes_pretrained(history: History) -> bool:
    """Return whether the detector includes the shipped one. It is the first task, unless it was merged in."""
    return any(task.name == PRETRAINED_NAME for task in history.tasks)


def validate_license(requested: str | None, history: History | None = None) -> None:
    """Check the syntax of `requested`, and that the detector of `history` may have it. The Hub checks the rest."""
    if requested is None:
        return
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", requested):
        raise InvalidArgumentError(
            f"The license {requested!r} is not a Hub license identifier. Pass one like mit or cc-by-4.0, in lowercase."
        )
    if history and includes_pretrained(history) and requested != PRETRAINED_LICENSE:
        raise InvalidArgumentError(
            f"The license {requested!r} cannot be used: this detector includes the pretrained detector, whose license "
            f"{PRETRAINED_LICENSE} applies to derived works. Omit the license."
        )


def resolve_license(requested: str | None, history: History, published_card: RepoCard | None) -> LicenseMetadata:
    """Return the pretrained detector's license if it applies, or else the requested one, or else the repository's."""
    published = get_license_metadata(published_card)
    if includes_pretrained(history):
        requested = PRETRAINED_LICENSE
        if published["license"] not in (DEFAULT_LICENSE, requested):
            message = "The repository's license %r is replaced by %s, because the pretrained detector is included."
            logger.warning(message, published["license"], requested)
    return published if requested in (None, published["license"]) else {"license": requested}
