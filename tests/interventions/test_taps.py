"""`patch_module` and `Inspector` on any Linen model.

Each model is `head(body(embed(tokens)))`, so the plain answer needs no interception at all.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import At, InputError, Inspector, Pairs, patch_module

TIME = 4  # Several widths below are 4 too, so no shape gives the time axis away.
PAIRS = Pairs(
    clean=np.array([[1, 2, 3, 4], [5, 6, 7, 8]]),
    corrupted=np.array([[1, 7, 3, 4], [0, 6, 2, 8]]),
    position=np.array([3, 2]),
    answer=np.array([5, 1]),
)


class Model(nn.Module):
    make_body: Any
    unpack: Any = lambda output: output  # To [batch, time, width].

    def setup(self):
        self.embed, self.head = nn.Embed(10, 6), nn.Dense(10)
        self.body = self.make_body()

    def __call__(self, tokens):
        return self.after(self.before(tokens))

    def before(self, tokens):
        return self.unpack(self.body(self.embed(tokens)))

    def after(self, x):
        return 5 * self.head(jnp.tanh(x.cumsum(1)))


class Packed(nn.Module):
    pack: Any = lambda y: y

    @nn.compact
    def __call__(self, x):
        return self.pack(nn.Dense(4, name="inner")(x).cumsum(1))


class Child(Packed):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Nested(nn.Module):
    """Two modules of one class, since Flax lets those share a trace under `nn.jit`."""

    wrap: Any

    @nn.compact
    def __call__(self, x):
        wrapped = self.wrap(Packed)
        return wrapped(name="second")(jnp.tanh(wrapped(name="first")(x[..., :4])))


def over_tokens(module):
    return nn.vmap(module, {"params": None}, {"params": False}, in_axes=1, out_axes=1)


def scores(y):
    """`[batch, queries, keys]`, and not symmetric."""
    return y @ jnp.tanh(y + 1).mT


def by_query(weights):
    return weights[..., :1] - 0.5 * weights[..., 1:3]


class Both(NamedTuple):
    penalty: float
    hidden: jax.Array


@dataclasses.dataclass
class Opaque:
    hidden: jax.Array


@dataclasses.dataclass
class Unhashable:
    scales: list

    def __call__(self, x):
        return self.scales[0] * x


def sharded():
    return nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(1), ("model", None)))


MODELS = {
    "partitioned": Model(sharded),
    "carry first": Model(lambda: nn.RNN(nn.GRUCell(4), return_carry=True), lambda pair: pair[1]),
    "calls its parent": Model(lambda: Child()),
    "named tuple": Model(lambda: Packed(lambda y: Both(0.0, y)), lambda both: both.hidden),
    "two arrays": Model(lambda: Packed(lambda y: {"a": y, "b": y**2}), lambda x: x["a"] + x["b"]),
    "time first": Model(lambda: Packed(lambda y: y.swapaxes(0, 1)), lambda y: y.swapaxes(0, 1)),
    "time last": Model(lambda: Packed(lambda y: y.swapaxes(1, 2)), lambda y: y.swapaxes(1, 2)),
    "remat": Model(lambda: nn.remat(Packed)()),
    "jit": Model(lambda: nn.jit(Packed)()),
    "vmap over tokens": Model(lambda: over_tokens(nn.Dense)(4)),
    "time by time": Model(lambda: Packed(scores), by_query),
    "heads by time by time": Model(
        lambda: Packed(lambda y: jnp.stack([scores(y), scores(-y)], 1)),
        lambda weights: by_query(weights[:, 0] - weights[:, 1] / 2),
    ),
    "one length only": Model(lambda: Packed(lambda y: y * jnp.arange(1, TIME + 1)[:, None])),
    "not hashable": Model(Packed, Unhashable([1.0])),
}


EACH_POSITION = [At("body", positions=at) for at in range(TIME)]


def initial(model):
    """Random weights, with nothing compiled."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), PAIRS.clean))
    random = np.random.RandomState(0)

    def draw(like):
        is_bias = len(like.shape) == 1  # Its running sum would saturate the head.
        return (0 if is_bias else 0.35) * random.randn(*like.shape).astype(np.float32)

    return jax.tree.map(draw, shapes)


def plain_patches(model, variables):
    before = jax.jit(lambda tokens: model.apply(variables, tokens, method="before"))
    after = jax.jit(lambda x: jax.nn.log_softmax(model.apply(variables, x, method="after")))
    expected = np.empty((2, TIME))
    for at in range(TIME):
        mixed = np.array(before(PAIRS.corrupted))
        mixed[:, at] = np.asarray(before(PAIRS.clean))[:, at]
        expected[:, at] = np.asarray(after(mixed))[[0, 1], PAIRS.position, PAIRS.answer]
    assert np.ptp(expected, axis=1).min() > 1e-3
    return expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_patch_equals_copying_the_activation_by_hand(name):
    model = MODELS[name]
    variables = initial(model)
    expected = plain_patches(model, variables)  # First, so that a jitted part is traced already.
    result = patch_module(model, variables, PAIRS, "body")
    np.testing.assert_allclose(result.patched, expected, atol=1e-4)
    result = Inspector(model, variables).intervene(PAIRS, EACH_POSITION)
    np.testing.assert_allclose(result.patched, expected, atol=1e-4)


