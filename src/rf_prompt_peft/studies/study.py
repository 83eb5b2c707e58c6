"""The definition of a study: rows and optional columns, each of which sets some options of `train`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Options = dict[str, Any]

# The metrics that a table can show. `tasks` expands to the final EER on each task, under the task's name.
METRIC_HEADERS = {
    "tasks": "",
    "common_average_eer": "Common average EER",
    "average_eer": "Average EER",
    "pooled_eer": "Pooled EER",
    "average_forgetting": "Forgetting",
}


class Cell(NamedTuple):
    """A row and a column, which are run once per seed. A study without columns has the single column ""."""

    row: str
    column: str = ""

    def __str__(self) -> str:
        return " / ".join(filter(None, self))

    def get_run_path(self, seed: int) -> Path:
        return Path(*map(encode_directory_name, self), f"seed-{seed}")


@dataclass
class Study:
    """A parsed study file.

    Args:
        source: The name or path that the study was read from.
        title: The table's heading.
        options: Options of `train` for every run. The caller's options override them.
        rows: The options of each row, by name.
        columns: The options of each column, by name.
        seeds: The default seeds.
        metrics: The names of the metrics that the table shows.
        paper: The paper's reported values, by cell and metric.
        unlisted_names: The rows and columns that were found in the output directory but are not in the file.
    """

    source: str
    title: str
    options: Options
    rows: dict[str, Options]
    columns: dict[str, Options]
    seeds: list[int]
    metrics: list[str]
    paper: dict[Cell, dict[str, Any]]
    unlisted_names: set[str] = field(default_factory=set)

    @property
    def cells(self) -> list[Cell]:
        return [Cell(row, column) for column in self.columns for row in self.rows]

    @property
    def varied_options(self) -> set[str]:
        return get_option_names(self.rows) | get_option_names(self.columns)

    def get_cell_options(self, cell: Cell) -> Options:
        return self.rows[cell.row] | self.columns[cell.column]

    def add_unlisted_cell(self, cell: Cell, settings: Options) -> None:
        """Add the row and column of `cell` if the file lacks them. Only varied options are read from `settings`."""
        for name, axis in zip(cell, (self.rows, self.columns), strict=True):
            if name not in axis:
                # A run does not record the path of a user's method, and its metrics can be read without it.
                axis[name] = {option: settings.get(option) for option in get_option_names(axis) - {"method"}}
                self.unlisted_names.add(name)


def get_option_names(axis: Mapping[str, Options]) -> set[str]:
    """Return the names of the options that any row or column of `axis` sets."""
    return set().union(*axis.values())


def encode_directory_name(name: str) -> str:
    """Percent-encode only the characters that a file system would reject or misinterpret."""
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", name)
