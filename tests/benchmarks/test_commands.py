"""The commands' argument validation, `benchmarks.train` and `benchmarks.report`."""

import re

import numpy as np
import pytest

from benchmarks import report
from benchmarks.common import plotting
from benchmarks.convergence import __main__ as convergence
from benchmarks.study import __main__ as study
from benchmarks.train import __main__ as train
from benchmarks.train import elevation, forecast


@pytest.mark.integration
def test_train_command_runs_both_comparisons(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(forecast, "SEEDS", forecast.SEEDS[:3])
    monkeypatch.setattr(forecast, "TARGET_LOSS", 0.7)
    monkeypatch.setattr(forecast, "PLOTTED_STEP_COUNT", 20)
    monkeypatch.setattr(forecast, "WORKLOAD", forecast.WORKLOAD._replace(steps=80))
    monkeypatch.setattr(elevation, "SEEDS", elevation.SEEDS[:2])
    train.main(["--plot", str(tmp_path / "curves")])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split("|")[1:-1] for line in lines if re.match(r"\|.*=", line)]
    (adam_loss, recipe_loss, long_adam_loss), rows = (
        (float(x[-1]) for x in rows[:3]),
        rows[3:],
    )
    assert max(recipe_loss, long_adam_loss) < adam_loss < 0.04
    assert [int(row[-1]) for row in rows] == [0, 44, 4, 48, 8, 52]
    for name, hyperparameters, median, minimum, maximum, _ in rows:
        assert "learning_rate" in hyperparameters
        assert 0 < int(minimum) < int(median) < int(maximum.split()[-1]), name
    for name in ("curves.png", "curves-elevation.png"):
        assert f"Saved {tmp_path / name}" in lines
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_train_plot_contains_every_curve(monkeypatch):
    figures = []
    monkeypatch.setattr(plotting, "save_figure", lambda x, path: figures.append(x))
    losses = np.geomspace([2, 1], [0.5, 0.01], 51).T
    forecast.plot_losses([forecast.Result("SGD", {}, losses)] * 6, None)
    for ax in figures[0].axes:
        low, high = ax.get_ylim()
        assert low < 0.01 < 2 < high


@pytest.mark.parametrize(
    ("command", "arguments", "pattern"),
    [
        (study, "--tasks etth1 --etth1 none.csv", "Cannot read none.csv.*--etth1"),
        (study, "--tasks shakespeare --shakespeare file", "altered.*--shakespeare"),
        (study, "--quick --work file", "--work.*file.*another directory"),
        (study, "--quick --publish", "--publish.*not allowed"),
        (convergence, "--etth1 none.csv", "Cannot read none.csv.*--etth1"),
        (convergence, "--quick --publish", "--publish.*not allowed"),
        (convergence, "--quick --optimizers SGD", "--optimizers.*omit --quick"),
        (convergence, "--optimizers Muon", "--optimizers.*Muon.*Nesterov"),
        (train, "--plot p.xyz", "--plot.*p.xyz.*png"),
        (train, "--plot file/p.png", "--plot.*file.*another directory"),
        (report, "--print bogus", "--print.*bogus.*verdicts"),
    ],
)
def test_command_rejects_invalid_arguments(
    command, arguments, pattern, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("date,OT\n")
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert re.search(pattern, capsys.readouterr().err, re.DOTALL)


def test_documented_tables_match_committed_results():
    pages = [path.read_text("utf-8") for path in report.PAGES]
    assert [report.fill_tables(page) for page in pages] == pages


@pytest.mark.integration
def test_every_table_can_be_printed(capsys):
    report.main(["--print"])
    _, *printed = capsys.readouterr().out.split("## ")
    assert [text.split()[0] for text in printed] == list(report.TABLES)
    assert all(text.count("\n|") > 2 for text in printed)


@pytest.mark.parametrize("name", report.FIGURES)
def test_each_figure_is_drawn_from_the_committed_results(name):
    assert all(ax.has_data() for ax in report.FIGURES[name]().axes)
