"""The table of an objective's runs: its columns, queries and storage."""

import dataclasses
import enum
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from benchmarks.optimizers import Hyperparameters

# Any column that is neither one of these nor a measurement holds a hyperparameter.
METADATA_COLUMNS = (
    "stage",
    "optimizer",
    "trial",
    "seed",
    "step_count",
    "batch_size",
    "machine",
)


class Stage(enum.StrEnum):
    """The purpose of a run. The values are those in the CSV files."""

    SWEEP = enum.auto()
    SEARCH = enum.auto()
    SELECTION = enum.auto()
    DISCARDED = enum.auto()
    EVALUATION = enum.auto()
    # Only the study of final loss has these stages.
    ABLATION = enum.auto()
    TRANSFER = enum.auto()
    CONFIRMATION = enum.auto()
    TIMING = enum.auto()


# These stages select hyperparameters, so they must not record an evaluation cost.
TUNING_STAGES = (Stage.SWEEP, Stage.SEARCH, Stage.SELECTION, Stage.DISCARDED)


class Cost(NamedTuple):
    """The columns of a cost and of its cap, which replaces a larger or NaN cost."""

    column: str
    cap_column: str | None = None


class Schema(NamedTuple):
    """The measurements of an objective.

    Attributes:
        selection_cost: The cost that selects hyperparameters.
        evaluation_cost: The cost that compares optimizers.
        extra_columns: Other measurements that evaluation runs record.
    """

    selection_cost: Cost
    evaluation_cost: Cost
    extra_columns: tuple[str, ...] = ()

    def get_columns(self, stage: Stage = Stage.EVALUATION) -> list[str]:
        """Returns the columns of the measurements that runs in `stage` record."""
        columns = [*self.selection_cost]
        if stage not in TUNING_STAGES:
            columns += [*self.evaluation_cost, *self.extra_columns]
        return [column for column in columns if column]


@dataclasses.dataclass(frozen=True)
class Runs:
    """A table with one row per run."""

    frame: pd.DataFrame
    schema: Schema

    def select(self, **values: object) -> "Runs":
        """Returns the runs that have the given value in each named column."""
        frame = self.frame
        for column, value in values.items():
            frame = frame[frame[column] == value]
        return Runs(frame, self.schema)

    def exclude(self, column: str, values: Iterable[object]) -> "Runs":
        """Returns the runs that have none of `values` in `column`."""
        return Runs(self.frame[~self.frame[column].isin(list(values))], self.schema)

    def remove_optimizers(self, names: Iterable[str]) -> "Runs":
        """Returns the runs of all other optimizers, and the sweeps, which all share."""
        is_removed = self.frame.optimizer.isin(list(names))
        return Runs(
            self.frame[~is_removed | (self.frame.stage == Stage.SWEEP)], self.schema
        )

    def assign(self, **values: object) -> "Runs":
        """Returns the runs with each named column set to a constant."""
        return Runs(self.frame.assign(**values), self.schema)

    def list_optimizers(self) -> list[str]:
        """Returns the names of the optimizers, in order of appearance."""
        return list(self.frame.optimizer.unique())

    def get_log_costs(self, cost: Cost) -> pd.DataFrame:
        """Returns the logarithms of the capped costs, as seeds by trials.

        A cost of 0 or less counts as the smallest positive float32, so it ranks first.
        """
        values = self.frame[cost.column]
        if cost.cap_column:
            values = np.fmin(values, self.frame[cost.cap_column])
        frame = self.frame.assign(
            log_cost=np.log(np.maximum(values, np.finfo("float32").tiny))
        )
        return frame.pivot(index="seed", columns="trial", values="log_cost")

    def count_censored(self) -> int:
        """Returns the number of runs whose evaluation cost is censored at its cap."""
        column, cap_column = self.schema.evaluation_cost
        cap = self.frame[cap_column] if cap_column else np.inf
        return int((~(self.frame[column] < cap)).sum())

    def has_nonpositive_cost(self) -> bool:
        """Returns whether any evaluation cost is 0 or less, so that it has no ratio."""
        return bool((self.frame[self.schema.evaluation_cost.column] <= 0).any())

    def compute_mean_cost(self) -> float:
        """Returns the geometric mean of the capped evaluation costs."""
        log_costs = self.get_log_costs(self.schema.evaluation_cost)
        return float(np.exp(log_costs.mean(axis=None)))

    def rank_trials(self) -> list[str]:
        """Returns the trials, from the lowest mean selection cost to the highest."""
        means = self.get_log_costs(self.schema.selection_cost).mean()
        return list(means.sort_values(kind="stable").index)

    def get_hyperparameters(self, trial: str) -> Hyperparameters:
        """Returns the hyperparameters of `trial`."""
        row = self.select(trial=trial).frame.iloc[0]
        other_columns = [*METADATA_COLUMNS, *self.schema.get_columns()]
        return row.drop(other_columns, errors="ignore").dropna().to_dict()

    def get_best_trial(self, optimizer: str) -> str:
        """Returns the trial that the selection stage selected for `optimizer`."""
        return self.select(stage=Stage.SELECTION, optimizer=optimizer).rank_trials()[0]

    def compute_selection_cost(self, optimizer: str) -> float:
        """Returns the mean log selection cost of the best trial of `optimizer`."""
        finalist_runs = self.select(stage=Stage.SELECTION, optimizer=optimizer)
        return finalist_runs.get_log_costs(self.schema.selection_cost).mean().min()

    def get_best_hyperparameters(self, optimizer: str) -> Hyperparameters:
        """Returns the hyperparameters of the best trial of `optimizer`."""
        finalist_runs = self.select(stage=Stage.SELECTION, optimizer=optimizer)
        return finalist_runs.get_hyperparameters(self.get_best_trial(optimizer))

    def select_evaluation_runs(self, optimizer: str) -> "Runs":
        """Returns the runs of the best trial of `optimizer` on the evaluation seeds."""
        trial = self.get_best_trial(optimizer)
        return self.select(stage=Stage.EVALUATION, optimizer=optimizer, trial=trial)


def concatenate_runs(tables: Iterable[Runs]) -> Runs:
    """Concatenates one or more tables that have the same schema."""
    tables = list(tables)
    frame = pd.concat([runs.frame for runs in tables], ignore_index=True)
    return Runs(frame, tables[0].schema)


def save_frame(frame: pd.DataFrame, path: Path) -> None:
    """Writes a CSV file, in which `machine` is blank where it repeats the row above."""
    machines = frame.machine.where(frame.machine != frame.machine.shift())
    frame.drop(columns="machine").assign(machine=machines).to_csv(path, index=False)


def save_task(frame: pd.DataFrame, task: str, directories: Iterable[Path]) -> None:
    """Writes `<task>.csv` in each of `directories`, and prints each path."""
    for directory in directories:
        save_frame(frame, path := directory / f"{task}.csv")
        tqdm.write(f"Saved {path}")


def load_frame(path: Path) -> pd.DataFrame:
    """Reads a file that `save_frame` wrote."""
    frame = pd.read_csv(path, dtype={"trial": str, "machine": str})
    return frame.assign(machine=frame.machine.ffill())
