"""Workloads and optimizers from a `--records` file outside the repository."""

import re
import sys

import pandas as pd
import pytest

from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study import __main__ as study
from benchmarks.study import protocol
from benchmarks.study.plugins import load_plugin
from benchmarks.study.registry import BUILT_IN
from benchmarks.study.results import RESULTS_DIRECTORY
from benchmarks.workloads import WORKLOADS
from tests.support.process import ROOT

EXAMPLE = (ROOT / "benchmarks/study/example.py").read_text("utf-8")


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Returns a function that runs the study on a plugin's source."""
    monkeypatch.chdir(tmp_path)

    def run_command(source, options=""):
        (tmp_path / "mine.py").write_text(source, "utf-8")
        study.main(f"--records mine.py --work out {options or '--quick'}".split())

    return run_command


@pytest.mark.integration
def test_example_plugin_is_compared_with_fcadam(run_study, tmp_path, monkeypatch):
    def read_published_files():
        return {path: path.read_bytes() for path in RESULTS_DIRECTORY.iterdir()}

    published = read_published_files()
    monkeypatch.setattr(protocol, "QUICK_STEP_COUNT", 40)  # Enough to lower the loss.
    run_study(EXAMPLE, "--quick --baseline FCAdam")
    (row,) = (tmp_path / "out/verdicts.md").read_text("utf-8").splitlines()[2:]
    assert re.match(r"\| Diabetes +\| Adaptive +\| FCAdam +\| [+-]\d", row)
    assert (tmp_path / "out/verdicts.png").read_bytes().startswith(b"\x89PNG")
    runs = pd.read_csv(tmp_path / "out/diabetes.csv")
    selected = (tmp_path / "out/hyperparameters.md").read_text("utf-8")
    assert re.search(r"FCAdam .*learning_rate=.*b1=.*b2=.*alpha=0\.\d", selected)
    assert re.search(r"Adaptive .*kappa=\d", selected)
    budgets = runs[runs.stage != "sweep"].optimizer.value_counts()
    assert budgets.to_dict() == dict.fromkeys(["Adaptive", "FCAdam"], budgets.max())
    first = runs[runs.optimizer == "Adaptive"][:8]
    assert 0.1 <= first.kappa.min() < 0.2 < 5 < first.kappa.max() <= 10
    evaluation = runs[runs.stage == "evaluation"]
    assert (evaluation.test_loss < evaluation.initial_test_loss).all()
    assert read_published_files() == published


def test_plugin_imports_sibling_modules_and_changes_no_registry(tmp_path):
    (tmp_path / "sibling_example.py").write_text(EXAMPLE, "utf-8")
    (tmp_path / "mine.py").write_text("from sibling_example import *", "utf-8")
    before = dict(WORKLOADS), dict(OPTIMIZERS), list(sys.path)
    with load_plugin(tmp_path / "mine.py") as plugin:
        assert (*plugin.workloads, *plugin.optimizers) == ("diabetes", "Adaptive")
    assert (WORKLOADS, OPTIMIZERS, sys.path) == before


def test_plugin_optimizer_takes_precedence_over_built_in_name(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.replace("Adaptive", "Muon"), "utf-8")
    with load_plugin(tmp_path / "mine.py") as plugin:
        assert "kappa" in BUILT_IN.merge(plugin).optimizers["Muon"].space


