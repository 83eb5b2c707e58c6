"""The style, building blocks and serialization that all plots share."""

import contextlib
import io
import logging
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import matplotlib.style
import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.patches import Rectangle

from rf_prompt_peft.report.names import truncate_label

logger = logging.getLogger(__name__)

DARK_GRAY, GRAY, LIGHT_GRAY, ACCENT = "#1f2933", "#7b8794", "#f0f2f5", "#6b3fa0"
# The first six are the colorblind-safe palette of Okabe and Ito.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", ACCENT, "#8c6d31", GRAY, DARK_GRAY)
# In inches. Each figure has one panel, so that a page fits two side by side, or one on a phone.
_FIGURE_WIDTH, _ROW_HEIGHT = 5.2, 0.17
_MAX_ANNOTATED_COLUMNS = 10
_DEFAULT_FONT = "DejaVu Sans"
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "text.color": DARK_GRAY,
    "axes.labelcolor": DARK_GRAY,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": DARK_GRAY,
    "ytick.labelcolor": DARK_GRAY,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    # The browser renders the text, in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "rf-prompt",
}


@contextlib.contextmanager
def apply_style(label_text: str, is_exported: bool) -> Iterator[None]:
    """Override the user's matplotlib settings in the block, with fonts that cover the characters of `label_text`."""
    fonts, missing_characters = _select_fonts(label_text)
    if missing_characters and is_exported:
        logger.warning(
            "No known font has %s, so the PNG and PDF figures show boxes. Install one, and remove fontlist-* from %s.",
            missing_characters[:10],
            matplotlib.get_cachedir(),
        )
    # Publishers require Type 42, but not every fallback font can be embedded in that format.
    font_settings = {"font.family": fonts, "pdf.fonttype": 42 if fonts == [_DEFAULT_FONT] else 3}
    with matplotlib.style.context(["default", _STYLE | font_settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def create_axes(height: float = 3.4, **settings: Any) -> Axes:
    return Figure(figsize=(_FIGURE_WIDTH, height)).add_subplot(**settings)


def create_row_axes(
    labels: Sequence[str], row_height: float = _ROW_HEIGHT, height: float = 2.6, **kwargs: Any
) -> Axes:
    """Create axes with one row per label, top to bottom. Rows grow, up to one inch each, to fill `height`."""
    axes = create_axes(0.9 + len(labels) * max(row_height, min(1, height / len(labels))), **kwargs)
    axes.set_yticks(range(len(labels)), [truncate_label(label, 32) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def get_colors(count: int) -> list[Any]:
    return list(PALETTE[:count] if count <= len(PALETTE) else colormaps["viridis"](np.linspace(0, 1, count)))


def add_legend(axes: Axes, entries: Sequence[tuple[Artist, str]], column_count: int = 2) -> None:
    """Add a legend below the axes. Explicit entries also keep labels that start with an underscore."""
    figure = cast(Figure, axes.figure)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.19 * math.ceil(len(entries) / column_count))
    handles, labels = zip(*entries, strict=True)
    figure.legend(handles, [truncate_label(label, 30) for label in labels], loc="lower center", ncols=column_count)


def plot_heatmap(
    values: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str] | None = None,
    *,
    max_value: float,
    colormap: str,
    decimals: int = 2,
    mask: np.ndarray | None = None,
    **settings: Any,
) -> Axes:
    """Plot values from 0 to `max_value`. Unlabeled columns are numbered, and cells where `mask` is true are gray."""
    row_count, column_count = values.shape
    mask = np.zeros(values.shape, dtype=bool) if mask is None else mask
    axes = create_row_axes(row_labels, **settings)
    figure, colors = cast(Figure, axes.figure), colormaps[colormap](values / max_value)
    colors[mask] = to_rgba(LIGHT_GRAY)
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0, pad=6)
    if column_labels is None:
        set_numbered_ticks(axes, range(column_count))
    else:
        figure.set_figheight(figure.get_figheight() + 1.2)
        labels, rotation = map(truncate_label, column_labels), 40 if column_count <= _MAX_ANNOTATED_COLUMNS else 90
        axes.set_xticks(range(column_count), labels, rotation=rotation, ha="right", rotation_mode="anchor")
    if column_count > _MAX_ANNOTATED_COLUMNS:
        # A bitmap keeps thousands of cells small. Fewer cells are vector shapes, which PDF viewers do not blur.
        axes.imshow(colors, aspect="auto", interpolation="none")
        figure.colorbar(ScalarMappable(Normalize(0, max_value), colormap), ax=axes, aspect=40)
        return axes
    x_edges, y_edges = np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5
    axes.pcolormesh(x_edges, y_edges, colors, edgecolor="white", lw=0.5)
    font_size = 9 if column_count <= 6 else 7
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            color = "#616e7c" if mask[row, column] else "white" if value > 0.62 * max_value else DARK_GRAY
            axes.text(column, row, f"{value:.{decimals}f}", color=color, size=font_size, ha="center", va="center")
    return axes


def outline_cells(axes: Axes, row: int, column: int, width: int = 1) -> None:
    frame = Rectangle((column - 0.5, row - 0.5), width, 1, fill=False, edgecolor=ACCENT, linewidth=1.6, clip_on=False)
    axes.add_patch(frame)


def set_numbered_ticks(axes: Axes, positions: Sequence[float]) -> None:
    """Number `positions` on the x axis from 1, with at most 12 labels."""
    step = math.ceil(len(positions) / 12)
    axes.set_xticks(positions[step - 1 :: step], map(str, range(step, len(positions) + 1, step)))


def apply_layout(axes: Axes) -> Figure:
    """Run the tight layout once. An engine attached to the figure would draw it twice per output format."""
    figure = cast(Figure, axes.figure)
    bottom = sum(legend.get_window_extent().y1 for legend in figure.legends) / figure.bbox.height
    for text in axes.texts:
        text.set_in_layout(False)
    TightLayoutEngine(pad=0.5, rect=(0, bottom, 1, 1)).execute(figure)
    return figure


def render_inline_svg(figure: Figure) -> str:
    """Return an `<svg>` element without the XML prolog and the group ids, which would repeat within a page."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r'\A.*?(?=<svg)|(?<=<g) id="\w[\w.]*"|(?<=\n) +', "", buffer.getvalue(), flags=re.DOTALL)


def render_image(figure: Figure, image_format: str, creator: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=200, metadata={"Creator": creator, "CreationDate": None})
    return buffer.getvalue()


def _select_fonts(text: str) -> tuple[list[str], str]:
    """Return installed fonts that together cover `text`, and the characters that no font covers."""
    fonts = [_DEFAULT_FONT]
    missing = {character for character in text if not character.isascii() and character.isprintable()}
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: (entry.name != _DEFAULT_FONT, entry.name)):
        if missing and (entry.style, entry.weight) == ("normal", 400) and not entry.name.startswith("Last Resort"):
            # matplotlib's font cache can list fonts that were removed.
            with contextlib.suppress(OSError, RuntimeError):
                font = font_manager.get_font(entry.fname)
                if covered := {character for character in missing if font.get_char_index(ord(character))}:
                    fonts.append(entry.name)
                    missing -= covered
    return list(dict.fromkeys(fonts)), "".join(sorted(missing))
