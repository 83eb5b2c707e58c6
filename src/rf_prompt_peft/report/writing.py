"""Writing of a report's files, without overwriting files of another origin."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rf_prompt_peft.errors import OutputError, RFPromptError
from rf_prompt_peft.report.reading import Run, read_run, read_runs
from rf_prompt_peft.utils.atomic_io import replace_file

logger = logging.getLogger(__name__)

REPORT_NAME = "report.html"
# Stored in the metadata of each page and image. Only files that contain it are overwritten, so it must not change.
_MARKER = "Written by rf_prompt_peft.report"


def write_report(runs: Sequence[str | Path], output: Path, figures: Path | None = None) -> None:
    """Write the HTML report of one finished run, or a comparison of several.

    Args:
        runs: The output directories of finished runs.
        output: The path of the HTML file. An earlier report at this path is replaced.
        figures: A directory in which each plot is also saved as PNG and PDF.

    Raises:
        InvalidArgumentError: `runs` is empty.
        CheckpointError: A directory is not a finished run, or one of its files is missing or corrupt.
        DatasetError: A run's score file is malformed.
        FormatVersionError: A run was written by a later release.
        OutputError: A target file exists and was not written by a report, or the disk is full.
    """
    output, figures = Path(output).expanduser(), Path(figures).expanduser() if figures else None
    if _is_unrelated_file(output):
        raise OutputError(f"{output} exists and is not a report. Pass another file as `output`.")
    if figures and figures.exists() and not figures.is_dir():
        raise OutputError(f"{figures} is a file. Pass a directory as `figures`.")
    _write_files(read_runs(runs), output, figures)


def write_run_report(directory: Path, results: dict[str, Any]) -> None:
    """Write `report.html` for a run whose tasks are finished, before its `results.json` exists.

    A rendering error is only logged, so that it cannot leave the run unfinished.

    Args:
        directory: The run's output directory. A `report.html` of another origin is kept, with a warning.
        results: The content of the run's `results.json`.

    Raises:
        RFPromptError: A file of the run is missing or corrupt, or the disk is full.
        OSError: A file cannot be read or written.
    """
    if _is_unrelated_file(output := directory / REPORT_NAME):
        logger.warning("%s is not a report, and is kept. Write the report with `rf-prompt report --output`.", output)
        return
    try:
        _write_files([read_run(directory, results)], output, None)
    except (RFPromptError, OSError):
        raise
    except Exception:
        logger.exception("The report could not be rendered. The run's results are not affected.")


def _write_files(runs: Sequence[Run], output: Path, figures: Path | None) -> None:
    from rf_prompt_peft.report.page import render_page  # matplotlib is slow to import.

    html, images = render_page(runs, _MARKER, ("png", "pdf") if figures else ())
    files = {figures / name: image for name, image in images.items()} if figures else {}
    if conflict := next(filter(_is_unrelated_file, files), None):
        raise OutputError(f"{conflict} exists and is not a report's figure. Pass another directory as `figures`.")
    for path, content in (files | {output: html.encode()}).items():
        replace_file(path, content)


def _is_unrelated_file(path: Path) -> bool:
    return os.path.lexists(path) and not (path.is_file() and _MARKER.encode() in path.read_bytes())
