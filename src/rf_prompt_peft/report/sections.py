"""The sections of a page: their order, plots, tables and captions."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from rf_prompt_peft.report import error_plots, expert_plots, tables
from rf_prompt_peft.report.names import number_names
from rf_prompt_peft.report.reading import BankTensors, Run
from rf_prompt_peft.report.tables import Table

_MAX_GENERATORS_PER_CHART, _MAX_GENERATOR_CHARTS = 36, 2
_MAX_INTERVAL_SERIES = 4
_MAX_TASK_CURVES = 8
_MATRIX_CAPTION = (
    "Each row is the detector after one more task. An increase down a column is forgetting. "
    "Gray cells are tasks not yet learned, and the outlined row is the final detector."
)
_DET_CAPTION = "The final detector at every threshold. Lower left is better; a curve meets the dotted line at its EER."


@dataclass(frozen=True)
class Chart:
    file_stem: str
    title: str
    axes: Axes
    caption: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    # Each group is collapsed under its title.
    subsections: Sequence[tuple[str, Sequence["Section"]]] = ()


def build_run_sections(run: Run) -> list[Section]:
    curves = [("all tasks", run.trials)]
    if 1 < len(run.tasks) <= _MAX_TASK_CURVES:
        curves += zip(number_names(run.tasks), run.split_trials_by_task(), strict=True)
    caption = "All tasks were learned jointly, so there is one row." if run.is_joint else _MATRIX_CAPTION
    charts = [
        Chart("eer-matrix", "EER after each task", error_plots.plot_eer_matrix(run, _get_color_limit([run])), caption),
        Chart("det", "DET curves", error_plots.plot_det_curves(curves, highlight_first=True), _DET_CAPTION),
    ]
    return [
        Section("Errors", charts=charts, tables=[tables.build_matrix_table(run), *tables.build_group_tables([run])]),
        _build_score_section(run),
        _build_generator_section([run]),
        *_build_training_sections(run),
        Section("Settings", tables=tables.build_setting_tables([run])),
    ]


def build_comparison_sections(runs: Sequence[Run]) -> list[Section]:
    estimates, max_eer = [run.pooled_eer for run in runs], max(1, *(run.pooled_eer.high for run in runs))
    intervals = error_plots.plot_eer_intervals([run.name for run in runs], {"": estimates}, max_eer)
    caption = "Bars are 95% bootstrap intervals. They cover the sampling of eval clips, but not the seed."
    charts = [
        Chart("pooled-eer", "Pooled EER", intervals, caption),
        Chart(
            "det", "DET curves", error_plots.plot_det_curves([(run.name, run.trials) for run in runs]), _DET_CAPTION
        ),
    ]
    matrices, subsections, color_limit = [], [], _get_color_limit(runs)
    for number, run in enumerate(runs, 1):
        prefix = re.sub(r"\W+", "-", f"{number}-{run.name[-40:]}-")
        matrices.append(Chart(f"{prefix}eer-matrix", run.name, error_plots.plot_eer_matrix(run, color_limit)))
        details = [_build_score_section(run, [tables.build_matrix_table(run)]), *_build_training_sections(run)]
        subsections.append((run.name, [_prefix_file_stems(section, prefix) for section in details]))
    return [
        Section("Errors", charts=charts, tables=tables.build_group_tables(runs)),
        Section("EER after each task", f"{_MATRIX_CAPTION} All heatmaps share one color scale.", matrices),
        _build_generator_section(runs),
        Section("Settings", tables=tables.build_setting_tables(runs)),
        Section("Each run", "Its scores, its training and any experts.", subsections=subsections),
    ]


def describe_dataset_mismatch(runs: Sequence[Run]) -> str:
    """Return why the runs are not directly comparable, or an empty string if they used the same dataset."""
    if len({run.dataset_digest for run in runs}) == 1:
        return ""
    clips_by_run = (run.trials[["dataset", "utt_id", "label"]].to_numpy().tolist() for run in runs)
    if len({hash(frozenset(map(tuple, clips))) for clips in clips_by_run}) > 1:
        cause = "These runs were scored on different clips, so their metrics are not comparable."
    else:
        cause = (
            "These runs' eval clips have the same ids, but their training clips, tasks or audio differ. "
            "A difference may come from the data, and metrics by task may not be comparable."
        )
    return f"{cause} Runs with the same data number used the same data."


def _prefix_file_stems(section: Section, prefix: str) -> Section:
    return replace(section, charts=[replace(chart, file_stem=prefix + chart.file_stem) for chart in section.charts])


def _get_color_limit(runs: Sequence[Run]) -> float:
    """Return the color scale's maximum. It ignores unlearned tasks, and its margin avoids the darkest colors."""
    return max(1, *(run.eer_matrix[~run.unlearned_mask].max() for run in runs)) * 1.25


def _build_score_section(run: Run, section_tables: Sequence[Table] = ()) -> Section:
    pooled_caption = (
        "Less overlap between the classes is better. Clips right of the solid line are classified as real; "
        "at the dashed line, both error rates are equal."
    )
    task_caption = "Medians, with the central 50% and 90% of clips. Clips beyond the line at 0 are misclassified."
    charts = [
        Chart("scores", "All eval clips", error_plots.plot_score_histogram(run), pooled_caption),
        Chart("scores-by-task", "By task", error_plots.plot_scores_by_task(run), task_caption),
    ]
    return Section("Scores", charts=charts, tables=section_tables)


