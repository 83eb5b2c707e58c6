import json
import re
import shutil

import matplotlib
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from rf_prompt_peft.metrics import eer_interval, equal_error_rate
from rf_prompt_peft.report import write_report, write_run_report


@pytest.fixture
def render_page(tmp_path):
    def render(*directories):
        write_report(directories, tmp_path / "page.html")
        return BeautifulSoup((tmp_path / "page.html").read_text(encoding="utf-8"), "html.parser")

    return render


def get_texts(element, selector):
    return [match.get_text() for match in element.select(selector)]


def get_figure_texts(page, title):
    return get_texts(page.find("h4", string=title).parent, "svg text")


def parse_table(page, first_header):
    rows = page.find("th", string=first_header).find_parent("table").select("tbody tr")
    return {row.th.get_text(): get_texts(row, "td") for row in rows}


def test_single_run_page_shows_metrics_and_plots(create_run, render_page):
    directory, results = create_run(bank_shape=(2, 32))
    page = render_page(directory)
    assert get_texts(page, ".headline .value") == [
        f"{results['pooled_eer']:.2f}%",
        f"{results['average_eer']:.2f}%",
        "0.00",
        f"{results['eval']['min_dcf']:.3f}",
    ]
    assert get_texts(page, "h2") == ["Errors", "Scores", "Generators", "Training", "Experts", "Geometry", "Settings"]
    matrix = results["full_eer_matrix"]
    assert get_figure_texts(page, "EER after each task")[-9:] == [f"{eer:.1f}" for row in matrix for eer in row]
    assert parse_table(page, "After learning")["2 second"] == [
        *(f"{eer:.2f}" for eer in matrix[1][:2]),
        f"({matrix[1][2]:.2f})",
    ]
    for class_name in ("real", "fake"):
        weights = [f"{weight:.2f}" for task in results["routing"].values() for weight in task[class_name]]
        assert get_figure_texts(page, f"Routing of {class_name} clips")[-9:] == weights
    assert get_figure_texts(page, "Parents")[-3:] == ["no parent", "from 1", "from 1"]
    assert get_figure_texts(page, "Overlap of residuals")[-9::4] == ["1.00"] * 3


def test_generators_are_ranked_with_intervals(create_run, render_page):
    directory, _ = create_run(generators=("A01", "A02", "A03"))
    trials, expected = pd.read_csv(directory / "task-3/scores.csv"), []
    for name in ("A01", "A02", "A03"):
        subset = trials[(trials["label"] == 0) | (trials["generator"] == name)]
        eer, (low, high) = (
            equal_error_rate(subset["score"], subset["label"]),
            eer_interval(subset["score"], subset["label"]),
        )
        expected.append((eer, f"corpus/{name} (20)", [f"{100 * eer:.2f} ({100 * low:.1f} to {100 * high:.1f})"]))
    expected.sort(key=lambda row: -row[0])
    assert list(parse_table(render_page(directory), "Generator (fakes)").items()) == [row[1:] for row in expected]


