"""Rendering of runs as one HTML page, and of its plots as image files."""

import logging
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rf_prompt_peft.report import plotting, sections, tables
from rf_prompt_peft.report.names import replace_invalid_characters
from rf_prompt_peft.report.reading import Run

logger = logging.getLogger(__name__)


def render_page(runs: Sequence[Run], marker: str, image_formats: Sequence[str]) -> tuple[str, dict[str, bytes]]:
    """Return the HTML, and each plot in each of `image_formats` by file name. All have `marker` in their metadata."""
    images = {}

    def render_chart(chart: sections.Chart) -> Markup:
        figure = plotting.apply_layout(chart.axes)
        for image_format in image_formats:
            images[f"{chart.file_stem}.{image_format}"] = plotting.render_image(figure, image_format, marker)
        return Markup(plotting.render_inline_svg(figure))

    if warning := sections.describe_dataset_mismatch(runs):
        logger.warning(warning)
    template = Environment(
        loader=PackageLoader(str(__package__), "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else replace_invalid_characters(str(value)),
    ).get_template("page.html")
    label_text = "".join(name for run in runs for name in (run.name, *run.tasks, *run.eer_by_generator))
    with plotting.apply_style(label_text, is_exported=bool(image_formats)):
        body = sections.build_run_sections(runs[0]) if len(runs) == 1 else sections.build_comparison_sections(runs)
        html = template.render(
            runs=runs, warning=warning, sections=body, marker=marker, tables=tables, render_chart=render_chart
        )
    return html, images