def _build_generator_section(runs: Sequence[Run]) -> Section:
    names = dict.fromkeys(name for run in runs for name in run.eer_by_generator)
    if not names:
        return Section("Generators", "No EER by generator: the dataset names none, or too many.")
    estimates = {name: [run.eer_by_generator[name] for run in runs if name in run.eer_by_generator] for name in names}
    ranked = sorted(names, key=lambda name: -fmean(estimate.eer for estimate in estimates[name]))
    counts = {name: dict.fromkeys(f"{estimate.fake_count:,}" for estimate in estimates[name]) for name in ranked}
    labels = {name: f"{name} ({'/'.join(counts[name])})" for name in ranked}
    plotted = ranked[: _MAX_GENERATORS_PER_CHART * _MAX_GENERATOR_CHARTS]
    max_eer = max(1, *(max(estimate.high, estimate.eer) for name in plotted for estimate in estimates[name]))

    text = "Each generator's fakes (count in parentheses) against all real clips, by descending EER."
    plot_eers = error_plots.plot_eer_heatmap
    if len(runs) <= _MAX_INTERVAL_SERIES:
        plot_eers = error_plots.plot_eer_intervals
        text += (
            " Bars are 95% bootstrap intervals. A hollow marker has fewer than "
            f"{error_plots.MIN_RELIABLE_FAKE_COUNT} fakes."
        )
    chunk_size, charts = math.ceil(len(plotted) / math.ceil(len(plotted) / _MAX_GENERATORS_PER_CHART)), []
    for number, start in enumerate(range(0, len(plotted), chunk_size), 1):
        chunk = plotted[start : start + chunk_size]
        series = {run.name: [run.eer_by_generator.get(name) for name in chunk] for run in runs}
        title = (
            "EER by generator" if chunk == ranked else f"Ranks {start + 1} to {start + len(chunk)} of {len(ranked)}"
        )
        charts.append(
            Chart(f"generators-{number}", title, plot_eers([labels[name] for name in chunk], series, max_eer))
        )
    return Section("Generators", text, charts, [tables.build_generator_table(runs, labels)])


def _build_training_sections(run: Run) -> list[Section]:
    """Build the section of learning curves, followed by those of the expert bank if there is one."""
    expert_sections = _build_expert_sections(run, run.bank) if run.bank else []
    if not any(task["epochs"] for task in run.results["training"]):
        return [Section("Training", "This method is solved in closed form, so it has no epochs."), *expert_sections]
    loss_caption = "The training loss includes the method's penalties. A rising dev loss indicates overfitting."
    eer_caption = "The detector keeps the marked epoch, and the next task starts from it."
    loss_axes = error_plots.plot_learning_curves(run, ["loss", "dev_loss"], "Loss")
    eer_axes = error_plots.plot_learning_curves(run, ["dev_eer"], "EER (%) on the dev split")
    charts = [Chart("loss", "Loss", loss_axes, loss_caption), Chart("dev-eer", "Dev EER", eer_axes, eer_caption)]
    return [Section("Training", charts=charts), *expert_sections]


def _build_expert_sections(run: Run, bank: BankTensors) -> list[Section]:
    if len(bank.parents) == 1:
        return [Section("Experts", "There is one expert, so there is no routing, inheritance or overlap to show.")]
    tasks, charts = number_names(run.tasks), []
    captions = {
        "fake": "The final detector's mean weights by task. Equal rows mean that the routing ignores the task.",
        "real": "The same for real clips. Each row sums to 1, and the task's own expert is outlined.",
    }
    if routing := run.results.get("routing"):
        for class_name, caption in captions.items():
            axes = expert_plots.plot_routing(np.array([routing[task][class_name] for task in run.tasks]), tasks)
            charts.append(Chart(f"routing-{class_name}", f"Routing of {class_name} clips", axes, caption))
    caption = "A new expert is initialized from the earlier expert that best matches its task's fakes."
    charts.append(Chart("parents", "Parents", expert_plots.plot_inheritance_tree(bank.parents, tasks), caption))
    text = "Each task adds one expert, and each clip gets its own mixture of them."
    return [Section("Experts", text, charts), _build_geometry_section(bank, tasks)]


def _build_geometry_section(bank: BankTensors, tasks: Sequence[str]) -> Section:
    points, variance_ratios = expert_plots.compute_pca(bank)
    all_axes = [expert_plots.plot_pca(projections, variance_ratios, tasks) for projections in points]
    all_axes += [expert_plots.plot_overlap(tokens, tasks) for tokens in (bank.experts, bank.residuals)]
    titles = ("PCA of experts", "PCA of residuals", "Overlap of experts", "Overlap of residuals")
    captions = (
        "Dots are the L2-normalized prompt tokens of all layers, and stars are their centroids.",
        f"The same two components. They explain {variance_ratios.sum():.0%} of the variance, so rely on the overlaps.",
        "1 if two experts' tokens span the same subspace, 0 if the subspaces are orthogonal; a mean over layers.",
        "Off-diagonal values near 0 mean that each task was learned in its own subspace.",
    )
    file_stems = ("pca-experts", "pca-residuals", "overlap-experts", "overlap-residuals")
    text = "A residual is an expert minus its parent. An expert without a parent equals its residual."
    return Section("Geometry", text, list(map(Chart, file_stems, titles, all_axes, captions)))
