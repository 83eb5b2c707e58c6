import csv
import html
import re

import pytest
from markdown_it import MarkdownIt

from rf_prompt_peft.studies import as_latex, as_markdown, read_study
from rf_prompt_peft.studies.formats import save_table
from rf_prompt_peft.studies.results import RunResult
from rf_prompt_peft.studies.study import Cell
from rf_prompt_peft.studies.table import build_table

POOLED, FORGETTING = ("pooled_eer", ""), ("average_forgetting", "")


def create_result(row, seed, metrics, paper_metrics=None):
    settings = {"dataset": "/data/pool", "num_layers": 6, "num_train_epochs": 5.0, "seed": seed}
    return RunResult(Cell(row), seed, {"eval": [row], "settings": settings}, metrics, paper_metrics or {})


@pytest.fixture
def example_table(write_study):
    study = read_study(
        write_study("title: Ours\nrows: {rf_prompt: {method: a}, joint: {method: b}, ewc: , duplicate: }")
    )
    results = [
        create_result("rf_prompt", seed, {POOLED: eer, FORGETTING: 1.0}, {POOLED: 10.37})
        for seed, eer in ((3, 9.0), (1, 11.0), (2, 13.0))
    ]
    results.append(create_result("joint", 1, {POOLED: 8.5}, {POOLED: 9.425}))
    return build_table(study, {"num_layers": 6}, results, [(Cell("joint"), 2)], {Cell("duplicate"): Cell("ewc")})


def test_markdown_table(example_table):
    lines = as_markdown(example_table).splitlines()
    assert lines[:8] == [
        "# Ours",
        "",
        "| method    |   n |           Pooled EER |   Forgetting | Note                |",
        "|:----------|----:|---------------------:|-------------:|:--------------------|",
        "| rf_prompt |   3 | 11.00 ± 2.00 (10.37) |  1.00 ± 0.00 |                     |",
        "| joint     |   1 |         8.50 (9.425) |            - | seed 2 not finished |",
        "| ewc       |   0 |                    - |            - | not finished        |",
        "| duplicate |   0 |                    - |            - | same as ewc         |",
    ]
    assert lines[-2].startswith("In parentheses is the paper's value")
    assert lines[-1] == "Every run has dataset …/pool, num_layers 6, num_train_epochs 5."


def test_csv_and_latex_tables(example_table, tmp_path):
    save_table(example_table, tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["table.csv", "table.md", "table.tex"]
    assert (tmp_path / "out/table.csv").read_text().splitlines()[:4] == [
        "row,n,seeds,pooled_eer_mean,pooled_eer_std,pooled_eer_paper,"
        "average_forgetting_mean,average_forgetting_std,average_forgetting_paper,note",
        "rf_prompt,3,1 2 3,11.0,2.0,10.37,1.0,0.0,,",
        "joint,1,1,8.5,,9.425,,,,seed 2 not finished",
        "ewc,0,,,,,,,,not finished",
    ]
    assert (tmp_path / "out/table.tex").read_text().splitlines()[4:9] == [
        r"\begin{tabular}{lrrrl}",
        r"\toprule",
        r"method & n & Pooled EER & Forgetting & Note \\",
        r"\midrule",
        r"rf\_prompt & 3 & 11.00 $\pm$ 2.00 (10.37) & 1.00 $\pm$ 0.00 &  \\",
    ]


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("=a|b", r"=a\textbar{}b"),
        ("[x](y) *z* _w_", r"{[}x{]}(y) {*}z{*} \_w\_"),
        (r"\input{f} 5% $&#", r"\textbackslash{}input\{f\} 5\% \$\&\#"),
        ("<b>~^--&amp;", r"\textless{}b\textgreater{}\textasciitilde{}\textasciicircum{}-{}-\&amp;"),
    ],
)
def test_names_are_escaped_in_every_format(write_study, tmp_path, name, latex):
    study = read_study(write_study(f"title: '{name}'\nmetrics: tasks\nrows: {{'{name}': }}"))
    table = build_table(study, {}, [create_result(name, 1, {("tasks", name): 2.0})], [], {})
    page = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(table))
    cells = re.findall(r"<(?:h1|th|td)\b[^>]*>([^<]*)</", page)
    assert list(map(html.unescape, cells)) == [name, "row", "n", name, name, "1", "2.00"]
    assert f"row & n & {latex} \\\\\n\\midrule\n{latex} & 1 & 2.00 \\\\" in as_latex(table)
    save_table(table, tmp_path)
    header, row = csv.reader((tmp_path / "table.csv").read_text().splitlines())
    assert (header[3], row[0]) == (f"eer_{name}_mean", f"'{name}" if name[0] == "=" else name)
