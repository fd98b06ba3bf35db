"""The reference implementation, in NumPy float64. Axis 0 of each array is time."""

import ml_dtypes
import numpy as np


def compute_weights(alpha, memory_size=10):
    w = [1.0]
    for j in range(1, memory_size + 1):
        w.append((1 - (alpha + 1) / (j + 1)) * w[-1])
    return np.array(w)


def hash_threefry(key, counter):
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on Python integers."""
    modulus = 2**32
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = (counter[0] + keys[0]) % modulus, (counter[1] + keys[1]) % modulus
    for i in range(1, 6):
        for rotation in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            a = (a + b) % modulus
            b = a ^ (b << rotation | b >> 32 - rotation) % modulus
        a, b = (a + keys[i % 3]) % modulus, (b + keys[(i + 1) % 3] + i) % modulus
    return a, b


def compute_masks(step_count, memory_size=10, key=0, perturb=True):
    """Returns the masks that docs/api.md specifies, for a seed or for key data."""
    c = np.ones((step_count, memory_size), bool)
    key = (0, key) if isinstance(key, int) else key
    for t in range(step_count if perturb else 0):
        key = hash_threefry(key, (0, 0x46434744))
        c[t, key[0] % memory_size] = False
    return c


def compute_fractional_sums(grads, alpha, masks):
    """`masks[t, j - 1]` is c_j on step t. `alpha` is a scalar, or one per step."""
    grads = np.asarray(grads).astype(complex if np.iscomplexobj(grads) else float)
    sums = grads.copy()
    for t, alpha_t in enumerate(np.broadcast_to(alpha, len(grads))):
        w = compute_weights(alpha_t, masks.shape[1])
        for j in range(1, min(t, masks.shape[1]) + 1):
            sums[t] += masks[t, j - 1] * w[j] * grads[t - j]
    return sums


def compute_ema_parameters(alpha, memory_size):
    """Returns the unmasked EMAs' rates and coefficients, as docs/method.md defines."""
    if memory_size <= 10:
        w = compute_weights(1 - 1e-9 if alpha == 1 else alpha, memory_size)[1:]
        rate = w.sum() / (np.arange(1, memory_size + 1) @ w)
        return np.array([rate]), compute_weights(alpha, memory_size)[1:].sum()[None]
    ema_count = 1 + len(str(memory_size - 1))
    time_constants = np.geomspace(1.2, (memory_size - 4) / 3, ema_count)
    decays = np.exp(-1 / time_constants).astype(np.float32).astype(float)
    lags = [*np.geomspace(1, memory_size, 24), *memory_size * np.geomspace(1, 4, 8)]
    lags = np.unique(np.round(lags)).astype(int)
    response, zero_alpha_response = (
        compute_weights(a, memory_size).cumsum()[lags.clip(max=memory_size)]
        for a in (alpha, 0)
    )
    basis = (1 - decays ** lags[:, None]) / zero_alpha_response[:, None]
    target = (response - 1) / zero_alpha_response
    # Least squares, with a Lagrange multiplier for the constraint on the gain.
    ones = np.ones((ema_count, 1))
    system = np.block([[basis.T @ basis, ones], [ones.T, np.zeros((1, 1))]])
    solution = np.linalg.solve(system, [*basis.T @ target, response[-1] - 1])
    return 1 - decays, solution[:-1]


def compute_ema_sums(grads, alpha, memory_size=10, perturb=True):
    """Returns the updates of `scale_by_fcgd_ema`, by the documented recursion."""
    grads = np.asarray(grads).astype(complex if np.iscomplexobj(grads) else float)
    alphas = np.broadcast_to(alpha, len(grads)).astype(float)
    parameters = {a: compute_ema_parameters(a, memory_size) for a in set(alphas)}
    mask_mean = 1 - 1 / memory_size if perturb else 1
    m, sums = 0, []
    for g, alpha_t in zip(grads, alphas, strict=True):
        rates, coefficients = parameters[alpha_t]
        sums.append(g + mask_mean * np.sum(coefficients * m, axis=-1))
        m = m + rates * (np.expand_dims(g, -1) - m)
    return np.array(sums)


def apply_sgd(sums, learning_rate, momentum=0.0, nesterov=False):
    trace, updates = 0.0, []
    for d in sums:
        trace = d + momentum * trace
        updates.append(-learning_rate * (d + momentum * trace if nesterov else trace))
    return np.array(updates)


def apply_adam(sums, learning_rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0):
    m, v, updates = 0.0, 0.0, []
    for t, d in enumerate(sums, start=1):
        m = b1 * m + (1 - b1) * d
        v = b2 * v + (1 - b2) * abs(d) ** 2
        root = np.sqrt(v / (1 - b2**t) + eps_root)
        updates.append(-learning_rate * m / (1 - b1**t) / (root + eps))
    return np.array(updates)


def round_to_history_dtype(grads, history_dtype):
    """Returns each step's gradient as a history of `history_dtype` stores it."""
    if history_dtype != "float8":
        return grads.astype(history_dtype or grads.dtype).astype(float)
    max_magnitudes = abs(grads).max(axis=tuple(range(1, grads.ndim)), keepdims=True)
    scales = max_magnitudes / 2**15
    return (grads / scales).astype(np.float16).astype(ml_dtypes.float8_e5m2) * scales


def differentiate(function, x, step_size=1e-6):
    """Returns the central finite difference of `function` at `x`."""
    x = float(x)
    return (function(x + step_size) - function(x - step_size)) / (2 * step_size)