def test_page_is_self_contained_and_has_no_clip_ids_or_paths(create_run, render_page, tmp_path):
    directory, _ = create_run(bank_shape=(2, 32), model_name_or_path="facebook/base", teacher="C:\\private\\model")
    page = render_page(directory)
    html = str(page)
    assert not [secret for secret in ("private", "clip-0-", ".wav", str(tmp_path)) if secret in html]
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href="|src="|url\()([^")]*)', html))
    assert not page.select("script, link")
    settings = parse_table(page, "Setting")
    assert (settings["dataset"], settings["teacher"]) == (["…/rami"], ["…/model"])
    assert settings["model_name_or_path"] == ["facebook/base"]


@pytest.mark.filterwarnings("error")
def test_names_are_escaped(create_run, render_page):
    names = ["<script>x()</script>", r"$\bad^$ \$", "声码器 & صدا", '</text><g id="a">']
    directory, _ = create_run("_<img src=x>", tasks=names, generators=("<b>$x$",), method="<i>mine")
    other, _ = create_run("$a$\a", tasks=names, generators=("<b>$x$",))
    page = render_page(directory)
    assert page.h1.string == "_<img src=x>"
    assert get_figure_texts(page, "DET curves")[-4:] == [f"{number} {name}" for number, name in enumerate(names, 1)]
    assert "corpus/<b>$x$ (80)" in get_figure_texts(page, "EER by generator")
    comparison = render_page(directory, other)
    assert get_figure_texts(comparison, "DET curves")[-2:] == ["_<img src=x>", "$a$\ufffd"]
    assert not page.select("script, img, b, i") and not comparison.select("script, img, b, i")


def test_joint_training_has_one_matrix_row(create_run, render_page):
    directory, results = create_run(joint=True)
    page = render_page(directory)
    assert parse_table(page, "After learning") == {
        "all tasks": [f"{eer:.2f}" for eer in results["full_eer_matrix"][0]]
    }
    assert {"1 first", "3 third", "all tasks"} <= set(get_figure_texts(page, "EER after each task"))
    assert get_texts(page, ".headline .value")[2] == "\N{EN DASH}"


@pytest.mark.filterwarnings("error")
def test_sections_without_data_are_omitted(create_run, render_page):
    directory, _ = create_run(
        tasks=["only"], generators=(), corpus="", epochs=0, bank_shape=(1, 8), clips_per_task=2, d_prime=20
    )
    page = render_page(directory)
    assert get_texts(page, "h4") == ["EER after each task", "DET curves", "All eval clips", "By task"]
    assert get_texts(page, ".headline .value")[0] == "0.00%"
    assert all(phrase in page.get_text() for phrase in ("dataset names none", "no epochs", "one expert"))


def test_bank_is_shown_without_routing(create_run, render_page):
    directory, results = create_run(bank_shape=(1, 16))
    del results["routing"]
    (directory / "results.json").write_text(json.dumps(results))
    titles = get_texts(render_page(directory), "h4")
    assert "Parents" in titles and "Routing of fake clips" not in titles


def test_page_is_unchanged_after_task_directories_are_deleted(create_run, render_page):
    directory, _ = create_run()
    before = str(render_page(directory))
    for name in ("scores.csv", "adapter"):
        shutil.move(directory / "task-3" / name, directory)
    (directory / "task-3").rmdir()
    assert str(render_page(directory)) == before


def test_deleted_weights_omit_expert_sections(create_run, render_page):
    directory, _ = create_run(bank_shape=(1, 16), epochs=0, generators=())
    (directory / "task-3/adapter/adapter_model.safetensors").unlink()
    assert "Experts" not in get_texts(render_page(directory), "h2")


def test_large_run_page_size_is_bounded(create_run, render_page):
    tasks, generators = [f"task {n}" for n in range(50)], [f"G{n}" for n in range(100)]
    page = render_page(create_run(tasks=tasks, generators=generators, clips_per_task=100, bank_shape=(8, 16))[0])
    assert len(parse_table(page, "Generator (fakes)")) == 100 and "Ranks 37 to 72 of 100" in get_texts(page, "h4")
    assert len(str(page)) < 1_000_000


def test_comparison_highlights_best_run_and_differing_settings(create_run, render_page):
    weak, _ = create_run("a/run", d_prime=1, seed=1, model_name_or_path="/a/model")
    strong, results = create_run(
        "b/run", d_prime=3, seed=1, model_name_or_path="/b/model", method="rf_prompt", bank_shape=(1, 16)
    )
    page = render_page(weak, strong, weak)
    assert not page.select(".warning")
    rows = parse_table(page, "Run")
    assert list(rows) == ["a/run", "b/run"]
    assert rows["b/run"][0] == "rf_prompt" and rows["b/run"][2] == f"{results['average_eer']:.2f}"
    assert rows["b/run"][1] in get_texts(page, ".best") and rows["a/run"][1] not in get_texts(page, ".best")
    assert parse_table(page, "Differing setting") == {
        "method": ["sequential", "rf_prompt"],
        "model_name_or_path": ["…/model"] * 2,
    }
    assert parse_table(page, "Setting")["seed"] == ["1"]
    assert ["Parents" in get_texts(details, "h4") for details in page.select("details.run")] == [False, True]


def test_runs_are_numbered_when_truncated_names_collide(create_run, render_page):
    runs = [create_run(f"{'x' * 20}{n}{'x' * 20}", epochs=0, generators=("A01", f"B{n}"))[0] for n in range(5)]
    page = render_page(*runs)
    assert [label[:2] for label in get_figure_texts(page, "DET curves")[-5:]] == ["1 ", "2 ", "3 ", "4 ", "5 "]
    assert [cell == "\N{EN DASH}" for cell in parse_table(page, "Generator (fakes)")["corpus/B1 (30)"]] == [
        1,
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"corpus": "other", "tasks": ["x"]}, "different clips, so their metrics are not comparable"),
        ({"dataset_digest": "other"}, "same ids, but their training clips, tasks or audio differ"),
    ],
)
def test_dataset_mismatch_warns_and_disables_ranking(create_run, render_page, caplog, overrides, message):
    page = render_page(create_run("a", epochs=0)[0], create_run("b", epochs=0, **overrides)[0])
    assert message in page.select_one(".warning").string and message in caplog.text
    assert get_figure_texts(page, "DET curves")[-2:] == ["a (data 1)", "b (data 2)"]
    assert not page.select(".best")


def test_write_run_report_matches_write_report_and_ignores_rc_params(create_run, tmp_path):
    directory, results = create_run()
    write_report([directory], tmp_path / "page.html")
    (directory / "results.json").unlink()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        write_run_report(directory, results)
        assert matplotlib.rcParams["font.size"] == 30
    assert (directory / "report.html").read_bytes() == (tmp_path / "page.html").read_bytes()
