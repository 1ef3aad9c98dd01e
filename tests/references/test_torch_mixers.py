import random
from functools import partial

import jax
import numpy as np
import pytest
import torch
from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

import atrpp_jax
from atrpp_jax.interventions import cone, general
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.contract import find_breach
from atrpp_jax.models.layers import training_streams
from atrpp_jax.running.resolve.resolution import resolve
from experiments.config_files import find_config, load_config
from experiments.configs import load_ladder
from tests import builders
from tests.references import torch_modules
from tests.test_docs import examples

WIDTH = 12


def translated(make, **options):
    return atrpp_jax.from_torch(make)(ModelConfig(width=WIDTH), **options)


def applying(function):
    return translated(lambda width: torch_modules.Applies(width, function))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Attention", {}),
        ("Attention", {"fused": True, "heads": 3}),
        ("GatedDelta", {}),
        ("LongConvolution", {}),
        ("LinearAttention", {}),
        ("Diagonal", {}),
        ("Cached", {}),
        ("Encoder", {}),
    ],
)
def test_outputs_and_gradients_equal_those_of_pytorch(name, options):
    make = getattr(torch_modules, name)
    mixer, module = translated(make, **options), make(WIDTH, **options)
    x = np.random.RandomState(0).randn(2, 7, WIDTH).astype(np.float32)
    params = jax.jit(mixer.init)(jax.random.key(3), x, None)["params"]

    def as_torch(tree):
        flat = {
            jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree["torch"])
        }
        return {
            key.replace("kernel", "weight"): leaf.T if key.endswith("kernel") else leaf
            for key, leaf in flat.items()
        }

    module.load_state_dict({key: torch.tensor(leaf) for key, leaf in as_torch(params).items()})
    inputs = torch.tensor(x, requires_grad=True)
    outputs = module(inputs, None) if name == "LinearAttention" else module(inputs)
    y = outputs[0] if isinstance(outputs, tuple) else outputs
    y.sin().sum().backward()

    def loss(params, x):
        y = mixer.apply({"params": params}, x, None)[0]
        return jax.numpy.sin(y).sum(), y

    (by_params, by_x), ours = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
    close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    close(ours, y.detach())
    close(by_x, inputs.grad)
    for key, gradient in as_torch(by_params).items():
        close(gradient.conj(), module.get_parameter(key).grad)
    assert find_breach(mixer, 8) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda width: torch.nn.LSTM(width, width, batch_first=True),
        lambda width: Mamba2Mixer(
            Mamba2Config(hidden_size=width, num_heads=2, head_dim=width, n_groups=1, chunk_size=4),
            0,
        ),
    ],
    ids=["LSTM", "Mamba2Mixer"],
)
def test_a_librarys_layer_passes_the_check_as_it_is(make):
    mixer, x = translated(make), np.random.RandomState(0).randn(2, 6, WIDTH).astype(np.float32)
    assert mixer.mistranslation(jax.jit(mixer.init)(jax.random.key(0), x, None), x) is None


def test_training_gets_the_soft_gate_and_evaluation_the_hard_one():
    mixer = translated(torch_modules.Gated)
    x = np.random.RandomState(0).randn(2, 6, WIDTH).astype(np.float32)
    variables = mixer.init(jax.random.key(0), x, None)
    gate = variables["params"]["torch"]["gate"]
    scores = x @ gate["kernel"] + gate["bias"]
    trained = mixer.apply(variables, x, None, rngs=training_streams(jax.random.key(0)))[0]
    np.testing.assert_allclose(trained, (x / (1 + np.exp(-scores))).cumsum(1), atol=1e-5)
    evaluated = mixer.apply(variables, x, None)[0]
    np.testing.assert_allclose(evaluated, (x * (scores > 0)).cumsum(1), atol=1e-5)
    assert mixer.mistranslation(variables, x) is None


@pytest.mark.parametrize(("name", "differs"), [("Gated", True), ("Attention", False)])
def test_the_trainer_is_told_whether_a_module_has_two_modes(name, differs):
    atrpp_jax.register_mixer("translated", atrpp_jax.from_torch(getattr(torch_modules, name)))
    (trial,) = resolve({"model": {"name": "translated"}, "match": "none"})
    assert trial.assembly.model.differs_in_training == differs


def test_what_a_module_computes_on_being_told_to_evaluate_follows_its_weights():
    mixer, x = translated(torch_modules.Folded), np.ones((1, 2, WIDTH), np.float32)
    variables = mixer.init(jax.random.key(5), x, None)
    factors = variables["params"]["torch"]
    y = mixer.apply(variables, x, None)[0]
    np.testing.assert_allclose(y, x @ factors["down"] @ factors["up"], atol=1e-4)


