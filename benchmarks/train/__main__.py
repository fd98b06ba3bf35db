"""Fits an elevation map with the recipe for long runs, and forecasts CO2 with FCGD."""

from benchmarks.common import cli, plotting
from benchmarks.train import elevation, forecast


def main(argv: list[str] | None = None) -> None:
    """Prints both comparisons, and saves their figures."""
    parser = cli.make_parser("train", __doc__)
    parser.add_argument(
        "--plot",
        dest="figure_path",
        type=plotting.parse_figure_path,
        default="outputs/train.png",
        metavar="FILE",
        help="file for the loss curves on CO2; the elevation map's figure has the "
        "suffix -elevation; default: %(default)s",
    )
    path = parser.parse_args(argv).figure_path
    elevation.run_comparison(path.with_stem(f"{path.stem}-elevation"))
    forecast.run_comparison(path)
    print("docs/results.md has the confidence intervals of both comparisons.")


if __name__ == "__main__":
    main()
