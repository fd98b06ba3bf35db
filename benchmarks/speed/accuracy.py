"""Measures how much each approximate history changes Adam's updates.

The gradients are those of a small transformer that is trained on the LICENSE file.
"""

import functools
import json
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.common import cli, timing
from benchmarks.common.formatting import Rows, format_table, round_significant
from benchmarks.common.paths import RESULTS_DIRECTORY, ROOT
from benchmarks.models import Transformer, compute_output_loss
from benchmarks.optimizers import FIXED_ALPHAS
from benchmarks.speed.step_builders import Carry, apply_update
from fcgd_optax import fcadam, scale_by_fcgd, scale_by_fcgd_ema

GRADIENT_SCALES = (1e-25, 1.0, 1e25)
DEFAULT_MEMORY_SIZE, STEP_COUNT = 10, 300
LONG_MEMORY_SIZES, LONG_STEP_COUNT = (100, 1000), 2000
# All transformations are element-wise, so a subset of the elements is representative.
LONG_ELEMENT_STRIDE = 17
RESULTS_PATH = RESULTS_DIRECTORY / "accuracy.json"


class RoundingErrors(TypedDict):
    """The largest relative error of an update, for each of `GRADIENT_SCALES`."""

    history_dtype: str
    alpha: float
    errors: list[float]


class Distances(TypedDict):
    """Relative distances from the updates of an exact history of `memory_size` lags."""

    memory_size: int
    alpha: float
    ema: float
    other_key: float
    ten_lags: float | None
    no_history: float


class AccuracyResults(NamedTuple):
    """All measurements of this command."""

    rounding_errors: list[RoundingErrors]
    distances: list[Distances]


@functools.cache
def record_gradients(step_count: int) -> list[jax.Array]:
    """Trains the transformer, and returns each leaf's gradients stacked over time."""
    text = jnp.array(np.frombuffer((ROOT / "LICENSE").read_bytes(), np.uint8), int)
    model, tx = Transformer(layers=2, width=48), fcadam(3e-3)

    def compute_loss(params: optax.Params, tokens: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, tokens[:, :-1]))
        return compute_output_loss(logits, tokens[:, 1:])

    def run_step(carry: Carry, offsets: jax.Array) -> tuple[Carry, optax.Updates]:
        tokens = text[offsets[:, None] + jnp.arange(33)]
        grads = jax.grad(compute_loss)(carry[0], tokens)
        return apply_update(tx, carry, grads), grads

    params = jax.jit(model.init)(jax.random.key(0), text[None, :32])
    offsets = np.random.default_rng(0).integers(len(text) - 33, size=(step_count, 16))
    _, grads = jax.lax.scan(run_step, (params, tx.init(params)), jnp.asarray(offsets))
    return jax.tree.leaves(grads)


def compute_rounding_errors(
    history_dtype: str, alpha: float, step_count: int
) -> RoundingErrors:
    """Compares the updates of a low-precision history with those of a float32 one."""
    grads, errors = record_gradients(step_count), []
    for scale in GRADIENT_SCALES:
        expected = _compute_scaled_updates(None, alpha, grads, scale)
        actual = _compute_scaled_updates(history_dtype, alpha, grads, scale)
        differences = jnp.linalg.norm(actual - expected, axis=1)
        relative_errors = differences / jnp.linalg.norm(expected, axis=1)
        errors.append(round_significant(relative_errors.max()))
    return RoundingErrors(history_dtype=history_dtype, alpha=alpha, errors=errors)


@functools.partial(jax.jit, static_argnames="history_dtype")
def _compute_scaled_updates(
    history_dtype: str | None, alpha: float, grads: list[jax.Array], scale: float
) -> jax.Array:
    # Adam's squares would overflow or underflow, so only the history gets `scale`.
    transform = scale_by_fcgd(alpha, history_dtype=history_dtype)
    sums = _scan_updates(transform, optax.tree.scale(scale, grads))
    return _scan_updates(optax.adam(1.0), _concatenate_leaves(sums) / scale)