KAPPA, MODEL = 'Range(0.1, 10, "log")', "Regressor(), steps"
NNX_MODEL = "__import__('flax.nnx').nnx.Dropout(0.1), steps"
SPLIT = "split_in_order(table[:, :-1], table[:, -1:], 0.6, 0.8)"
FORWARD = "x = nn.Dense(16)(x)"


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        (KAPPA, 'Range(0.1, 10, "decay")', r"space\['kappa'\].*\[0, 1\).*linear"),
        (KAPPA, "Range(0, 10)", r"space\['kappa'\].*above 0"),
        (KAPPA, "Range(10, 0.1)", r"space\['kappa'\].*low below high"),
        (KAPPA, 'Range(1, 2, "exp")', r"space\['kappa'\].*'linear'.*'exp'"),
        (KAPPA, "(0.1, 10)", r"space\['kappa'\].*Range; got \(0.1, 10\)"),
        ('{"kappa":', '{"learning_rate":', r"space.*study sets.*got 'learning_rate'"),
        ('{"kappa":', '{"kapa":', r"\['Adaptive'\].make.*kapa.*by name"),
        ('base="Adam"', 'base="adam"', r"base must.*'Adam'.*got 'adam'"),
        (
            "steps=300",
            "steps=300, ranges={'weight_decy': Range(1, 2)}",
            r"ranges.*'kappa'.*'weight_decay'.*got 'weight_decy'",
        ),
        (
            SPLIT,
            "Data(*[(table[:120, :-1], table[:60, -1:])] * 3)",
            "120 inputs and 60 targets in the train split",
        ),
        (
            SPLIT,
            "Data(*[(table[:, :-1], 2 * (table[:, -1] > 0) - 1)] * 3)",
            "labels from 0 to 0.*got -?1 in the train",
        ),
        (SPLIT, "Data(table, table, table)", "train split must be a pair"),
        (SPLIT, "table", "must return a benchmarks.data.Data"),
        ('"Adaptive":', '"a/b":', r"key of OPTIMIZERS.*slash.*got 'a/b'"),
        ("steps=300", "steps=3e2", r"\['diabetes'\].steps.*int; got 300.0"),
        ("load_data, Reg", "load_data(), Reg", r"\.dataset.*function"),
        ("nn.Dense(1)", "nn.Dense(2)", r"\.model or \.loss failed.*\(88, 2\)"),
        ("steps=300", "steps=300, loss=lambda *_: -1.0", r"\.loss.*positive.*-1.0"),
        (EXAMPLE, "records = {}", "Define WORKLOADS or OPTIMIZERS"),
        (MODEL, "Regressor, steps", r"model must be an instance.*got.*Regressor"),
        (MODEL, NNX_MODEL, r"model must be.*model_interface.Model.*got.*nnx"),
        (MODEL, "nn.Dropout(0.1), steps", r"model failed.*collection 'params'"),
        ("train: bool)", "mask, train: bool)", r"model failed.*missing.*'mask'"),
        ("deterministic=not train", "", r"model failed.*deterministic"),
        (FORWARD, f"self.sow('losses', 'x', x); {FORWARD}", "training mode.*structure"),
    ],
    ids=lambda text: text[:25],
)
def test_invalid_plugin_is_rejected_before_training(
    old, new, pattern, run_study, capsys
):
    assert EXAMPLE.count(old) == 1
    with pytest.raises(SystemExit):
        run_study(EXAMPLE.replace(old, new))
    assert re.search(pattern, capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ("--publish", "--publish.*--records"),
        ("--trials 1", "--trials must be at least 2; got 1"),
        ("--baseline fcadam", "--baseline must.*'FCAdam'.*got 'fcadam'"),
        ("--optimizers Other", "--optimizers must.*'Adaptive'.*got 'Other'"),
        ("--tasks other", "--tasks must.*'diabetes'.*got 'other'"),
        ("--optimizers Adam", "itself.*--baseline"),
    ],
)
def test_invalid_selection_is_rejected(options, pattern, run_study, capsys):
    with pytest.raises(SystemExit):
        run_study(EXAMPLE, options)
    assert re.search(pattern, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (7, 0, "np.nan", "nan in row 7 of train.x"),
        (300, -1, "np.inf", "inf in row 35 of validation.y"),
        (441, 3, "1e300", "1e+300 in row 88 of test.x"),
    ],
)
def test_nonfinite_data_is_rejected_before_training(
    row, column, value, message, run_study, capsys, tmp_path
):
    line = "    return split_in_order("
    edit = f"    table = table.astype(float)\n    table[{row}, {column}] = {value}\n"
    with pytest.raises(SystemExit):
        run_study(EXAMPLE.replace(line, edit + line))
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("output.pkl"))


SEPARABLE_PLUGIN = """
import flax.linen as nn
import numpy as np
from benchmarks.data import Data
from benchmarks.workloads import Workload

labels = np.arange(8) % 2
pair = (100.0 * labels[:, None] - 50).tolist(), labels
model = nn.Dense(2, kernel_init=nn.initializers.zeros)
WORKLOADS = {"co2": Workload("Separable", lambda: Data(pair, pair, pair), model, 5)}
"""


def test_negative_label_is_rejected(run_study, capsys):
    with pytest.raises(SystemExit):
        run_study(SEPARABLE_PLUGIN.replace("(), labels", "(), 2 * labels - 1"))
    assert re.search("from 0 to 1.*2 logits; got -1", capsys.readouterr().err)


@pytest.mark.integration
def test_study_of_only_a_workload_with_zero_loss(
    run_study, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(
        protocol, "BUDGET", protocol.BUDGET._replace(max_expansion_count=0)
    )
    run_study(SEPARABLE_PLUGIN, "--trials 6 --baseline FCAdam")
    output = capsys.readouterr().out
    runs = pd.read_csv(tmp_path / "out/co2.csv")
    assert output.startswith(f"Starting {len(runs)} training runs")
    assert runs[runs.stage == "search"].optimizer.value_counts().tolist() == [6, 6]
    assert re.search(r"Separable +\| Adam +\| FCAdam +(\| undefined +){4}", output)
    assert "test loss is 0 or less" in output
    assert "nan" not in output
