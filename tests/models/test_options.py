"""A mixer's own options, and its say in how its parameters are trained."""

import copy
import dataclasses
import pickle
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import SHARED, InputError, Mixer, default_config, option, register_mixer, sweep
from atrpp_jax.models import behaviour, costs
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.settings import parse
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.optimizer import make_optimizer
from experiments.flag_values import with_flags

pytestmark = pytest.mark.slow


class Leaky(Mixer):
    leak: float = option(0.5, minimum=0, maximum=1)
    gated: bool = True
    form: Literal["sum", "mean"] = "sum"
    rank: int | None = None
    sizes: tuple[int, ...] = (1,)
    tag: str = "a"
    heads: int = 3
    state_size: int = option(SHARED, minimum=1)
    activation: object = nn.relu
    untyped = 1

    def check_options(self):
        if self.rank == self.state_size:
            raise InputError(f"rank={self.rank}: use another than the state's size")

    @nn.compact
    def __call__(self, x, carry):
        y = nn.Dense(self.state_size)(self.leak * x)
        return nn.Dense(x.shape[-1])(nn.silu(y) if self.gated else y), None


@pytest.fixture(autouse=True)
def registered():
    register_mixer("leaky", Leaky)


def trials(overrides):
    return resolve(with_overrides(default_config("recall"), {"model.name": "leaky", **overrides}))


def mixers(overrides):
    (trial,) = trials(overrides)
    return trial.assembly.model.mixers


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("leaky.leek", 0.9, r"model.mixers.leaky.leek=0.9: unknown field.*did you mean 'leak'"),
        ("leeky.leak", 0.9, r"model.mixers.leeky=.*no such mixer.*did you mean 'leaky'"),
        ("leaky", 0.9, "model.mixers.leaky=0.9: this is a group of fields"),
        ("leaky.leak", 2, "model.mixers.leaky.leak=2.0: past the limit; use at most 1"),
        ("leaky.leak", "much", "model.mixers.leaky.leak='much': give a finite number"),
        ("leaky.gated", 1, "give True or False"),
        ("leaky.form", "meen", "did you mean 'mean'"),
        ("leaky.sizes", (1, 2.5), "give a whole number"),
        ("leaky.activation", "gelu", "unknown field"),
        ("leaky.untyped", 2, "give it a plain type in the class"),
        ("leaky.rank", 16, "model.mixers.leaky.rank=16: use another"),
        ("mamba2.state_size", 0, "model.mixers.mamba2.state_size=0: use at least 1"),
        ("lstm.heads", 2, "model.mixers.lstm.heads=2: unknown field"),
    ],
)
def test_a_wrong_name_type_or_range_gets_one_line(field, value, message):
    with pytest.raises(InputError, match=message) as caught:
        trials({f"model.mixers.{field}": value})
    assert "\n" not in str(caught.value)


def test_a_misfit_names_the_field_that_gave_the_value():
    with pytest.raises(InputError, match=r"^model\.heads=5"):
        trials({"model.name": "mamba2", "model.heads": 5})
    with pytest.raises(InputError, match=r"^model\.mixers\.mamba2\.heads=5"):
        trials({"model.name": "mamba2", "model.mixers.mamba2.heads": 5})
    with pytest.warns(UserWarning, match="since model.mixers.based.heads is set"):
        assert resolve({"model": {"name": "based", "heads": 5, "mixers": {"based": {"heads": 2}}}})


def test_each_mixer_of_a_hybrid_has_its_own_and_the_rest_take_the_shared_field():
    mamba2, attention, leaky, _ = mixers(
        {
            "model.name": "mamba2+transformer+leaky",
            "model.heads": 8,
            "model.state_size": 6,
            "model.mixers": {"mamba2": {"heads": 2, "state_size": 5}, "leaky": {"leak": 1}},
        }
    )
    assert (mamba2.heads, mamba2.state_size, attention.heads) == (2, 5, 8)
    assert (leaky.leak, leaky.state_size, leaky.config.heads) == (1.0, 6, 8)
    assert leaky.heads == 3  # Its own default, as before there were options.


OTHER_VALUES = {
    "heads": 2,
    "state_size": 5,
    "conv_width": 2,
    "expand": 2,
    "feature_size": 3,
    "radius": 2,
    "chunk_size": 4,
    "rope_base": 10.0,
    "alibi_slope": 0.5,
    "hard_attention": "evaluation",
    **dict.fromkeys(("recency_bias", "log_length_scaling", "negative_eigenvalues"), True),
}


