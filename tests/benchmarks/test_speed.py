"""The speed benchmarks: memory limits, saved results, tables and compiler checks."""

import functools
import itertools
import json
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from benchmarks import h100
from benchmarks.common import timing
from benchmarks.common.memory import count_bytes, count_state_bytes
from benchmarks.common.paths import RESULTS_DIRECTORY
from benchmarks.naive import scale_by_naive_fcgd
from benchmarks.speed import __main__ as speed
from benchmarks.speed import accuracy, configs, measure, results, tables
from benchmarks.speed.cases import (
    Case,
    build_cases,
    make_gpt2_leaves,
    make_small_leaves,
)
from benchmarks.speed.configs import ADAM, FCADAM, NAIVE_FCADAM, OptimizerConfig
from benchmarks.speed.step_builders import Problem
from tests import reference
from tests.support.arrays import STEP_COUNT, make_abstract_array, sample_normal
from tests.support.assertions import assert_close
from tests.support.masks import extract_masks, make_impulses
from tests.support.process import run_python
from tests.support.runners import run_with_scan


@pytest.fixture
def run_quick_case(monkeypatch):
    """Returns a function that measures a given case as `--quick` does."""

    def run_case(case, **options):
        monkeypatch.setattr(measure, "build_cases", lambda quick: {"case": case})
        return measure.run_case("case", quick=True, **options)

    return run_case


def test_gpt2_has_its_published_parameter_count():
    assert sum(leaf.size for leaf in make_gpt2_leaves()) == 124_439_808


def test_every_case_fits_default_allocation_of_16_gb_gpu(monkeypatch):
    # Many cases share a tree and an optimizer, and tracing each pair once is faster.
    monkeypatch.setattr(OptimizerConfig, "make", functools.cache(OptimizerConfig.make))
    cases = []
    for case in build_cases(quick=False).values():
        if case.is_sequential:
            cases += [case._replace(optimizers=(x,)) for x in configs.ADAM_VARIANTS]
        elif len(jax.tree.leaves(case.problem.shapes)) < 500:  # The others are tiny.
            cases.append(case)
    assert max(map(measure.estimate_required_bytes, cases)) < 11e9


def test_quick_cases_cover_every_case_and_optimizer():
    def get_optimizers(cases):
        return {config for case in cases.values() for config in case.optimizers}

    quick_cases, cases = build_cases(quick=True), build_cases(quick=False)
    assert list(quick_cases) == list(cases)
    assert get_optimizers(quick_cases) == get_optimizers(cases)


@pytest.mark.parametrize(
    "name", ["conv net", "transformer, MultiSteps", "8 matrices, vmap of scan"]
)
def test_memory_estimate_bounds_compiled_memory(name):
    measurements = results.load_results()[0].cases[name].measurements
    case = build_cases(quick=False)[name]
    live_bytes, transient_bytes = measure.PROBE_BYTES, []
    for config, measurement in measurements.items():
        # Without donation, the outputs duplicate the inputs only while that step runs.
        params = case.problem.shapes
        carry_bytes = count_bytes(params) + count_state_bytes(config.make(), params)
        output_bytes = 0 if config.is_donated else case.state_count * carry_bytes
        transient_bytes.append(measurement.memory.temporary_bytes + output_bytes)
        live_bytes += measurement.memory.peak_bytes - transient_bytes[-1]
    live_bytes += max(transient_bytes)
    estimate = measure.estimate_required_bytes(case)
    assert live_bytes < estimate < 2 * live_bytes


def test_out_of_memory_case_is_skipped(run_quick_case):
    def allocate_too_much(config, problem):
        return jnp.zeros((2**25, 2**25)).block_until_ready()

    with pytest.raises(measure.CaseSkippedError, match="ran out of memory"):
        run_quick_case(Case(Problem(make_small_leaves(1)), allocate_too_much))


def test_sequential_case_omits_optimizers_that_do_not_fit(run_quick_case, capsys):
    problem = Problem([make_abstract_array(10_000)])
    case = Case(problem, optimizers=(ADAM, NAIVE_FCADAM, FCADAM), is_sequential=True)
    limit_bytes = measure.PROBE_BYTES + 17 * count_bytes(problem.shapes)
    result = run_quick_case(case, memory_limit_gb=limit_bytes / 1e9)
    assert list(result.measurements) == [ADAM, FCADAM]
    assert "Skipped Naive FCAdam: it may require" in capsys.readouterr().out
    with pytest.raises(measure.CaseSkippedError, match="the limit is 0.10 GB"):
        run_quick_case(case, memory_limit_gb=0.1)