@pytest.mark.parametrize("wrap", [nn.remat, nn.jit, lambda module: nn.jit(nn.remat(module))])
def test_a_module_inside_a_wrapped_one_is_read_and_patched_as_in_the_bare_one(wrap):
    bare, wrapped = Model(lambda: Nested(lambda module: module)), Model(lambda: Nested(wrap))
    variables = initial(bare)
    jax.eval_shape(wrapped.apply, variables, PAIRS.clean[:1])  # A jitted part is traced already.
    weights = variables["params"]
    inner = weights["body"]["first"]["inner"]
    expected = weights["embed"]["embedding"][PAIRS.clean][..., :4] @ inner["kernel"] + inner["bias"]
    inspector = Inspector(wrapped, variables)
    found = inspector.activations(PAIRS.clean, "body/first/inner")
    np.testing.assert_allclose(found, expected, atol=1e-5)

    patches = [At("body/second/inner", positions=at) for at in range(TIME)]
    expected = patch_module(bare, variables, PAIRS, "body/second/inner").patched
    assert np.ptp(expected, axis=1).min() > 1e-3
    by_path = patch_module(wrapped, variables, PAIRS, "body/second/inner")
    for result in (by_path, inspector.intervene(PAIRS, patches)):
        np.testing.assert_allclose(result.patched, expected, atol=1e-5)


@pytest.mark.slow
def test_ablations_and_the_search_reach_inside_remat():
    bare, wrapped = (Inspector(model, initial(model)) for model in (Model(Packed), MODELS["remat"]))
    at, pairs = At("body/inner"), Pairs(*(np.repeat(field, 8, 0) for field in PAIRS))
    results = [model.ablate(PAIRS, at, "mean") for model in (bare, wrapped)]
    np.testing.assert_allclose(*(result.patched for result in results), atol=1e-5)
    assert abs(results[0].patched[:, 0] - results[0].clean).min() > 1e-3
    bases = [model.find_subspace(pairs, at, 1, steps=3).basis for model in (bare, wrapped)]
    np.testing.assert_allclose(*bases, atol=1e-4)


def test_an_edit_between_two_calls_shows():
    settings = SimpleNamespace(scale=1.0)
    model = Model(lambda: Packed(lambda y: settings.scale * y))
    variables = initial(model)
    patch_module(model, variables, PAIRS, "body")
    settings.scale = 2.0
    result = patch_module(model, variables, PAIRS, "body")
    np.testing.assert_allclose(result.patched, plain_patches(model, variables), atol=1e-4)


def test_an_output_that_matters_and_cannot_be_patched_is_named():
    model = Model(MODELS["carry first"].make_body, lambda pair: pair[1] + pair[0][:, None])
    with pytest.warns(UserWarning, match=r"also depends on body's output\[0\]"):
        patch_module(model, initial(model), PAIRS, "body")
    with pytest.warns(UserWarning, match=r"also depends on body's output\[0\]"):
        Inspector(model, initial(model)).intervene(PAIRS, EACH_POSITION)


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x[..., :4] + Packed(lambda y: y.sum(1), name="summary")(x)[:, None]


class Sized(nn.Module):
    """It asks for a layer's shape, which traces that layer but adds nothing to the program."""

    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(4, name="inner")
        y = layer(x)
        return y.reshape(jax.eval_shape(layer.__call__, x).shape)


def test_a_call_that_is_only_traced_does_not_count():
    model = Model(Sized)
    variables = initial(model)
    result = patch_module(model, variables, PAIRS, "body/inner")
    np.testing.assert_allclose(result.patched, plain_patches(model, variables), atol=1e-4)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(6, name="layer")
        return layer(layer(x))


@pytest.mark.parametrize(
    ("model", "path", "message"),
    [
        (Model(Twice), "body/layer", "more than once"),
        (MODELS["carry first"], "body/cell", "in a scan"),
        (Model(lambda: Packed(Opaque), lambda x: x.hidden), "body", "no array that JAX can find"),
        (Model(Pooled), "body/summary", "one axis"),
        (Model(Packed), "bodi", "did you mean 'body'"),
    ],
)
def test_what_cannot_be_patched_is_refused_with_the_reason(model, path, message):
    with pytest.raises(InputError, match=message):
        patch_module(model, initial(model), PAIRS, path)
    with pytest.raises(InputError, match=message):
        Inspector(model, initial(model)).intervene(PAIRS, At(path))


class OwnLookup(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table = self.param("table", nn.initializers.normal(1), (10, 6))
        return {"logits": nn.Dense(10, name="body")(table[tokens]), "hidden": table[tokens]}


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (Model(Packed), {"clean": PAIRS.clean + 2}, "pairs.tokens=10"),
        (OwnLookup(), {"clean": PAIRS.clean + 2}, "pairs.tokens=10"),
        (OwnLookup(), {"corrupted": PAIRS.corrupted - 1}, "pairs.tokens=-1"),
        (OwnLookup(), {"clean": PAIRS.clean / 2}, "give integers"),
        (OwnLookup(), {"position": np.array([0, -1])}, "pairs.position=-1"),
        (OwnLookup(), {"answer": np.array([0, 10])}, "pairs.answer=10"),
        (OwnLookup(), {"clean": [[1, 2], [3]]}, "rows of one length"),
    ],
)
def test_bad_tokens_and_positions_are_refused(model, change, message):
    with pytest.raises(InputError, match=message):
        patch_module(model, initial(model), PAIRS._replace(**change), "body")


def test_positions_given_in_place_of_a_mask_are_refused():
    model = Model(Packed)
    with pytest.raises(InputError, match="masks=2"):
        patch_module(model, initial(model), PAIRS, "body", np.array([[[0, 1, 2, 3]]]))


def test_hidden_states_are_not_taken_for_logits():
    class LastTokenAndHidden(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            hidden = nn.Embed(10, 10, name="body")(tokens)
            return hidden.sum(1), hidden

    model = LastTokenAndHidden()
    with pytest.raises(InputError, match="under the name logits"):
        patch_module(model, initial(model), PAIRS, "body")
