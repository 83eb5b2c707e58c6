"""Audio paths, which are absolute in memory and relative to a data root in a prepared dataset."""

import os
import re
from pathlib import Path

import pandas as pd

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.error_collector import MAX_EXAMPLES, ErrorCollector

# A path component such as $ROOT, ${ROOT}, %ROOT%, <root> or {root}.
_PLACEHOLDER = re.compile(r"\$\w+|\$?\{+\w+\}+|%\w+%|<[\w -]+>")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


def resolve_data_root(data_root: str | Path | None) -> Path | None:
    """Return `data_root`, or else the authors' environment variable, as an absolute path. `None` if both are unset."""
    if not (value := data_root or os.environ.get("RFPROMPT_DATA_ROOT")):
        return None
    if not (root := Path(value).expanduser()).is_dir():
        setting = "`data_root`" if data_root else "RFPROMPT_DATA_ROOT"
        raise InvalidArgumentError(f"{setting} is {value}, which is not a directory. Set it to the audio directory.")
    return root.resolve()


def resolve_paths(paths: pd.Series, root: Path) -> pd.Series:
    # os.path is several times faster than pathlib on a million rows.
    base_directory = str(root.resolve())
    resolved = [os.path.normpath(os.path.join(base_directory, path)) for path in paths.tolist()]  # noqa: PTH118
    return pd.Series(resolved, index=paths.index, dtype="str")


def find_enclosing_root(paths: pd.Series, root: Path, errors: ErrorCollector, allow_other_root: bool) -> Path:
    """Return `root` if it contains all `paths`, or else, with `allow_other_root`, their common ancestor.

    A path outside the root is an error, because it would leak local directory names into a shareable dataset.
    """
    outside_paths = paths[~paths.str.startswith(_get_prefix(root))].unique().tolist()
    if outside_paths and allow_other_root:
        ancestor = Path(os.path.commonpath([paths.min(), paths.max()]))
        if ancestor != ancestor.parent:
            return ancestor
    remedy = "Set `data_root` to a directory that contains or links to all audio, and list paths below it."
    errors.add(f"Audio files outside the data root {root}", outside_paths, remedy)
    return root


def relativize_paths(paths: pd.Series, root: Path) -> pd.Series:
    return paths.str.removeprefix(_get_prefix(root)).str.replace(os.sep, "/")


def describe_archives(*directories: Path) -> str:
    """Return a sentence, with a leading space, that names the archives in `directories`. Empty if there are none."""
    files = (file for directory in directories for file in sorted(directory.glob("*")))
    archives = [str(file) for file in files if file.name.lower().endswith(_ARCHIVE_SUFFIXES)]
    return f" Found archives that may need extracting: {', '.join(archives[:MAX_EXAMPLES])}." if archives else ""


def suggest_path_remedy(missing_path: Path) -> str:
    """Return the remedy for an absolute audio path that does not exist."""
    if placeholder := next(filter(_PLACEHOLDER.fullmatch, missing_path.parts), None):
        return (
            f"The paths start with the placeholder {placeholder}, which is not expanded. Remove it, and set "
            "`data_root` to the directory that it stands for."
        )
    ancestor = next(filter(os.path.isdir, missing_path.parents), missing_path.parent)
    archives = describe_archives(ancestor) or describe_archives(ancestor.parent)
    return f"Set `data_root` to the base directory of the paths, or extract the missing audio.{archives}"


def _get_prefix(root: Path) -> str:
    return str(root).rstrip(os.sep) + os.sep
