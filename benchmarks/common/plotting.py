"""Creation and saving of figures, in the color-blind-safe palette of Okabe and Ito."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from benchmarks.common.cli import parse_output_directory

BLUE, ORANGE, GREEN = "#0072B2", "#D55E00", "#009E73"
SKY_BLUE, PURPLE = "#56B4E9", "#CC79A7"


def make_figure(
    row_count: int, column_count: int, panel_height: float, share_y: bool = False
) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its panels in row-major order. Heights are in inches."""
    size = 4.2 * column_count, panel_height * row_count
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, sharey=share_y)
    return figure, list(axes.flat)


def parse_figure_path(text: str) -> Path:
    """Returns the figure path that an option names, and creates its directory."""
    path = Path(text if Path(text).suffix else f"{text}.png")
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats or path.is_dir():
        raise argparse.ArgumentTypeError(
            f"got {text}; name a file that ends in one of: {', '.join(formats)}"
        )
    parse_output_directory(str(path.parent))
    return path


def save_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` to `path`, and prints the path."""
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")
