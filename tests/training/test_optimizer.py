import jax
import numpy as np
import optax

from atrpp_jax.training.optimizer import _muon


def test_muon_on_stacks_gives_each_matrix_the_update_that_optax_gives_it_alone():
    random = np.random.default_rng(0)
    shapes = {"a": (6, 4), "b": (4, 6), "c": (6, 4), "d": (5, 5), "e": (6, 4)}

    def matrices():
        scales = 10.0 ** np.arange(-2, 3)  # A norm taken over a whole stack would show.
        drawn = [
            random.normal(0, scale, shape)
            for scale, shape in zip(scales, shapes.values(), strict=True)
        ]
        return dict(zip(shapes, map(np.float32, drawn), strict=True))

    axes = dict.fromkeys(shapes, optax.contrib.MuonDimensionNumbers())
    ours, theirs = (
        _muon(0.85),
        optax.contrib.scale_by_muon(beta=0.85, weight_dimension_numbers=axes),
    )
    our_state = their_state = theirs.init(matrices())
    for _ in range(3):
        gradients = matrices()
        update, our_state = ours.update(gradients, our_state)
        expected, their_state = theirs.update(gradients, their_state)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4),
            (update, our_state),
            (expected, their_state),
        )