@pytest.mark.parametrize("name", [name for name in SHIPPED if mixer_options(SHIPPED[name])])
def test_a_shipped_mixer_reads_its_own_options_and_not_the_shared_fields(name):
    def program(model):
        traced = jax.make_jaxpr(model.apply)({"params": costs.parameter_shapes(model)}, tokens)
        return str(traced), model.differs_in_training, costs.activations_per_token(model, 99)

    tokens = np.zeros((1, 9), np.int32)
    fields = [field for field in mixer_options(SHIPPED[name]) if hasattr(ModelConfig, field)]
    values = {field: OTHER_VALUES[field] for field in fields}
    tuned = {"tuned": True} if name in ("based", "gla") else {}  # For their convolution.
    plain = {"name": name, "layers": 1, "mlp_ratio": 0}
    # Resolving also refuses each option that changes nothing.
    (trial,) = trials({"model": {**plain, "mixers": {name: values | tuned}}})
    own = trial.assembly.model
    shared = parse(ModelConfig, {**plain, **values, "mixers": {name: tuned}}, "model")
    assert program(own) == program(own.clone(config=checked_model(shared)))


def test_an_option_is_part_of_the_identity_unless_it_changes_nothing():
    def identity(overrides):
        return trials(overrides)[0].identity

    assert identity({"model.mixers.leaky.leak": 0.9}) != identity({})
    assert identity({"model.mixers.leaky": {"leak": 0.5, "state_size": 16}}) == identity({})
    with pytest.warns(UserWarning, match="does not use mamba2"):
        assert resolve({"model": {"mixers": {"mamba2": {"state_size": 4}}}}) == resolve({})


def test_a_sweep_over_an_option_that_the_code_ignores_is_named():
    def said(field, values):
        swept = trials({"sweep": sweep.values(f"model.mixers.leaky.{field}", values)})
        return " ".join(caution for found in cautions(swept).values() for caution in found)

    assert "model.mixers.leaky.form at 'sum', 'mean'" in said("form", ("sum", "mean"))
    assert "model.mixers.leaky.tag='b' changes nothing" in said("tag", ("b",))
    assert not said("leak", (0.5, 0.9))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_options_can_be_set_before_the_mixer_is_registered_and_survive_a_copy(duplicate):
    config = duplicate(default_config("recall"))
    config.model.name = "later"
    config.model.mixers.later.leak = 0.9
    register_mixer("later", Leaky)
    assert config.model.mixers.later.gated is True
    (trial,) = resolve(duplicate(config))
    assert trial.assembly.model.mixers[0].leak == 0.9


def test_flags_are_read_by_the_type_of_their_option():
    texts = {"tag": "1,2", "sizes": "1,2", "gated": "false", "rank": "None", "leak": "1e-1"}
    flags = {f"model.mixers.leaky.{name}": text for name, text in texts.items()}
    (trial,) = resolve(with_flags(default_config("recall"), {**flags, "model.name": "leaky"}))
    assert trial.model.mixers["leaky"] == {
        "leak": 0.1,
        "gated": False,
        "sizes": (1, 2),
        "tag": "1,2",
    }


def test_matching_keeps_a_width_that_every_mixers_heads_divide():
    entry = {"model.name": "mamba2+transformer", "model.mixers.mamba2.heads": 3}
    (trial,) = resolve({"match": "parameters", "sweep": [entry]})
    assert trial.model.width % 12 == 0 and trial.model.width > 12


def with_matrices(muon=None, decay=None):
    class Matrices(Mixer):
        use_muon: ClassVar = muon or {}
        use_weight_decay: ClassVar = decay or {}

        @nn.compact
        def __call__(self, x, carry):
            width = x.shape[-1]
            matrix = self.param("A", nn.initializers.ones, (width, width))
            return nn.Dense(width, name="out")(x @ matrix), None

    register_mixer("matrices", Matrices)
    return trials({"model.name": "matrices", "model.layers": 1, "model.width": 12})[0]


