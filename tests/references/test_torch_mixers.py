import linecache
import random
import re
from functools import cache

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

import atrpp_jax
from atrpp_jax.interventions import cone, general
from atrpp_jax.models import auxiliary_losses, costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.contract import find_breach, perturbed
from atrpp_jax.models.layers import training_streams
from atrpp_jax.running.resolve.resolution import resolve
from experiments.config_files import find_config, load_config
from tests import builders
from tests.references import torch_modules
from tests.references.zoo import recurrences, routing
from tests.test_docs import examples

WIDTH = 12
SMALL_TASK = {"name": "recall", "pairs": 3, "num_keys": 4, "num_values": 5, "queries": 2}
TABLE = torch.ones(4, 1)  # It is too short for X.
LOOKUP = atrpp_jax.from_torch(torch_modules.Lookup)  # One class, so that tests share its traces.
X = np.random.RandomState(0).randn(2, 6, WIDTH).astype(np.float32)


def translated(make, **options):
    return atrpp_jax.from_torch(make)(ModelConfig(width=WIDTH), **options)


def applying(function):
    return translated(lambda width: torch_modules.Applies(width, function))


def zeros_for(mixer):
    shapes = jax.eval_shape(mixer.init, jax.random.key(0), X, None)
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)


def problem_with(mixer):
    """What the comparison with PyTorch finds, at random weights."""
    return mixer.mistranslation(perturbed(zeros_for(mixer), np.random.RandomState(0)), X)


def line_in(message):
    """The text of the line that a message names."""
    file, number = re.search(r"\(([^(]+\.py):(\d+)\)", str(message)).groups()
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch_modules.Attention, {"fused": True, "heads": 3}),
        (torch_modules.LinearAttention, {}),
        (torch_modules.Cached, {}),
        (recurrences.InvertedDelta, {}),  # It takes whole chunks alone.
    ],
    ids=["attention", "carry", "cached", "chunked"],
)
def test_a_module_keeps_the_contract_and_equals_pytorch(make, options):
    assert find_breach(translated(make, **options), 10) is None


def test_a_cached_table_is_right_at_every_length_and_the_users_own_is_left_as_it_was():
    table = torch_modules.Table()
    table(2)
    before = [table.angles.clone(), table.sines.clone(), table.ramps[2]]
    mixer = translated(lambda width: torch_modules.Cached(width, table))
    inner = {"kernel": np.eye(WIDTH, dtype="f"), "bias": np.zeros(WIDTH, "f")}
    variables, lengths = {"params": {"torch": {"inner": inner}}}, (5, 1, 6, 3)
    run = jax.jit(lambda x: [mixer.apply(variables, x[:, :time], None)[0] for time in lengths])
    for time, y in zip(lengths, run(X), strict=True):
        steps = np.arange(time)[:, None]
        factors = np.cos(steps) + 2 * np.sin(steps) + steps / 10
        np.testing.assert_allclose(y, (X[:, :time] * factors).cumsum(1), atol=1e-5)
    assert mixer.mistranslation(variables, X) is None
    assert (table.known, list(table.ramps), table.training) == (2, [2], True)
    assert all(map(torch.equal, before, [table.angles, table.sines, table.ramps[2]]))


def test_a_table_that_a_function_remembers_holds_real_numbers_afterwards():
    ramp = cache(lambda time: torch.arange(time)[:, None] / 2)
    zeros_for(applying(lambda x: x * ramp(x.shape[1])))
    assert ramp.cache_info().currsize == 1
    assert ramp(6).flatten().tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_a_module_that_exists_already_is_refused_before_its_weights_are_touched():
    module = torch.nn.Linear(WIDTH, WIDTH)
    with pytest.raises(atrpp_jax.InputError, match="the same parameter weight on every call"):
        zeros_for(translated(lambda width: module))


@pytest.mark.parametrize(("name", "floats"), [("Based", 2 * 13 * 13), ("Retention", None)])
def test_a_modules_own_count_of_its_state_is_read(name, floats):
    atrpp_jax.register_mixer("translated", atrpp_jax.from_torch(getattr(recurrences, name)))
    model = Backbone(builders.small_config("translated"), builders.VOCABULARY)
    assert costs.state_size(model, 6) == floats


def test_modules_are_sized_to_one_state_by_either_method_that_states_it():
    class Stated(torch_modules.Gated):
        def state_floats(self, length):
            return 11 * self.gate.out_features + 1

    atrpp_jax.register_mixer("stated", atrpp_jax.from_torch(Stated))
    atrpp_jax.register_mixer("zoologys", atrpp_jax.from_torch(recurrences.Based))
    config = {"task": SMALL_TASK, "model": {"layers": 1}, "match": "state", "match_target": 13 * 17}
    trials = resolve(config | {"sweep": [{"model.name": "stated"}, {"model.name": "zoologys"}]})
    assert [trial.model.width for trial in trials] == [20, 16]


