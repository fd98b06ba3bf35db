"""The published runs are those that the committed protocols specify."""

import numpy as np
import pytest

from benchmarks.convergence import protocol as convergence_protocol
from benchmarks.convergence import results as convergence_results
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study import long_run_protocol, long_runs, protocol, results, stages
from benchmarks.tuning import search
from benchmarks.tuning.results import TUNING_STAGES, Stage
from benchmarks.tuning.trial_runner import Objective
from benchmarks.workloads import WORKLOADS


class ReplayRunner:
    """Returns published runs, after checking that the same runs are requested."""

    optimizers = OPTIMIZERS

    def __init__(self, published, workload):
        self.published = published
        self.objective = Objective("Replay", None, None, None, workload.ranges)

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
    runner = ReplayRunner(published, WORKLOADS[task])
    budget, names = protocol.get_budget(WORKLOADS[task]), protocol.list_optimizers(task)
    replayed = stages.run_task(task, runner, lambda: runner, budget, names)
    assert len(replayed.frame) == len(published.frame)
    assert_selection_is_separate_from_evaluation(published)
    assert_budgets_are_equal(published)


@pytest.mark.parametrize("task", long_run_protocol.WORKLOADS)
def test_long_runs_are_exactly_the_published_ones(task, monkeypatch):
    published = results.load_runs(task)
    timings = published.select(stage=Stage.TIMING)
    monkeypatch.setattr(long_runs, "time_optimizers", lambda *_: timings)
    names = long_run_protocol.list_optimizers(task)

    def make_runner(workload):
        return ReplayRunner(published.select(step_count=workload.steps), workload)

    replayed = long_runs.run_task(task, make_runner, names)
    assert len(replayed.frame) == len(published.frame)
    assert timings.list_optimizers() == names
    assert_selection_is_separate_from_evaluation(published)


def test_recipe_is_the_candidate_with_the_lower_validation_loss():
    def sum_log_losses(name):
        all_runs = map(results.load_runs, long_run_protocol.MAIN_TASKS)
        return sum(runs.compute_selection_cost(name) for runs in all_runs)

    best = min(long_run_protocol.CANDIDATES, key=sum_log_losses)
    assert best == long_run_protocol.RECIPE


@pytest.mark.parametrize("task", convergence_protocol.TARGET_LOSSES)
@pytest.mark.parametrize(
    ("batch_size", "max_steps"), convergence_protocol.MAX_STEPS_BY_BATCH_SIZE.items()
)
def test_convergence_benchmark_requests_exactly_the_published_runs(
    task, batch_size, max_steps
):
    published = convergence_results.load_results()[task].select(batch_size=batch_size)
    replayed = search.tune_and_evaluate(
        ReplayRunner(published, WORKLOADS[task]),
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
