"""Parsing and validation of a study's YAML file.

Messages put the file's keys in quotes, because the command line would display `rows` and `seeds` as its options.
"""

from pathlib import Path
from typing import Any

from rf_prompt_peft.errors import InvalidArgumentError, add_error_context
from rf_prompt_peft.studies.study import METRIC_HEADERS, Cell, Options, Study, encode_directory_name, get_option_names
from rf_prompt_peft.utils.yaml_io import read_yaml

SHIPPED_STUDIES = {file.stem: file for file in sorted(Path(__file__).with_name("shipped").glob("*.yaml"))}
_TOP_LEVEL_KEYS = ("title", "options", "rows", "columns", "seeds", "metrics", "paper")
_DEFAULT_METRICS = ["average_eer", "pooled_eer", "average_forgetting"]
_PER_RUN_OPTION_REMEDIES = {"seed": "List the seeds under 'seeds'.", "output_dir": "Pass `output_dir` to the study."}
_TABLE_FILE_NAMES = ("table.md", "table.csv", "table.tex")


def read_study(name_or_path: str | Path) -> Study:
    """Read and validate a study file.

    Args:
        name_or_path: The name of a shipped study, such as `table_1`, or the path of a YAML file.

    Returns:
        The study. The options of `train` in it are validated later, by `run_study`.

    Raises:
        InvalidArgumentError: The study does not exist, or its file is invalid.
    """
    source = str(name_or_path)
    path = SHIPPED_STUDIES.get(_normalize_key(source)) or Path(source).expanduser()
    if not path.is_file():
        raise InvalidArgumentError(
            f"There is no study {source}. Pass a YAML file, or one of: {', '.join(SHIPPED_STUDIES)}."
        )
    content = read_yaml(path)
    with add_error_context(source):
        return _parse_study(source, path.stem, _normalize_mapping(content, "The file", "rows: {ewc: {method: ewc}}"))


def _parse_study(source: str, default_title: str, content: dict[str, Any]) -> Study:
    if unknown := ", ".join(key for key in content if key not in _TOP_LEVEL_KEYS):
        raise InvalidArgumentError(
            f"A study has no key {unknown}. Its keys are {', '.join(_TOP_LEVEL_KEYS)}; "
            "options of `rf-prompt train` go under 'options', or under a row."
        )
    rows, columns = _parse_axis(content.get("rows"), "row"), _parse_axis(content.get("columns"), "column") or {"": {}}
    if not rows:
        raise InvalidArgumentError("It has no rows. Add some, like `rows: {ewc: {method: ewc}}`.")
    if conflicts := sorted(get_option_names(rows) & get_option_names(columns)):
        raise InvalidArgumentError(f"Rows and columns both set {', '.join(conflicts)}. Set it in only one of them.")
    seeds = _parse_list(content.get("seeds")) or ["2026"]
    if not all(map(str.isdecimal, seeds)):
        raise InvalidArgumentError(f"The seeds are {', '.join(seeds)}. Use a list of non-negative integers.")
    metrics = list(dict.fromkeys(map(_normalize_key, _parse_list(content.get("metrics"))))) or _DEFAULT_METRICS
    if unknown := ", ".join(metric for metric in metrics if metric not in METRIC_HEADERS):
        raise InvalidArgumentError(f"There is no metric {unknown}. Choose from: {', '.join(METRIC_HEADERS)}.")
    title, options = str(content.get("title") or default_title), _parse_options(content.get("options"), "'options'")
    paper = _parse_paper_values(content.get("paper"), rows, columns)
    return Study(source, title, options, rows, columns, list(map(int, seeds)), metrics, paper)


def _parse_axis(content: Any, kind: str) -> dict[str, Options]:
    axis: dict[str, Options] = {}
    for name, options in _require_mapping(content, f"'{kind}s'", "ewc: {method: ewc}").items():
        directory_name = encode_directory_name(name).casefold()
        used_names = [*_TABLE_FILE_NAMES, *(encode_directory_name(other).casefold() for other in axis)]
        if not 0 < len(directory_name.encode()) <= 200 or directory_name in used_names:
            raise InvalidArgumentError(
                f"The {kind} {name!r} cannot have its own directory. Use a short name that differs from the others "
                "in more than case."
            )
        axis[name] = _parse_options(options, f"The {kind} {name}")
        lists = (option for option, value in axis[name].items() if isinstance(value, list))
        if option := next((option for option in lists if option != "augmentations"), None):
            raise InvalidArgumentError(f"The {kind} {name} lists several values of {option}. Write a {kind} for each.")
    return axis


def _parse_options(content: Any, subject: str) -> Options:
    options = _normalize_mapping(content, subject, "learning_rate: 1e-3")
    for name in options.keys() & _PER_RUN_OPTION_REMEDIES.keys():
        raise InvalidArgumentError(f"{subject} sets {name}, which differs per run. {_PER_RUN_OPTION_REMEDIES[name]}")
    return options


def _parse_paper_values(content: Any, rows: dict[str, Options], columns: dict[str, Options]) -> dict[Cell, Options]:
    paper, example = {}, "ewc: {pooled_eer: 12.805}"
    for row, entry in _require_mapping(content, "'paper'", example).items():
        for column, values in ({"": entry} if "" in columns else _require_mapping(entry, "'paper'", example)).items():
            cell = Cell(row, column)
            if row not in rows or column not in columns:
                raise InvalidArgumentError(
                    f"'paper' has values for {cell}, which the study does not run. Remove them."
                )
            paper[cell] = _normalize_mapping(values, f"'paper' for {cell}", "pooled_eer: 12.805")
            for metric, value in paper[cell].items():
                numbers = value if isinstance(value, list) else [value]
                is_numeric = all(type(number) in (int, float) for number in numbers)
                if metric not in METRIC_HEADERS or not is_numeric or (metric == "tasks") != isinstance(value, list):
                    raise InvalidArgumentError(
                        f"'paper' for {cell} has {metric}: {value}. Give a metric one number, and 'tasks' a list."
                    )
    return paper


def _require_mapping(content: Any, subject: str, example: str) -> dict[str, Any]:
    if content is not None and not isinstance(content, dict):
        raise InvalidArgumentError(f"{subject} must be a mapping, like `{example}`, with a space after each colon.")
    return content or {}


def _normalize_mapping(content: Any, subject: str, example: str) -> dict[str, Any]:
    """Normalize the keys of a mapping whose keys are predefined names, not user-chosen ones."""
    normalized = {}
    for raw_key, value in _require_mapping(content, subject, example).items():
        if (key := _normalize_key(raw_key)) in normalized:
            raise InvalidArgumentError(f"{subject} has {key} twice. Keep one.")
        normalized[key] = value
    return normalized


def _normalize_key(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def _parse_list(content: Any) -> list[str]:
    """Accept a YAML list, or items separated by commas or spaces."""
    items = content if isinstance(content, list) else [] if content is None else [content]
    return " ".join(map(str, items)).replace(",", " ").split()