@pytest.mark.parametrize(("time", "chunk"), [(1, 4), (7, 5)])
def test_a_module_that_needs_whole_chunks_takes_any_length(time, chunk):
    """Whether it pads them itself or not. The reference is the delta rule, token by token."""
    x = np.random.RandomState(time).randn(2, time, WIDTH).astype(np.float32)
    kinds = recurrences.InvertedDelta, torch_modules.PadsItself
    mixers = [translated(kind, chunk_size=chunk) for kind in kinds]
    kernel = np.random.RandomState(0).randn(WIDTH, 3 * WIDTH + 1).astype(np.float32) / 4
    variables = {"params": {"torch": {"project": {"kernel": kernel, "bias": kernel[0]}}}}
    q, k, v, beta = np.split(x @ kernel + kernel[0], WIDTH * np.arange(1, 4), -1)
    k, beta = k / np.linalg.norm(k, axis=-1, keepdims=True), 1 / (1 + np.exp(-beta))
    state, expected = np.zeros((2, WIDTH, WIDTH)), np.zeros(x.shape)
    for t in range(time):
        error = v[:, t] - np.einsum("bk,bkv->bv", k[:, t], state)
        state += np.einsum("bk,bv->bkv", k[:, t], beta[:, t] * error)
        expected[:, t] = np.einsum("bk,bkv->bv", q[:, t], state)
    for y in jax.jit(lambda x: [mixer.apply(variables, x, None)[0] for mixer in mixers])(x):
        np.testing.assert_allclose(y, expected, atol=1e-4)


def test_a_loss_that_a_module_and_its_part_both_keep_counts_once():
    class Outer(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.part = torch.nn.Linear(width, width)

        def forward(self, x):
            self.aux_loss = self.part.aux_loss = self.part.bias.square().sum()
            return self.part(x)

    assert auxiliary_losses.sown_by(translated(Outer)) == (("losses", "aux_loss"),)


def test_a_loss_that_a_module_keeps_is_sown_and_one_that_it_returns_is_refused():
    mixer = translated(routing.MixtureOfMemories)
    assert auxiliary_losses.sown_by(mixer) == (("losses", "aux_loss"),)
    assert problem_with(mixer) is None
    with pytest.raises(atrpp_jax.InputError, match=r"keep it as self\.aux_loss"):
        zeros_for(applying(lambda x: (x, x.mean())))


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
    assert problem_with(translated(make)) is None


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
    (trial,) = resolve({"task": SMALL_TASK, "model": {"name": "translated"}, "match": "none"})
    assert trial.assembly.model.differs_in_training == differs


def test_what_a_module_computes_on_being_told_to_evaluate_follows_its_weights():
    mixer, x = translated(torch_modules.Folded), np.ones((1, 2, WIDTH), np.float32)
    variables = mixer.init(jax.random.key(5), x, None)
    factors = variables["params"]["torch"]
    y = mixer.apply(variables, x, None)[0]
    np.testing.assert_allclose(y, x @ factors["down"] @ factors["up"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "fact", "line"),
    [
        ("Annealed", "keeps steps", "self.steps +="),
        ("CountsEvaluations", "keeps calls['eval']", 'self.calls["eval"] +='),
        ("ScaledOnce", "keeps scale", "self.scale = "),
        ("RunningMean", "keeps mean", "self.mean.lerp_"),
        ("Stretched", "keeps longest", "self.longest = max"),
        ("Renormalised", "keeps gate.weight", "self.gate.weight.data = "),
        ("Features", "random buffer features", "self.features = "),
        ("Centred", "later tokens", "def forward"),
    ],
)
def test_what_pytorch_would_keep_or_see_beside_the_parameters_is_refused(name, fact, line):
    problem = problem_with(translated(getattr(torch_modules, name)))
    assert fact in problem and line in line_in(problem)


def test_a_write_to_a_parameter_is_refused_even_if_it_changes_nothing_yet():
    with pytest.raises(atrpp_jax.InputError, match=r"parameter gate\.weight in place") as refusal:
        problem_with(translated(torch_modules.Clipped))
    assert "clamp_" in line_in(refusal.value)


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
        (lambda x: torch.special.i0(x), "the operation aten.i0"),
        (lambda x: x.clone().i0_().mT.mT, "the operation aten.i0"),
        (lambda x: x if x.sum() > 0 else -x, "depends on values"),
        (lambda x: x / x.max().item(), "depends on values"),
        (lambda x: torch.from_numpy(x.detach().numpy()), "PyTorch does not record"),
        (lambda x: F.dropout(x, 0.1), "random numbers"),
        (lambda x: x.mT.as_strided(x.shape, x.stride()), "as_strided on a slice or a transpose"),
        (lambda x: x + TABLE[torch.arange(x.shape[1])], "past the end of a tensor on 6 tokens"),
        (lambda x: x + F.embedding(torch.arange(x.shape[1]), TABLE), "past the end"),
        (lambda x: x + TABLE.index_select(0, torch.arange(x.shape[1])), "past the end"),
        (lambda x: x + TABLE.gather(0, torch.arange(x.shape[1])[:, None]), "past the end"),
        (lambda x: x - x[x > 0].mean(), "mean across entries that a mask has chosen"),
        (lambda x: x.masked_scatter(x > 0, x[x > 0].cumsum(0)), "cumsum across entries"),
        (lambda x: x.masked_scatter(x > 0, x[x > 0].softmax(0)), "softmax across entries"),
        (lambda x: x.masked_scatter(x > 0, x[x > 0] / x[x > 0].shape[0]), "div across entries"),
    ],
)
def test_what_cannot_be_translated_is_named_with_its_line(function, cause):
    with pytest.raises(atrpp_jax.InputError, match=cause) as refusal:
        zeros_for(applying(function))
    assert cause in line_in(refusal.value) and "\n" not in str(refusal.value)


