import flax.linen as nn
import pytest

from atrpp_jax import InputError, Mixer, default_config, register_mixer, sweep
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve


def said(overrides):
    found = cautions(resolve(with_overrides(default_config(), overrides)))
    return " ".join(dict.fromkeys(caution for listed in found.values() for caution in listed))


@pytest.mark.parametrize(
    ("name", "field", "values", "is_ignored"),
    [
        ("transformer", "model.state_size", (8, 16), True),
        ("transformer", "model.local.kind", ("window", "convolution"), True),
        ("transformer", "model.alibi_slope", (0.1, 0.2), True),
        ("lstm", "model.positions", ("rope", "alibi"), True),
        ("transformer", "train.sharpening.coefficient", (0.1, 0.2), True),
        ("mamba2", "model.state_size", (8, 16), False),
        ("transformer", "model.rope_base", (100.0, 101.0), False),
        ("transformer", "model.dropout.mlp", (0.1, 0.2), False),
        ("transformer", "model.hard_attention", ("never", "evaluation", "always"), False),
        ("window", "model.radius", (2, 3), False),
    ],
)
def test_a_swept_field_that_does_nothing_is_refused(name, field, values, is_ignored):
    swept = {"model.name": name, "sweep": sweep.values(field, values)}
    if not is_ignored:
        assert not said(swept)
        return
    with pytest.raises(InputError, match=f"{field}=.* it changes nothing"):
        said(swept)


def test_variants_that_are_one_program_are_named():
    names = sweep.values("model.name", ("transformer", "mamba2"))
    sizes = sweep.values("model.state_size", (8, 16))
    warning = said({"sweep": sweep.product(names, sizes)})
    assert warning.startswith("transformer is the same program with model.state_size at 8, 16")
    assert "mamba2" not in warning


def test_a_field_of_the_config_is_named_only_if_no_model_reads_it():
    (found,) = cautions(resolve({"model": {"state_size": 4}})).values()
    assert found == ["model.state_size=4 changes nothing in transformer. Leave it out."]
    both = sweep.values("model.name", ("transformer", "mamba2"))
    assert not said({"model.state_size": 4, "sweep": both})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.steps": 50}, "warmup_steps=100 is longer than train.steps=50"),
        ({"task.null_rate": 0.9, "train.stop_accuracy": 0.9}, "stop_accuracy=0.9 is not above"),
        ({"task.null_rate": 0.9}, "gate=0.7 is not above the floor"),
    ],
)
def test_a_schedule_that_defeats_itself_is_named(overrides, message):
    assert message in said(overrides)


def test_dropout_that_waits_for_an_argument_is_refused():
    class Waiting(Mixer):
        @nn.compact
        def __call__(self, x, carry, train=False):
            return nn.Dropout(0.1)(x, deterministic=not train), None

    register_mixer("waiting", Waiting)
    with pytest.raises(InputError, match="Dropout_0 would drop nothing in training"):
        said({"model.name": "waiting"})
