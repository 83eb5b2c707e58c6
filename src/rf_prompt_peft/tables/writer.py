"""The CSV writer, which escapes text that a spreadsheet would evaluate as a formula."""

from pathlib import Path

import pandas as pd

from rf_prompt_peft.utils.atomic_io import replace_file

# A spreadsheet evaluates a cell with this prefix as a formula, unless an apostrophe precedes it.
FORMULA_PREFIX = r"('*[=+\-@\t\r])"


def write_table(path: str | Path, table: pd.DataFrame) -> None:
    """Write `table` to a CSV file atomically."""
    replace_file(Path(path), format_csv(table).encode(errors="backslashreplace"))


def format_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Return `table` as CSV with formula prefixes escaped. `read_table` reverses the escaping."""
    text = table.select_dtypes(["str", "object"])
    table = table.assign(**{name: text[name].str.replace(f"^{FORMULA_PREFIX}", r"'\1", regex=True) for name in text})
    return table.to_csv(index=False, header=header, lineterminator="\n")
