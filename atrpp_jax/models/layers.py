"""Small pieces that the backbone and the mixers share."""

from __future__ import annotations

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.lookup import for_each_token, look_up_in_each

Positions = Int[Array, "batch outputs"] | None

# A model is in training mode exactly when it is given this stream of random numbers.
TRAINING = "training"
_FLAX_DROPOUT = "dropout"  # The stream that `nn.Dropout` draws from.
STREAMS = (TRAINING, _FLAX_DROPOUT)

# Attention weights are sown in this collection, if it is mutable.
MAPS = "attention_maps"

# What the published recurrent layers add to a mean square, before they divide by its root.
PUBLISHED_EPSILON = 1e-5

# Small first writes leave the embeddings readable in every block, which speeds up learning.
_OUTPUT_SCALE = 0.3


class Site(nn.Module):
    """Names an activation, so that it can be patched. It returns its input as it is.

    The activation needs an axis over the batch and one over the tokens, in any place. Call each
    site once, outside any `scan`. Adding one to a trained mixer leaves its trials as they are.

    Attributes:
      name: What `model.patch` and `signature.sites` call it.
      head_axis: The axis over heads, if it has one. Each head can then be patched alone.

    >>> Site(name="keys", head_axis=2).apply({}, jnp.ones((1, 5, 2, 8))).shape
    (1, 5, 2, 8)
    """

    head_axis: int | None = None

    def __call__(self, x: Array) -> Array:
        return x


class Linear(nn.Module):
    """A dense layer that multiplies all tokens as one matrix, whose gradient is faster on CPUs."""

    features: int
    use_bias: bool = False
    scale: float = 1.0
    tied: int = 0  # The first this many outputs start equal to the next as many.
    start: Callable[[Array, tuple[int, int]], Array] | None = None  # In place of the backbone's.

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        start = self.start or self._initial_kernel
        kernel = self.param("kernel", start, (x.shape[-1], self.features))
        y = x.reshape(-1, x.shape[-1]).astype(kernel.dtype) @ kernel
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.reshape(*x.shape[:-1], self.features)

    @nn.nowrap
    def _initial_kernel(self, key: Array, shape: tuple[int, int]) -> Array:
        kernel = nn.initializers.normal(self._deviation(inputs=shape[0]))(key, shape)
        if not self.tied:
            return kernel
        return kernel.at[:, : self.tied].set(kernel[:, self.tied : 2 * self.tied])

    @nn.nowrap
    def _deviation(self, inputs: int) -> float:
        config = _enclosing_config(self)
        if config is None or config.weight_scale is None:
            return self.scale / inputs**0.5
        if self.name == "output":  # GPT-2 shrinks these by the count of writes to the stream.
            return config.weight_scale / (2 * config.layers) ** 0.5
        return config.weight_scale * self.scale


def _enclosing_config(module: object) -> ModelConfig | None:
    """That of the nearest module around this one that has any."""
    if not isinstance(module, nn.Module):
        return None
    config = getattr(module, "config", None)
    return config if isinstance(config, ModelConfig) else _enclosing_config(module.parent)


def low_rank(
    name: str,
    x: Float[Array, "*batch inputs"],
    rank: int,
    features: int,
    use_bias: bool = False,
    between: Callable[[Array], Array] = lambda x: x,
    scale: float = 1.0,
) -> Float[Array, "*batch features"]:
    """Two layers, `NAME_down` and `NAME_up`, with `rank` channels between them."""
    narrow = between(Linear(rank, name=f"{name}_down")(x))
    return Linear(features, use_bias, scale, name=f"{name}_up")(narrow)


def output_projection(width: int) -> Linear:
    """The layer that writes to the residual stream."""
    return Linear(width, scale=_OUTPUT_SCALE, name="output")


def normalise(config: ModelConfig, name: str, x: Array, epsilon: float = 1e-6) -> Array:
    """RMS normalisation of the last axis with a learned scale, unless `model.norm` is off."""
    return nn.RMSNorm(epsilon, name=name)(x) if config.norm else x


