import re

import pytest

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.studies import read_study


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("rows: {a: {num_layers: 2}}\nseeds: [1, 2]\nmetrics: [pooled_eer]", "utf-8"),
        ("Rows:\r\n  a:\r\n    --num-layers: 2\r\nSeeds: 1, 2\r\nMetrics: Pooled-EER\r\n", "utf-8-sig"),
        ("---\nrows:\n  a: {<<: {Num Layers: 2}}\nseeds: 1 2\nmetrics:\n- pooled_eer\ncolumns:\n", "utf-16"),
    ],
)
def test_equivalent_syntax_and_encodings_give_same_study(write_study, text, encoding):
    study = read_study(write_study(text, encoding))
    assert (study.rows, study.seeds, study.metrics) == ({"a": {"num_layers": 2}}, [1, 2], ["pooled_eer"])
    assert (study.title, study.columns) == ("custom", {"": {}})


def test_row_names_are_not_type_converted(write_study):
    names = ["no", "1.10", "1.1", "007", "1e-3", "null", "2026-01-02", "ünï"]
    assert list(read_study(write_study("rows:\n" + "".join(f"  {name}:\n" for name in names))).rows) == names


def test_shipped_study_name_is_normalized():
    assert read_study("Table 1").rows == read_study("table-1").rows == read_study("table_1").rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It has no rows. Add some"),
        ("- ewc", "The file must be a mapping"),
        ("rows:\n\ta:", "not valid YAML .*line 2"),
        ("rows:\n  a: {method: ewc}\n  a: {method: lwf}", "line 3 repeats the name a"),
        ("rows: {a: {num_layers: 1, num-layers: 2}}", "The row a has num_layers twice"),
        ("rows: [ewc, lwf]", "'rows' must be a mapping, like"),
        ("rows:\n  a:\n    method:ewc", "The row a must be a mapping.* a space after each colon"),
        ("rows: {a: }\nlearning_rate: 1", "no key learning_rate.* go under 'options'"),
        ("rows: {a: {num_layers: [1, 2]}}", "several values of num_layers. Write a row for each"),
        ("rows: {a: {seed: 1}}", "List the seeds under 'seeds'"),
        ("rows: {a: }\nseeds: [1.5]", "The seeds are 1.5. Use a list of non-negative integers"),
        ("rows: {a: }\nmetrics: [auc]", "no metric auc. Choose from"),
        ("rows: {a: , A: }", "The row 'A' cannot have its own directory"),
        ("rows: {table.md: }", "cannot have its own directory"),
        ("rows: {a: {method: ewc}}\ncolumns: {b: {method: lwf}}", "Rows and columns both set method"),
        ("rows: {a: }\npaper: {b: {pooled_eer: 1}}", "values for b, which the study does not run"),
        ("rows: {a: }\npaper: {a: {pooled_eer: 1%}}", "Give a metric one number"),
        ("rows: {a: }\npaper: {a: {pooled_eer: [1]}}", "Give a metric one number"),
        ("rows: {a: }\npaper: {a: {tasks: 1}}", "'tasks' a list"),
        ("rows: !!python/name:os.getcwd ''", "not valid YAML"),
    ],
)
def test_invalid_study_error_names_file_and_remedy(write_study, text, message):
    file = write_study(text)
    with pytest.raises(InvalidArgumentError, match=f"^{re.escape(str(file))}.*{message}"):
        read_study(file)
