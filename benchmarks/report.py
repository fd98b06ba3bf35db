"""Regenerates the docs' tables and figures from the results, or prints tables."""

import re
from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks.common import cli, plotting
from benchmarks.common.formatting import format_table
from benchmarks.common.paths import ROOT
from benchmarks.convergence import tables as convergence
from benchmarks.speed import tables as speed
from benchmarks.study import long_run_tables
from benchmarks.study import tables as study

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]
TABLES = {
    **speed.TABLES,
    **convergence.TABLES,
    **study.TABLES,
    **long_run_tables.TABLES,
}
FIGURES: dict[str, Callable[[], Figure]] = {
    "final-loss": study.draw_forest_plot,
    "convergence": convergence.draw_figure,
    "long-runs": long_run_tables.draw_figure,
}


def fill_tables(page: str) -> str:
    """Regenerates the text between each `<!-- table: NAME -->` and `<!-- end -->`."""

    def format_block(match: re.Match[str]) -> str:
        table = format_table(TABLES[match[1]]())
        return f"<!-- table: {match[1]} -->\n{table}\n<!-- end -->"

    return re.sub(r"(?s)<!-- table: (\S+) -->.*?<!-- end -->", format_block, page)


def main(argv: list[str] | None = None) -> None:
    """Prints tables if `--print` is given, and otherwise regenerates the docs."""
    parser = cli.make_parser("report", __doc__)
    parser.add_argument(
        "--print",
        dest="table_names",
        nargs="*",
        choices=TABLES,
        metavar="TABLE",
        help="print these tables, or all, and change no file: %(choices)s",
    )
    args = parser.parse_args(argv)
    if args.table_names is not None:
        for name in args.table_names or TABLES:
            print(f"## {name}\n\n{format_table(TABLES[name]())}\n")
        return
    for path in PAGES:
        path.write_text(fill_tables(path.read_text("utf-8")), "utf-8")
    for name, draw_figure in FIGURES.items():
        plotting.save_figure(draw_figure(), ROOT / f"docs/figures/{name}.png")


if __name__ == "__main__":
    main()