@pytest.mark.parametrize(
    ("memory_stats", "expected"), [(None, None), ({}, None), ({"bytes_limit": 7}, 7)]
)
def test_gpu_memory_limit_is_optional(memory_stats, expected, monkeypatch):
    gpu = SimpleNamespace(memory_stats=lambda: memory_stats)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [gpu])
    assert measure.get_available_bytes() == expected


def test_case_runs_without_memory_limit_or_gpu_events(run_quick_case, monkeypatch):
    monkeypatch.setattr(measure, "get_available_bytes", lambda: None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    case = Case(Problem(make_small_leaves(1)), optimizers=(ADAM,))
    measurement = run_quick_case(case).measurements[ADAM]
    assert measurement.wall_seconds[0] > 0
    if jax.devices()[0].platform == "cpu":
        assert measurement.device_seconds is None


def test_gpu_time_is_the_union_of_stream_events_on_the_busiest_gpu():
    def format_line(name, *intervals_ns):
        events = " ".join(
            f"events {{ offset_ps: {1000 * start} duration_ps: {1000 * duration} }}"
            for start, duration in intervals_ns
        )
        return f'lines {{ name: "{name}" {events} }}'

    profile = jax.profiler.ProfileData.from_text_proto(f"""
        planes {{ name: "/host:CPU" {format_line("Stream #1", (0, 900))} }}
        planes {{
          name: "/device:GPU:0"
          {format_line("Stream #1(Compute)", (0, 30), (100, 10))}
          {format_line("Stream #2(MemcpyD2D)", (5, 5), (20, 20))}
          {format_line("XLA Modules", (0, 110))}
        }}
        planes {{ name: "/device:GPU:1" {format_line("Stream #1", (0, 45))} }}
    """)
    assert timing.compute_busy_seconds(profile) == pytest.approx(50e-9)


def test_case_table_reports_gpu_time_beside_wall_time():
    measurement = results.Measurement(
        [4e-3, 4e-3], 1.0, results.MemoryUsage(0, 16 * 10**8), 1.4e-3
    )
    case = results.CaseResult(4 * 10**8, [2.8e12, 2.8e12], {ADAM: measurement})
    (row,) = tables.build_case_table(case)
    assert (row["Wall time (ms)"], row["Wall time ÷ lower bound"]) == ("4", "4.00")
    assert (row["GPU time (ms)"], row["GPU time ÷ lower bound"]) == ("1.4", "1.40")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (ADAM, 3 + 2 * 3),
        (ADAM._replace(flatten="small"), 3 + 3),
        (ADAM._replace(flatten="all"), 3),
        (OptimizerConfig("SGD", custom_mask=True), 3 + 4),
    ],
)
def test_config_options_determine_the_state_array_count(config, expected):
    params = [*make_small_leaves(3), make_abstract_array(configs.SMALL_LEAF_SIZE)]
    state = jax.eval_shape(config.make().init, params)
    assert len(jax.tree.leaves(state)) == expected


def test_published_results_are_saved_unchanged(tmp_path):
    for run in results.load_results():
        path = results.save_run(run, tmp_path)
        published_path = RESULTS_DIRECTORY / "speed" / path.name
        assert path.read_bytes() == published_path.read_bytes()


@pytest.mark.integration
def test_each_case_is_saved_or_skipped_and_nothing_is_published(tmp_path):
    def read_published_files():
        return {path: path.read_bytes() for path in RESULTS_DIRECTORY.glob("speed/*")}

    published_files = read_published_files()
    (tmp_path / "quick").mkdir()
    earlier_cases = {"earlier case": results.CaseResult(0, [], {})}
    earlier_run = results.Run(timing.describe_machine(), earlier_cases)
    path = results.save_run(earlier_run, tmp_path / "quick")
    output = run_python(
        *["-m", "benchmarks.speed", "--quick", "--work", tmp_path, "--memory=0.54"],
        *["--against", "HEAD", "--only", "LSTM, vmap of scan", "500 leaves"],
    )
    assert "Skipped LSTM, vmap of scan: it may require 0.54 GB" in output
    assert "| FCAdam, at HEAD" in output
    assert "Wall time ÷ that at HEAD" in output
    assert list(tmp_path.rglob("*.json")) == [path]
    saved = json.loads(path.read_bytes())
    assert list(saved["cases"]) == ["earlier case", "500 leaves"]
    assert saved["machine"]["hardware"] in output
    assert read_published_files() == published_files


