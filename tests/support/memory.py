"""Memory use of states and of compiled steps."""

import jax
import optax


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure_temporary_bytes(tx, params, use_scan=False, batch_size=None):
    """Returns the temporary memory of a donated step, per element of a vmap batch."""

    def run_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def run_scan(params, state, grads):
        # The gradient is `params`, as for a quadratic, so it changes on each step.
        def run_iteration(carry, _):
            return run_step(*carry, grads=carry[0]), None

        return jax.lax.scan(run_iteration, (params, state), length=5)[0]

    def add_batch_axis(leaf):
        return jax.ShapeDtypeStruct((batch_size, *leaf.shape), leaf.dtype)

    function = run_scan if use_scan else run_step
    args = params, jax.eval_shape(tx.init, params), params
    if batch_size:
        function, args = jax.vmap(function), jax.tree.map(add_batch_axis, args)
    compiled = jax.jit(function, donate_argnums=(0, 1)).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (batch_size or 1)
