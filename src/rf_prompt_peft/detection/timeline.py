import os
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from rf_prompt_peft.detection.result import Result


def draw_timeline(result: Result, path: str | os.PathLike[str], threshold: float = 0.0) -> None:
    """Plot the window scores of a recording over time. Windows that were not scored are gaps.

    Args:
        result: A result that has a score.
        path: The image file to write.
        threshold: The decision threshold to draw.
    """
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    starts, ends, scores = zip(*result.windows, strict=True)
    colors = ["#0072b2" if score > threshold else "#d55e00" for score in scores]
    axes.hlines(scores, starts, ends, colors=colors, linewidth=3)
    spans = [(segment.start, segment.end - segment.start) for segment in result.suspect]
    axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), color="#d55e00", alpha=0.15, linewidth=0)
    axes.axhline(threshold, color="grey", linewidth=1)
    axes.set(xlim=(0, result.seconds), xlabel="seconds", ylabel="score (higher means real)")
    name = Path(result.path).name.encode(errors="replace").decode()
    axes.set_title(f"{name}: {result.verdict}, {result.fake_probability:.1%} likely fake", parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=120)