def unit_length(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    """Each vector over its length, in float32: rounding could leave a key longer than 1."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def training_streams(key: Array) -> dict[str, Array]:
    """The `rngs` that put a model in training mode."""
    return {TRAINING: key, _FLAX_DROPOUT: jax.random.fold_in(key, 1)}


def dropout(module: nn.Module, x: Array, rate: float) -> Array:
    """In training, zeroes that share of the entries and scales up the rest."""
    if not rate or not module.has_rng(TRAINING):
        return x
    kept = jax.random.bernoulli(module.make_rng(TRAINING), 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)


def initial_step_bias(count: int, smallest: float, largest: float) -> Float[Array, " count"]:
    """Biases whose softplus spreads an SSM's step sizes evenly on a log scale."""
    return jnp.log(jnp.expm1(jnp.geomspace(smallest, largest, count)))


def random_step_bias(key: Array, shape: tuple[int, ...]) -> Array:
    """As the published SSMs start: its softplus is log-uniform from 0.001 to 0.1."""
    steps = jnp.exp(jax.random.uniform(key, shape, minval=jnp.log(0.001), maxval=jnp.log(0.1)))
    return jnp.log(jnp.expm1(steps))


def random_log_rate(key: Array, shape: tuple[int, ...], least: float = 1) -> Array:
    """The rates of decay start uniform up to 16: from 1 in Mamba-2, from 0 in Gated DeltaNet."""
    least = max(least, 1e-6)  # A draw of exactly 0 has no logarithm.
    return jnp.log(jax.random.uniform(key, shape, minval=least, maxval=16))


def slow_log_rate(key: Array, shape: tuple[int, ...]) -> Array:
    """Rates from 0.05 to 1, at which a short document stays in the state from the start."""
    return jnp.log(jax.random.uniform(key, shape, minval=0.05, maxval=1))


def _positive_taps(key: Array, shape: tuple[int, int]) -> Array:
    """Mostly positive, so that a token can be recognised at any of the offsets."""
    return (0.8 + 0.5 * jax.random.normal(key, shape)) / shape[0] ** 0.5


def uniform_weights(key: Array, shape: tuple[int, int]) -> Array:
    """Within one over the root of the inputs, as PyTorch starts a convolution."""
    return jax.random.uniform(key, shape, minval=-1, maxval=1) / shape[0] ** 0.5


class CausalConvolution(nn.Module):
    """Mixes each channel over its last `width` tokens. The last tap is the current token."""

    width: int
    use_bias: bool = False
    initial_taps: Callable[[Array, tuple[int, int]], Array] = _positive_taps

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time channels"],
        tail: Float[Array, "batch width-1 channels"] | None,
    ) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch width-1 channels"]]:
        batch, time, channels = x.shape
        taps = self.param("taps", self.initial_taps, (self.width, channels))
        if tail is None:
            tail = jnp.zeros((batch, self.width - 1, channels), x.dtype)
        history = jnp.concatenate([tail, x], 1)
        y = history[:, :time] * for_each_token(taps[0], batch, time)
        for tap in range(1, self.width):
            y += history[:, tap : tap + time] * for_each_token(taps[tap], batch, time)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (channels,))
        return y.astype(x.dtype), history[:, time:]


def short_convolution(
    x: Float[Array, "batch time channels"],
    tail: Array | None,
    width: int,
    *,
    tuned: bool,
    use_bias: bool = False,
) -> tuple[Float[Array, "batch time channels"], Array]:
    """A mixer's one `CausalConvolution`, with the site `convolution_output` on what it gives.

    Its taps start as the published layers' do, or if `tuned` mostly positive.
    """
    taps = _positive_taps if tuned else uniform_weights
    mixed, tail = CausalConvolution(width, use_bias, taps, name="convolution")(x, tail)
    return Site(name="convolution_output")(mixed), tail


def at_positions(
    x: Float[Array, "batch time ..."], positions: Positions
) -> Float[Array, "batch outputs ..."]:
    """Each row's entries at its own positions. None keeps them all."""
    return x if positions is None else look_up_in_each(x, positions)


def split_heads(
    x: Float[Array, "batch time width"], heads: int
) -> Float[Array, "batch heads time size"]:
    """Cuts the channels into equal parts, one for each head."""
    return rearrange(x, "batch time (heads size) -> batch heads time size", heads=heads)


def merge_heads(x: Float[Array, "batch heads time size"]) -> Float[Array, "batch time width"]:
    """Joins the heads' outputs. Call it once in a mixer: it makes the site `heads`."""
    x = rearrange(x, "batch heads time size -> batch time heads size")
    x = Site(name="heads", head_axis=2)(x)
    return rearrange(x, "batch time heads size -> batch time (heads size)")


def head_site(name: str, x: Float[Array, "batch heads time ..."]) -> Array:
    """A `Site` on an activation as `split_heads` gives it."""
    return Site(name=name, head_axis=1)(x)


def time_first(x: Float[Array, "batch time ..."]) -> Float[Array, "time batch ..."]:
    """As `jax.lax.scan` takes its inputs."""
    return rearrange(x, "batch time ... -> time batch ...")


def batch_first(x: Float[Array, "time batch ..."]) -> Float[Array, "batch time ..."]:
    """Undoes `time_first`, for the outputs of a scan."""
    return rearrange(x, "time batch ... -> batch time ...")
