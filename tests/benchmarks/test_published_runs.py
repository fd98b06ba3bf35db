"""The published runs are those that the committed protocols specify."""

import numpy as np
import pytest

from benchmarks.convergence import protocol as convergence_protocol
from benchmarks.convergence import results as convergence_results
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study import comparisons, protocol, results, stages
from benchmarks.tuning import search
from benchmarks.tuning.results import TUNING_STAGES, Stage
from benchmarks.tuning.trial_runner import Objective
from benchmarks.workloads import WORKLOADS


class ReplayRunner:
    """Returns published runs, after checking that the same runs are requested."""

    optimizers = OPTIMIZERS

    def __init__(self, published, task):
        self.published = published
        self.objective = Objective(task, None, None, None, WORKLOADS[task].ranges)

    def run_trials(self, stage, name, trials, seeds, **static_options):
        runs = self.published.select(stage=stage, optimizer=name)
        runs = runs.exclude("trial", set(runs.frame.trial) - set(trials))
        assert list(zip(runs.frame.trial, runs.frame.seed, strict=True)) == [
            (trial, seed) for trial in trials for seed in seeds
        ]
        actual = runs.frame.drop_duplicates("trial")
        for key in next(iter(trials.values())):
            expected = [values[key] for values in trials.values()]
            np.testing.assert_allclose(actual[key], expected, rtol=1e-6)
        return runs


def get_study_budget(task):
    return protocol.REFINED_BUDGET if WORKLOADS[task].refined else protocol.BUDGET


def assert_selection_is_separate_from_evaluation(runs):
    frame = runs.frame
    is_selection = frame.stage.isin(TUNING_STAGES)
    assert frame[is_selection][runs.schema.evaluation_cost.column].isna().all()
    assert not set(frame[is_selection].seed) & set(frame[~is_selection].seed)


def assert_budgets_are_equal(runs):
    stages = [Stage.SEARCH, Stage.DISCARDED, Stage.SELECTION, Stage.EVALUATION]
    run_counts = runs.frame[runs.frame.stage.isin(stages)].optimizer.value_counts()
    assert run_counts.nunique() == 1


@pytest.mark.parametrize("task", WORKLOADS)
def test_study_requests_exactly_the_published_runs(task):
    published = results.load_results()[task]
    runner = ReplayRunner(published, task)
    replayed = [
        stages.run_all_stages(
            runner,
            lambda: runner,
            base,
            get_study_budget(task),
            evaluate_transfer=task not in protocol.PILOT_TASKS,
        )
        for base in WORKLOADS[task].bases
    ]
    assert sum(len(runs.frame) for runs in replayed) == len(published.frame)
    assert_selection_is_separate_from_evaluation(published)
    assert_budgets_are_equal(published)


@pytest.mark.parametrize("task", protocol.LONG_HISTORY_TASKS)
def test_long_history_study_requests_exactly_the_published_runs(task):
    published = results.load_runs(results.LONG_HISTORY).select(task=task)
    replayed = stages.run_long_history(
        ReplayRunner(published, task), results.load_runs(task), get_study_budget(task)
    )
    assert len(replayed.frame) == len(published.frame)
    merged = comparisons.merge_long_history_runs()[task]
    assert_selection_is_separate_from_evaluation(merged)
    assert_budgets_are_equal(merged)


@pytest.mark.parametrize("task", convergence_protocol.TARGET_LOSSES)
@pytest.mark.parametrize(
    ("batch_size", "max_steps"), convergence_protocol.MAX_STEPS_BY_BATCH_SIZE.items()
)
def test_convergence_benchmark_requests_exactly_the_published_runs(
    task, batch_size, max_steps
):
    published = convergence_results.load_results()[task].select(batch_size=batch_size)
    replayed = search.tune_and_evaluate(
        ReplayRunner(published, task),
        convergence_protocol.list_optimizers(batch_size),
        convergence_protocol.BUDGET,
    )
    assert len(replayed.frame) == len(published.frame)
    assert set(published.frame.max_steps.dropna()) == {max_steps}
    assert_selection_is_separate_from_evaluation(published)
    assert_budgets_are_equal(published)


def test_published_transfer_runs_preserve_weight_decay_per_step():
    frame = results.load_results()["addition"].select(stage=Stage.TRANSFER).frame
    decay_per_step = (frame.learning_rate * frame.weight_decay).tolist()
    assert decay_per_step == pytest.approx([decay_per_step[0]] * len(frame), 1e-5)
    assert decay_per_step[0] > 0