def test_a_draw_from_python_is_refused():
    with pytest.raises(atrpp_jax.InputError, match="random numbers from NumPy or Python"):
        zeros_for(applying(lambda x: x if random.random() > 1e-9 else -x))


def test_an_error_that_pytorch_raises_too_is_left_as_it_is():
    with pytest.raises(AttributeError, match="misspelt"):
        zeros_for(applying(lambda x: x.misspelt()))


def test_a_random_buffer_is_refused_and_a_function_may_build_a_module_with_a_carry():
    def with_features(width):
        features = torch.randn(width, width)
        return torch_modules.Applies(width, lambda x: x @ features)

    assert "random buffer" in problem_with(translated(with_features))
    assert not translated(lambda width: torch_modules.LinearAttention(width)).replays_inputs


def test_the_gradient_at_a_kink_is_that_of_pytorch():
    kinked = [
        torch.abs,
        torch.relu,
        F.leaky_relu,
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(max=0),
        lambda x: x.clamp(min=torch.zeros(())),
        lambda x: x + 2 * x.detach(),
    ]
    # Each has a channel of its own.
    mixer = applying(lambda x: torch.stack([kinked[n % 7](x[..., n]) for n in range(WIDTH)], -1))
    assert mixer.mistranslation(zeros_for(mixer), X) is None


def test_a_gradient_that_the_graph_hides_is_caught_and_so_is_a_look_ahead():
    def scaled(x):
        with torch.no_grad():
            scale = x.square()
        return x * scale

    problem = find_breach(applying(scaled), 8)
    assert "other gradients" in problem and "x.square()" in line_in(problem)
    assert "not causal" in find_breach(applying(lambda x: x.flip(1)), 8)


@pytest.mark.parametrize("site", ["block_input", "keys"])
def test_both_patchers_agree_on_a_module_without_a_carry(site):
    atrpp_jax.register_mixer("translated", LOOKUP)
    model, params = builders.random_model.__wrapped__(builders.small_config("translated"))
    time = 24  # Two start positions.
    clean, corrupted = builders.random_tokens(3, time), builders.random_tokens(3, time, seed=1)
    pairs = atrpp_jax.Pairs(clean, corrupted, np.full(3, time - 1), np.arange(3))
    fast, plain = (path.patch_layers(model, params, pairs, site) for path in (cone, general))
    np.testing.assert_allclose(fast.patched, plain.patched, atol=1e-4)
    assert abs(plain.patched - plain.corrupted[:, None, None]).max() > 0.01


@pytest.fixture
def chain(tmp_path):
    """The config of the docs' task with a ladder, for one layer of `Lookup`."""
    atrpp_jax.register_mixer("translated", LOOKUP)
    (code,) = (code for code in examples("reference/task_hooks.md") if "class Chain(" in code)
    (tmp_path / "chain.py").write_text(code)
    config = load_config(find_config(str(tmp_path / "chain.py")))
    config.model.update(name="translated", layers=1, canon="", heads=ModelConfig.heads)
    config.train.validation_examples = config.eval.examples = 256
    return config


def test_a_module_climbs_a_ladder_in_a_sweep(chain, tmp_path):
    chain.train.update(steps=4, warmup_steps=1, validate_every=2)
    chain.train.climb_accuracy, chain.signature.pairs = 0.0, 0  # Every validation passes.
    chain.sweep = [{"model.mixers.translated.heads": 2}]
    rungs = atrpp_jax.run(chain, tmp_path / "run").rungs
    assert rungs["level"].tolist() == [1, 2] and rungs["steps"].tolist() == [2, 2]


def test_a_module_learns_a_lookup_and_gets_a_certificate_with_no_store(chain, tmp_path):
    chain.task.hops, chain.signature.pairs = 0, 16
    chain.train.update(steps=300, warmup_steps=10, validate_every=50)
    (row,) = atrpp_jax.run(chain, tmp_path / "run").table.query("split == 'test'").itertuples()
    assert (row.status, row.frontier, row.store) == ("complete", 1, "")
    assert row.program == "key0 answer" and "has a carry of its state" in row.certificate_note


@pytest.mark.parametrize("option", ["heads", "num_heads"])
def test_the_example_in_the_docs_is_sized_to_whole_heads(option, tmp_path):
    (tmp_path / "mine.py").write_text(examples("reference/outside.md")[0].replace("heads", option))
    (trial,) = resolve(load_config(find_config(str(tmp_path / "mine.py"))))
    assert trial.model.name == "my_attention" and trial.model.width == 64