@pytest.mark.parametrize(("name", "kept"), [("Annealed", "steps"), ("ScaledOnce", "something")])
def test_a_module_that_learns_outside_its_parameters_is_refused(name, kept):
    assert f"keeps {kept}" in find_breach(translated(getattr(torch_modules, name)), 8)


def test_a_look_ahead_in_training_alone_is_refused():
    assert "later tokens" in find_breach(translated(torch_modules.Centred), 8)


def test_each_seed_gets_the_modules_own_starting_weights():
    mixer, x = translated(torch_modules.LinearAttention), np.ones((1, 2, WIDTH), np.float32)
    first, again, other = (
        mixer.init(jax.random.key(seed), x, None)["params"]["torch"]["qkv"]["kernel"]
        for seed in (0, 0, 1)
    )
    assert first.shape == (WIDTH, 3 * WIDTH) and (first == again).all() and (first != other).all()
    assert 0.95 < abs(first).max() * WIDTH**0.5 <= 1  # PyTorch draws them uniformly up to there.


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.lgamma(x), "the operation aten.lgamma"),
        (lambda x: x if x.sum() > 0 else -x, "depends on values"),
        (lambda x: x if random.random() > 1e-9 else -x, "random numbers from NumPy or Python"),
        (lambda x: torch.nn.functional.dropout(x, 0.1), "random numbers"),
    ],
)
def test_what_cannot_be_translated_is_named(function, cause):
    with pytest.raises(atrpp_jax.InputError, match=cause):
        jax.eval_shape(
            applying(function).init, jax.random.key(0), np.ones((1, 2, WIDTH), "f"), None
        )


def test_a_random_buffer_is_refused_and_a_function_may_build_a_module_with_a_carry():
    def with_features(width):
        features = torch.randn(width, width)
        return torch_modules.Applies(width, lambda x: x @ features)

    assert "random buffer" in find_breach(translated(with_features), 8)
    assert not translated(lambda width: torch_modules.LinearAttention(width)).replays_inputs


@pytest.mark.parametrize(
    "function",
    [
        torch.abs,
        torch.relu,
        torch.nn.functional.leaky_relu,
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(max=0),
        lambda x: x.clamp(min=torch.zeros(())),
        lambda x: x + 2 * x.detach(),
    ],
)
def test_the_gradient_at_a_kink_is_that_of_pytorch(function):
    mixer, x = applying(function), np.ones((1, 2, WIDTH), np.float32)
    zeros = jax.tree.map(np.zeros_like, mixer.init(jax.random.key(0), x, None))
    assert mixer.mistranslation(zeros, x) is None


def test_a_gradient_that_the_graph_hides_is_caught_and_so_is_a_look_ahead():
    def scaled(x):
        with torch.no_grad():
            scale = x.square()
        return x * scale

    assert "other gradients" in find_breach(applying(scaled), 8)
    assert "not causal" in find_breach(applying(lambda x: x.flip(1)), 8)


@pytest.mark.parametrize("site", ["block_input", "keys"])
def test_both_patchers_agree_on_a_module_without_a_carry(site):
    atrpp_jax.register_mixer("translated", atrpp_jax.from_torch(torch_modules.Attention))
    model, params = builders.random_model.__wrapped__(builders.small_config("translated"))
    time = 24  # Two start positions.
    clean, corrupted = builders.random_tokens(3, time), builders.random_tokens(3, time, seed=1)
    pairs = atrpp_jax.Pairs(clean, corrupted, np.full(3, time - 1), np.arange(3))
    fast, plain = (path.patch_layers(model, params, pairs, site) for path in (cone, general))
    np.testing.assert_allclose(fast.patched, plain.patched, atol=1e-4)
    assert abs(plain.patched - plain.corrupted[:, None, None]).max() > 0.01


def test_a_module_climbs_a_ladder_in_a_sweep_and_gets_a_certificate(tmp_path):
    atrpp_jax.register_mixer("translated", atrpp_jax.from_torch(torch_modules.Attention))
    config = load_ladder.get_config("translated")
    config.task.rung_records = (4, 8)
    config.train.steps, config.signature.pairs, config.eval.examples = 1500, 16, 256
    config.sweep = [{"model.name": "translated", "model.mixers.translated.heads": 4}]
    config.match = "none"
    (row,) = atrpp_jax.run(config, tmp_path).table.query("split == 'test'").itertuples()
    assert (row.status, row.frontier, row.store) == ("complete", 8, "")
    assert row.program.endswith("answer") and "forward(x, carry)" in row.certificate_note


@pytest.mark.parametrize("option", ["heads", "num_heads"])
def test_the_example_in_the_docs_is_sized_to_whole_heads(option, tmp_path):
    (tmp_path / "mine.py").write_text(examples("outside.md")[0].replace("heads", option))
    (trial,) = resolve(load_config(find_config(str(tmp_path / "mine.py"))))
    assert trial.model.name == "my_attention" and trial.model.width == 64
