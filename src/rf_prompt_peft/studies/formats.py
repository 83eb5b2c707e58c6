"""Serialization of a study's table as Markdown, LaTeX and CSV. User-supplied names are escaped in each."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from rf_prompt_peft.studies.study import METRIC_HEADERS
from rf_prompt_peft.studies.table import MetricSummary, Table
from rf_prompt_peft.tables.writer import write_table
from rf_prompt_peft.utils.atomic_io import replace_file
from rf_prompt_peft.utils.text import escape_control_characters, escape_markdown

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # After a row's `\\`, these would be parsed as its arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


def save_table(table: Table, directory: Path) -> None:
    replace_file(directory / "table.md", as_markdown(table).encode())
    replace_file(directory / "table.tex", as_latex(table).encode())
    write_table(directory / "table.csv", _build_frame(table))


def as_markdown(table: Table) -> str:
    """Format a study's table as Markdown.

    Args:
        table: The result of `run_study`.

    Returns:
        The content of `table.md`: the title, the table and its notes.
    """
    header, body, alignments = _format_cells(table, escape_markdown)
    grid = tabulate(body, header, tablefmt="pipe", colalign=alignments, disable_numparse=True)
    return "\n".join([f"# {escape_markdown(table.title)}", "", grid, "", *map(escape_markdown, table.notes), ""])


def as_latex(table: Table) -> str:
    """Format a study's table as LaTeX.

    Args:
        table: The result of `run_study`.

    Returns:
        The content of `table.tex`: a `table` environment, which requires the `booktabs` package.
    """
    # tabulate's booktabs format always applies its own escaping, which misses `[`, `*`, `|` and `--`.
    header, body, alignments = _format_cells(table, _escape_latex)
    header_line, *body_lines = (" & ".join(cells) + r" \\" for cells in (header, *body))
    caption = _escape_latex(" ".join([f"{table.title.rstrip('.')}.", *table.notes]))
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{{''.join(alignment[0] for alignment in alignments)}}}", r"\toprule", header_line]
    return "\n".join([*lines, r"\midrule", *body_lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _build_frame(table: Table) -> pd.DataFrame:
    """Build the CSV's content, with one unrounded number per field."""
    statistics = MetricSummary._fields if table.has_paper_values else MetricSummary._fields[:2]
    records = []
    for row in table.rows:
        record: dict[str, object] = dict(zip(("row", "column")[: len(table.axis_labels)], row.cell, strict=False))
        record |= {"n": len(row.seeds), "seeds": " ".join(map(str, row.seeds))}
        for metric, task in table.metric_keys:
            name, summary = f"eer_{task}" if task else metric, row.summaries.get((metric, task))
            record |= {f"{name}_{statistic}": getattr(summary, statistic, None) for statistic in statistics}
        records.append(record | {"note": row.note})
    # A column without any value must still have a numeric dtype.
    return pd.DataFrame(records).fillna(float("nan")).infer_objects()


def _format_cells(table: Table, escape: Callable[[str], str]) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, the body and each column's alignment. The note column is omitted if it is empty."""
    alignments = ["left"] * len(table.axis_labels) + ["right"] * (1 + len(table.metric_keys))
    alignments += ["left"] * any(row.note for row in table.rows)
    grid = [[*table.axis_labels, "n", *(task or METRIC_HEADERS[metric] for metric, task in table.metric_keys), "Note"]]
    for row in table.rows:
        values = (_format_summary(row.summaries.get(key)) for key in table.metric_keys)
        grid.append([*row.cell[: len(table.axis_labels)], str(len(row.seeds)), *values, row.note])
    header, *body = (list(map(escape, cells[: len(alignments)])) for cells in grid)
    return header, body, alignments


def _format_summary(summary: MetricSummary | None) -> str:
    if summary is None:
        return "-"
    std = "" if summary.std is None else f" ± {summary.std:.2f}"
    paper = "" if summary.paper is None else f" ({f'{summary.paper:.3f}'.removesuffix('0')})"
    return f"{summary.mean:.2f}{std}{paper}"


def _escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", escape_control_characters(text).translate(_LATEX_ESCAPES))