@pytest.mark.parametrize(
    ("muon", "decay", "expected_muon", "expected_decay"),
    [
        ({}, {}, {"kernel"}, {"kernel"}),
        ({"A": True}, {"A": True}, {"A", "kernel"}, {"A", "kernel"}),
        ({"*": False, "A": True}, {"out/*": False}, {"A"}, set()),
    ],
)
def test_the_updates_follow_the_rule_and_its_overrides(muon, decay, expected_muon, expected_decay):
    model = with_matrices(muon, decay).assembly.model
    ones = jax.tree.map(jnp.ones_like, costs.parameter_shapes(model))
    random = np.random.RandomState(0)

    def sizes_of_updates(gradients, weight_decay):
        config = TrainConfig(
            learning_rate=1, warmup_steps=0, clip_norm=0, weight_decay=weight_decay
        )
        optimizer = make_optimizer(config, model)
        updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(ones), ones)
        mixer = updates["blocks_0"]["mixer"]
        return {"A": abs(mixer["A"]), **jax.tree.map(abs, mixer["out"])}

    # Adam's first update is the gradient's sign, and Muon's is not.
    noise = jax.tree.map(lambda x: random.randn(*x.shape).astype(np.float32), ones)
    sizes = sizes_of_updates(noise, weight_decay=0)
    assert {name for name in sizes if not np.allclose(sizes[name], 1, atol=0.01)} == expected_muon
    sizes = sizes_of_updates(jax.tree.map(jnp.zeros_like, ones), weight_decay=0.25)
    assert {name for name in sizes if np.allclose(sizes[name], 0.25)} == expected_decay


@pytest.mark.parametrize(
    ("muon", "message"),
    [
        ({"B": True}, "matrices.use_muon='B': no parameter has this path"),
        ({"out/bias": True}, "Muon needs 2 axes"),
        (["A"], "give a dictionary"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(muon, message):
    with pytest.raises(InputError, match=message):
        with_matrices(muon)


def test_a_matrix_with_another_name_is_pointed_out_until_it_is_declared():
    def said(trial):
        return " ".join(cautions([trial])[trial])

    assert "matrix A is not named kernel" in said(with_matrices())
    assert not said(with_matrices({"A": False}))


def test_a_new_override_counts_as_an_edit_of_the_code():
    before = behaviour.record(with_matrices().assembly.model)
    after = behaviour.record(with_matrices({"A": True}).assembly.model)
    assert behaviour.differences(before, after) == ["optimizer"]


def test_fields_that_are_no_options_are_left_alone():
    class Odd(Leaky):
        dtype: str = jnp.float32
        hint: "jnp.no_such_type" = 1
        derived: int = dataclasses.field(init=False, default=None)

    register_mixer("odd", Odd)
    assert mixers({"model.name": "odd", "model.mixers.odd.hint": 2})[0].dtype == jnp.float32
    assert not {"dtype", "derived"} & mixer_options(Odd).keys()


def test_a_default_that_linen_ignores_is_refused():
    register_mixer("sub", type("Sub", (Leaky,), {"leak": 0.9}))
    with pytest.raises(InputError, match="sets leak with no type"):
        trials({"model.name": "sub"})


@pytest.mark.parametrize(
    ("edit", "training"),
    [("sown", behaviour.Training(sharpens=True)), ("narrow", behaviour.Training(in_bfloat16=True))],
)
def test_an_edit_that_acts_under_one_training_setting_counts_for_those_trials(edit, training):
    def model_with(edit):
        class Own(Mixer):
            @nn.compact
            def __call__(self, x, carry):
                kernel = self.param("kernel", nn.initializers.normal(1), (x.shape[-1],) * 2)
                y = (x.astype(kernel.dtype) if edit == "narrow" else x) @ kernel
                weights = jax.nn.softmax(y @ y.mT / 99)
                self.sow("attention_maps", "weights", weights * (2 if edit == "sown" else 1))
                return y, None

        register_mixer("own", Own)
        return trials({"model.name": "own", "model.width": 12})[0].assembly.model

    for setting, expected in ((behaviour.Training(), []), (training, ["gradients"])):
        before, after = (behaviour.record(model_with(change), setting) for change in (None, edit))
        assert behaviour.differences(before, after) == expected


def test_a_mixer_that_returns_no_carry_gets_one_line():
    register_mixer("bare", type("Bare", (Mixer,), {"__call__": lambda self, x, carry: x}))
    with pytest.raises(InputError, match=r"must return \(y, carry\)"):
        trials({"model.name": "bare"})