def compute_distances(alpha: float, memory_size: int, step_count: int) -> Distances:
    """Compares the updates of other histories with those of the exact history."""
    is_long = memory_size > DEFAULT_MEMORY_SIZE
    grads = _concatenate_leaves(record_gradients(step_count))
    if is_long:
        grads = grads[:, ::LONG_ELEMENT_STRIDE]

    def compute_updates(tx: optax.GradientTransformation) -> jax.Array:
        return _scan_updates(optax.chain(tx, optax.adam(1.0)), grads)

    expected = compute_updates(scale_by_fcgd(alpha, memory_size=memory_size))

    def compute_distance(tx: optax.GradientTransformation) -> float:
        difference = optax.tree.norm(compute_updates(tx) - expected)
        return round_significant(difference / optax.tree.norm(expected))

    return Distances(
        memory_size=memory_size,
        alpha=alpha,
        ema=compute_distance(scale_by_fcgd_ema(alpha, memory_size=memory_size)),
        other_key=compute_distance(
            scale_by_fcgd(alpha, key=1, memory_size=memory_size)
        ),
        ten_lags=compute_distance(scale_by_fcgd(alpha)) if is_long else None,
        no_history=compute_distance(optax.identity()),
    )


def _concatenate_leaves(leaves: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


def _scan_updates(
    tx: optax.GradientTransformation, grads: optax.Updates
) -> optax.Updates:
    """Returns the updates for gradients that are stacked over time."""

    def run_step(
        state: optax.OptState, grad: optax.Updates
    ) -> tuple[optax.OptState, optax.Updates]:
        updates, state = tx.update(grad, state)
        return state, updates

    state = tx.init(jax.tree.map(lambda stack: stack[0], grads))
    return jax.lax.scan(run_step, state, grads)[1]


def build_error_table(records: list[RoundingErrors]) -> Rows:
    """Yields the largest error of each `history_dtype`, over steps and scales."""
    for history_dtype in dict.fromkeys(record["history_dtype"] for record in records):
        yield {"`history_dtype`": history_dtype} | {
            f"Relative error at alpha {record['alpha']}": f"{max(record['errors']):.2%}"
            for record in records
            if record["history_dtype"] == history_dtype
        }


def build_distance_table(records: list[Distances]) -> Rows:
    """Yields the distances from each exact history."""
    for record in records:
        distances = {
            "EMA history": record["ema"],
            "exact history with another key": record["other_key"],
            "exact history of 10 lags": record["ten_lags"],
            "no history": record["no_history"],
        }
        yield {"Lags": f"{record['memory_size']:,}", "Alpha": record["alpha"]} | {
            f"Relative distance: {name}": f"{distance:.1%}"
            for name, distance in distances.items()
            if distance is not None
        }


def load_results() -> AccuracyResults:
    """Returns the published measurements."""
    fields = json.loads(RESULTS_PATH.read_bytes())
    return AccuracyResults(fields["rounding_errors"], fields["distances"])


def main(argv: list[str] | None = None) -> None:
    """Prints the rounding errors and the distances."""
    parser = cli.make_parser("speed.accuracy", __doc__)
    cli.add_publish_option(parser)
    args = parser.parse_args(argv)
    errors = [
        compute_rounding_errors(history_dtype, alpha, STEP_COUNT)
        for history_dtype in ("bfloat16", "float8")
        for alpha in FIXED_ALPHAS
    ]
    print(format_table(build_error_table(errors)), end="\n\n")
    step_counts = {DEFAULT_MEMORY_SIZE: STEP_COUNT}
    step_counts |= dict.fromkeys(LONG_MEMORY_SIZES, LONG_STEP_COUNT)
    distances = [
        compute_distances(alpha, memory_size, step_count)
        for memory_size, step_count in step_counts.items()
        for alpha in FIXED_ALPHAS
    ]
    print(format_table(build_distance_table(distances)))
    if args.publish:
        results = AccuracyResults(errors, distances)
        fields = {"machine": timing.describe_machine(), **results._asdict()}
        RESULTS_PATH.write_text(json.dumps(fields, indent=1) + "\n", "utf-8")
        print(f"Published {RESULTS_PATH}. {cli.PUBLISH_NOTICE}")


if __name__ == "__main__":
    main()