def test_speedup_table_omits_gpu_cases_that_dispatch_limits():
    gpu_rows = [
        x for x in tables.build_naive_speedup_table() if "NVIDIA" in x["Device"]
    ]
    ratios = [float(x["Time ÷ lower bound"]) for x in gpu_rows]
    assert 1 <= min(ratios) <= max(ratios) < 1.5


@pytest.mark.parametrize("naive_seconds", [(3, 9), (9, 3)])
def test_speedup_is_over_the_faster_naive_implementation(naive_seconds):
    optimizers = FCADAM, *configs.NAIVE_BASELINES[FCADAM]
    measurements = {
        config: results.Measurement([seconds], 1.0, results.MemoryUsage(0, 1000))
        for config, seconds in zip(optimizers, (1, *naive_seconds), strict=True)
    }
    row, *_ = tables.build_case_table(results.CaseResult(4, [1e9], measurements))
    assert row["Speedup over naive"] == "3.00"
    assert row["Wall time ÷ lower bound"] == "n/a"  # The step fits in a cache.


def test_bandwidth_probe_uses_the_devices_of_its_case():
    for device_count, expected in (1, 1), (2, jax.device_count()):
        probe = measure._build_probe(Case(None, device_count=device_count), 1024)
        assert len(probe.carry.sharding.device_set) == expected


def test_tables_list_each_device_separately(tmp_path, monkeypatch):
    cpu_run = results.load_results()[0]
    cpu_rows = [x for x in tables.build_step_time_table() if "cores" in x["Device"]]
    other_run = results.Run(
        cpu_run.machine | {"hardware": "Other/80GB", "fcgd_optax": "9.9"},
        {"GPT-2": cpu_run.cases["transformer"]},
    )
    assert len({results.save_run(run, tmp_path) for run in (cpu_run, other_run)}) == 2
    monkeypatch.setattr(results, "load_results", lambda: [cpu_run, other_run])
    *rows, new_row = tables.build_step_time_table()
    assert rows == cpu_rows
    assert new_row["Device"] == "Other/80GB (version 9.9)"


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("--publish --quick", "--quick.*not allowed.*--publish"),
        ("--quick --only GPT", "--only.*GPT.*choose from.*transformer"),
        ("--quick --against nonexistent", "--against.*nonexistent.*git revision"),
        ("--memory 0", "--memory.*0.*gigabytes"),
    ],
)
def test_command_rejects_invalid_arguments(
    arguments, pattern, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        speed.parse_arguments(arguments.split())
    assert re.search(pattern, capsys.readouterr().err.splitlines()[-1])


def test_h100_limits_accept_published_programs_and_reject_a_buffer_copy():
    programs = dict(h100.load_results())
    assert not list(h100.find_limit_violations(programs))
    program = h100.Program(FCADAM)
    programs[program] = programs[program]._replace(buffer_copy_count=1)
    (message,) = h100.find_limit_violations(programs)
    assert message.startswith("Expected buffer_copy_count <= 0; got 1")


def test_h100_pairwise_subset_covers_every_pair_of_options():
    def get_pairs(programs):
        return {
            pair
            for program in programs
            for pair in itertools.combinations(program._asdict().items(), 2)
        }

    subset = h100.select_pairwise(h100.CHECKED_PROGRAMS)
    assert len(subset) < len(h100.CHECKED_PROGRAMS)
    assert get_pairs(subset) == get_pairs(h100.CHECKED_PROGRAMS)
    assert {program._replace(optimizer=ADAM) for program in subset} <= set(subset)


def test_naive_implementation_matches_reference():
    tx, grads = scale_by_naive_fcgd(0.5), sample_normal(STEP_COUNT, 3)
    masks = extract_masks(run_with_scan(tx, make_impulses(STEP_COUNT))[0])
    assert (masks[10:].sum(axis=1) == 9).all()
    assert_close(
        run_with_scan(tx, grads)[0],
        reference.compute_fractional_sums(grads, 0.5, masks),
    )


@pytest.mark.integration
@pytest.mark.parametrize(("alpha", "limit"), [(0.9, 0.005), (0.1, 0.04)])
def test_float8_error_on_transformer_gradients(alpha, limit):
    record = accuracy.compute_rounding_errors("float8", alpha, step_count=40)
    assert max(record["errors"]) < limit


@pytest.mark.integration
def test_ema_is_closer_to_exact_run_than_run_with_another_key():
    distances = accuracy.compute_distances(0.5, memory_size=10, step_count=40)
    assert 0 < distances["ema"] < distances["other_key"] < distances["no_history"]
