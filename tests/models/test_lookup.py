import jax
import numpy as np
import pytest

from atrpp_jax.models import costs, lookup
from atrpp_jax.models.backbone import Backbone
from tests.builders import VOCABULARY, random_tokens, small_config

INDICES = np.random.RandomState(0).randint(0, 7, (2, 3, 10))
GRADIENTS = np.random.RandomState(1).randn(2, 3, 10, 4).astype(np.float32)


@lookup.gradients_in_order()
def table_gradient(table):
    return jax.grad(lambda table: (lookup.look_up(table, INDICES) * GRADIENTS).sum())(table)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_rows_gradient_is_the_sum_over_the_places_that_read_it(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(lookup, "_scatter", lookup._products)
        monkeypatch.setattr(lookup, "_ROWS_AT_ONCE", 5)  # The last block is partial.
    expected = np.zeros((8, 4))
    np.add.at(expected, INDICES, GRADIENTS)
    np.testing.assert_allclose(table_gradient(np.ones((8, 4), np.float32)), expected, atol=1e-5)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(
    ("read", "at"),
    [
        (lookup.look_up_in_each, np.array([[2, 0, 2], [1, -1, 1]])),
        (lookup.look_up_tokens, np.array([9, 3, 3])),
        (lambda x, at: x[1] * lookup.for_each_token(x[0, 0, at], 3, 10), 5),
    ],
)
def test_training_has_the_values_and_gradients_of_indexing(read, at, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(lookup, "_scatter", lookup._products)

    def value_and_gradient():
        return jax.jit(jax.value_and_grad(lambda x: jax.numpy.sin(read(x, at)).sum()))(GRADIENTS)

    expected = value_and_gradient()
    with lookup.gradients_in_order():
        for found, right in zip(value_and_gradient(), expected, strict=True):
            np.testing.assert_allclose(found, right, atol=1e-5)


def test_the_products_of_a_gpu_do_not_count_as_a_models_flops():
    small, large = (
        costs.count_flops(jax.make_jaxpr(table_gradient)(np.ones((rows, 4), np.float32)).jaxpr)
        for rows in (8, 800)
    )
    assert small == large


def test_a_model_has_forward_derivatives():
    model, tokens = Backbone(small_config("transformer", layers=1), VOCABULARY), random_tokens(1, 5)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    forward = jax.jit(lambda at: jax.jvp(lambda v: model.apply(v, tokens), (at,), (at,)))
    logits, change = forward.lower(variables).out_info
    assert logits.shape == change.shape
