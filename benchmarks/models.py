"""The Linen models that are trained, and their losses."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.data import Split

type Network = Callable[[jax.Array], jax.Array]
VISCOSITY = 0.1 / jnp.pi


class Forecaster(nn.Module):
    """An LSTM that reads a window and predicts one row of the same series."""

    width: int = 16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        states = nn.RNN(nn.OptimizedLSTMCell(self.width))(x)
        return nn.Dense(x.shape[-1])(jnp.asarray(states)[:, -1])


class ConvNet(nn.Module):
    """3x3 convolutions of stride 2, then a linear layer over ten classes."""

    widths: tuple[int, ...] = (8, 16)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.relu(nn.Conv(width, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class MLP(nn.Module):
    """Dense layers, of which the last is linear."""

    widths: tuple[int, ...]
    activation: Network = nn.relu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class Transformer(nn.Module):
    """A causal pre-norm transformer that predicts each next token."""

    layers: int = 6
    width: int = 384
    vocabulary: int = 256
    heads: int = 6
    embed_positions: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        if self.embed_positions:
            context = tokens.shape[-1]
            x += nn.Embed(context, self.width)(jnp.arange(context))[None]
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(num_heads=self.heads)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def compute_output_loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the cross-entropy for integer targets, else the mean squared error."""
    if jnp.issubdtype(targets.dtype, jnp.integer):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets).mean()
    return optax.squared_error(outputs, targets).mean()


def compute_supervised_loss(network: Network, split: Split) -> jax.Array:
    """Returns the loss of a network's outputs against the targets."""
    return compute_output_loss(network(jnp.asarray(split.x)), jnp.asarray(split.y))


def compute_burgers_loss(network: Network, split: Split) -> jax.Array:
    """Returns the mean squared residual of Burgers' equation and its conditions.

    u_t + u u_x = VISCOSITY u_xx,   u(0, x) = y,   u(t, -1) = u(t, 1) = 0
    """

    def u(t: jax.Array, x: jax.Array) -> jax.Array:
        return network(jnp.stack([t, x], axis=1))[:, 0]

    def differentiate(f: Network) -> Network:
        return lambda point: jax.jvp(f, (point,), (jnp.ones_like(point),))[1]

    t, x = split.x.T
    u_t, u_x = differentiate(lambda t: u(t, x)), differentiate(lambda x: u(t, x))
    residual = u_t(t) + u(t, x) * u_x(x) - VISCOSITY * differentiate(u_x)(x)
    return jnp.mean(residual**2 + (u(0 * t, x) - split.y) ** 2 + u(t, jnp.sign(x)) ** 2)
