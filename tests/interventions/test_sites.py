"""Sites are found by tracing. Each is held against a plain loop that is told its axes by hand."""

import itertools
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import (
    At,
    InputError,
    Inspector,
    Mixer,
    Site,
    default_config,
    patch_module,
    register_mixer,
    sweep,
)
from atrpp_jax.interventions import cone, general
from atrpp_jax.interventions.cone.streaming import can_stream
from atrpp_jax.interventions.own_sites import own_site_hashes
from atrpp_jax.interventions.patcher import swapped
from atrpp_jax.interventions.sites import expand_sites, find_swaps, site_names, sites_in
from atrpp_jax.interventions.taps import find_taps, with_taps
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.trained import TrainedModel
from tests import builders
from tests.builders import VOCABULARY, random_model, small_config
from tests.interventions.plain import MASKS, PAIRS, TIME, check_site, close, one_block, plain_loop
from tests.models.suite import ALL, PLAIN, every

OF_THE_BLOCK = {"block_input", "mixer_input", "mixer_output", "mlp_output", "state"}
QKV = ("queries", "keys", "values")
DELTA_RULE = ("convolution_output", *QKV, "strengths", "log_decays", "heads", "gates")
MAMBA3 = (*QKV, "steps", "rates", "own_shares", "speeds", "heads", "gates")
SHIPPED_SITES = {
    "transformer": (*QKV, "heads"),
    "window": (*QKV, "heads"),
    "query_attention": (*QKV, "heads"),
    "convolution": ("convolution_output", "gates"),
    "mamba": ("convolution_output", *QKV, "steps", "gates"),
    "mamba2": ("convolution_output", *QKV, "steps", "heads", "gates"),
    "based": (*QKV, "heads"),
    "deltanet": ("convolution_output", *QKV, "strengths", "heads"),
    "lstm": ("gate_inputs",),
    "table": ("convolution_output", *QKV, "addresses"),
    "gated_deltanet": DELTA_RULE,
    "kda": DELTA_RULE,
    "gated_deltanet2": (*DELTA_RULE, "write_gates"),
    "deltaproduct": ("convolution_output", *QKV, "strengths", "heads", "gates"),
    "gla": (*QKV, "log_decays", "heads", "gates"),
    "rwkv7": (*QKV, "removal_keys", "strengths", "log_decays", "heads", "gates"),
    "mamba3": MAMBA3,
    "mamba3_mimo": MAMBA3,
    "forgetting_attention": (*QKV, "log_forgets", "heads"),
}


@pytest.mark.parametrize("name", PLAIN)
def test_each_shipped_mixer_has_these_sites(name):
    found = site_names(Backbone(PLAIN[name], VOCABULARY))
    assert set(found) == {*SHIPPED_SITES[name], *OF_THE_BLOCK}


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("based", "convolution_output"),
        ("gla", "convolution_output"),
        ("deltaproduct", "log_decays"),
    ],
)
def test_a_tuned_mixer_has_a_site_for_what_it_gains(name, site):
    model = Backbone(small_config(name, mixers={name: {"tuned": True}}), VOCABULARY)
    assert set(site_names(model)) == {site, *SHIPPED_SITES[name], *OF_THE_BLOCK}


@every(PLAIN, quick=("mamba3",))
def test_a_change_at_any_site_acts_alike_on_a_sequence_in_pieces_and_whole(config):
    """That is all that the cone asks of a mixer that gives every output."""
    model, params = one_block(config)
    block, random = model.detached_blocks[0], np.random.RandomState(0)
    sites, variables = list(sites_in(block).values()), {"params": params["blocks_0"]}
    # Row i changes site i, and the last row none.
    rows = len(sites) + 1
    x = jnp.tile(random.randn(TIME, 12).astype(np.float32), (rows, 1, 1))
    masks = np.eye(rows, dtype=bool)[:, :, None, None] & (random.rand(TIME, 1) < 0.3)

    def run(cuts):
        pieces, carry = [], None
        for start, end in itertools.pairwise(cuts):

            def change(index, view, start=start, end=end):
                # By channel, since a norm would undo one factor for all.
                changed = view / (2 + np.arange(view.shape[-1]) % 3)
                return swapped(sites[index], view, changed, masks[index, :, start:end])

            apply = partial(block.apply, variables, x[:, start:end], carry)
            (y, carry), _ = with_taps(apply, sites, change)
            pieces.append(y)
        return jnp.concatenate(pieces, 1)

    whole, in_pieces = map(np.asarray, jax.jit(lambda: (run((0, TIME)), run((0, 12, TIME))))())
    close(in_pieces, whole)
    assert (abs(whole[:-1] - whole[-1]).max((1, 2)) > 1e-4).all()

    # The patcher gives a shipped mixer whole batches, so each of its taps needs an axis over them.
    row = jax.ShapeDtypeStruct((1, TIME, 12), np.float32)
    taps = [tap for tap in find_taps(block.apply, variables, row) if tap.is_used]
    apply = partial(block.apply, variables, x)
    views = jax.eval_shape(lambda: with_taps(apply, taps, lambda _, view: view)[1])
    assert {len(view) for view in views} == {rows}


@pytest.mark.parametrize(
    ("name", "site"),
    [
        pytest.param(name, site, marks=[pytest.mark.slow] * (site != "keys"))
        for name, sites in {
            # These two can skip outputs, so that each of their sites is a case of its own.
            "transformer": SHIPPED_SITES["transformer"],
            "mamba2": SHIPPED_SITES["mamba2"],
            "canon": ("queries",),
            "forgetting_attention": ("log_forgets",),
            "mamba3_mimo": ("gates",),  # It has an axis over ranks, after that over tokens.
        }.items()
        for site in sites
    ],
)
def test_the_cone_equals_the_plain_loop_at_a_mixers_sites(name, site):
    if site == "keys":
        check_site(*random_model(ALL[name]), site, "mixer/keys", (cone, general))
    else:
        check_site(*one_block(ALL[name]), site, f"mixer/{site}")


@pytest.mark.parametrize(
    ("name", "site", "head_axis", "paths"),
    [
        ("transformer", "keys", 1, (cone, general)),
        pytest.param("transformer", "heads", 2, (cone,), marks=pytest.mark.slow),
        pytest.param("mamba2", "steps", 1, (cone,), marks=pytest.mark.slow),
        pytest.param("window", "queries", 1, (cone,), marks=pytest.mark.slow),
    ],
)
def test_one_head_of_a_site_is_patched_alone(name, site, head_axis, paths):
    named = "head_1" if site == "heads" else f"{site}.head_1"
    model = random_model(ALL[name]) if site == "keys" else one_block(ALL[name])
    check_site(*model, named, f"mixer/{site}", paths, head=1, head_axis=head_axis)


@pytest.mark.slow
def test_a_hybrid_whose_mixers_have_other_numbers_of_heads():
    config = small_config("mamba2+transformer", mixers={"transformer": {"heads": 3}})
    model, params = random_model(config)
    assert expand_sites(model, ["heads", "keys.heads"]) == [
        *(f"head_{head}" for head in range(3)),
        *(f"keys.head_{head}" for head in range(3)),
    ]
    expected = plain_loop(model, params, "mixer/heads", head=2, head_axis=2)
    for path in (cone, general):
        patched = path.patch_layers(model, params, PAIRS, "head_2", MASKS[None]).patched
        assert np.isnan(patched[:, 0]).all()
        close(patched[:, 1], expected[:, 1])


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Site(name="hidden")(nn.Dense(x.shape[-1])(x))


class Step(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, Site(name="step")(x)


class Awkward(Mixer):
    """Attention, with sites in every place that a fast path could get wrong."""

    @nn.compact
    def __call__(self, x, carry):
        batch, time, width = x.shape
        keys = jnp.einsum("bthd->thbd", Inner(name="inner")(x).reshape(batch, time, 2, -1))
        keys = Site(name="time_first", head_axis=-3)(keys)
        keys = jnp.einsum("thbd->bthd", keys).reshape(x.shape)
        sums = Site(name="restarts")(jnp.cumsum(keys, 1))  # It starts again in each piece.
        keys = jnp.diff(sums, axis=1, prepend=0.0)
        past = Site(name="with_past")(keys if carry is None else jnp.concatenate([carry, keys], 1))
        visible = jnp.tri(time, past.shape[1], past.shape[1] - time, dtype=bool)
        weights = jax.nn.softmax(Site(name="state")(x) @ past.mT / width, where=visible)
        weights = Site(name="pattern")(weights)
        self.sow("attention_maps", "weights", weights)
        Site(name="no_tokens")(x[:, 0])
        Site(name="dropped")(x)
        Site(name="no_heads", head_axis=1)(x)
        folded = Site(name="folded")((weights @ past).reshape(batch * time, width))
        y = nn.remat(Inner)(name="recomputed")(Site(name="unfolded")(folded.reshape(x.shape)))
        each_token = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})
        return each_token(name="loop")(None, y.swapaxes(0, 1))[1].swapaxes(0, 1), past


@pytest.fixture
def awkward():
    register_mixer("awkward", Awkward)
    return one_block(small_config("awkward", mlp_ratio=0))


@pytest.mark.parametrize(
    ("site", "where", "streams"),
    [
        ("time_first.head_1", {"path": "mixer/time_first", "head": 1, "head_axis": 1}, True),
        ("restarts", {"path": "mixer/restarts"}, False),
        pytest.param("with_past", {"path": "mixer/with_past"}, False, marks=pytest.mark.slow),
        ("pattern", {"path": "mixer/pattern"}, False),
        ("recomputed.hidden", {"path": "mixer/recomputed/hidden"}, True),
        pytest.param("folded", {"path": "mixer/unfolded"}, False, marks=pytest.mark.slow),
        pytest.param("inner.hidden", {"path": "mixer/inner/hidden"}, True, marks=pytest.mark.slow),
        pytest.param("mixer.state", {"path": "mixer/state"}, True, marks=pytest.mark.slow),
    ],
)
def test_a_users_site_is_exact_wherever_it_stands(awkward, site, where, streams):
    assert can_stream(awkward[0], find_swaps(awkward[0], site), (0, 12), TIME) == streams
    check_site(*awkward, site, **where)


def test_every_interface_gives_one_answer_at_attention_weights_and_inside_remat(awkward):
    model, params = awkward
    inspector = Inspector(model, {"params": params})
    for site in ("pattern", "recomputed.hidden"):
        path = f"mixer/{site.replace('.', '/')}"
        expected = plain_loop(model, params, path)[:, 0]
        results = [
            general.patch_layers(model, params, PAIRS, site, MASKS[None]).patched[:, 0],
            inspector.intervene(PAIRS, [At(site, 0, mask) for mask in MASKS]).patched,
            inspector.intervene(PAIRS, [At(path, 0, mask) for mask in MASKS]).patched,
            patch_module(model, {"params": params}, PAIRS, f"blocks_0/{path}", MASKS[None]).patched,
        ]
        close(results, [expected] * len(results))
    assert {"pattern", "recomputed.hidden"} <= set(site_names(model))


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ("no_tokens", "needs one axis over the tokens"),
        ("dropped", "its result is not used"),
        ("loop.step", "in a scan"),
    ],
)
def test_a_site_that_cannot_be_patched_says_why(awkward, site, reason):
    assert site not in site_names(awkward[0])
    with pytest.raises(InputError, match=reason):
        cone.patch_layers(*awkward, PAIRS, site)
    with pytest.raises(InputError, match=reason):
        Inspector(awkward[0], {"params": awkward[1]}).intervene(PAIRS, At(site))
    with pytest.raises(InputError, match=reason):
        resolve(
            with_overrides(default_config(), {"model.name": "awkward", "signature.sites": site})
        )


def test_a_site_needs_only_one_model_of_the_sweep():
    models = sweep.values("model.name", ("transformer", "mamba2"))
    trials = resolve(
        with_overrides(default_config(), {"sweep": models, "signature.sites": "gates"})
    )
    assert list(cautions(trials).values()) == [
        [
            "transformer has no site gates, so it has no heatmap of it. To get one, add that Site "
            "to the mixer."
        ],
        [],
    ]
    with pytest.raises(InputError, match=r"signature.sites='gate'.*did you mean 'gates'"):
        resolve(with_overrides(default_config(), {"sweep": models, "signature.sites": "gate"}))


def test_moving_a_site_changes_the_name_of_its_signature():
    def hashes(before_the_activation):
        class Moving(Mixer):
            @nn.compact
            def __call__(self, x, carry):
                site, y = Site(name="hidden"), nn.Dense(x.shape[-1])(x)
                return nn.relu(site(y)) if before_the_activation else site(nn.relu(y)), None

        register_mixer("moving", Moving)
        model = Backbone(small_config("moving"), VOCABULARY)
        return own_site_hashes(model, ["block_input", "hidden"])

    assert hashes(True) == hashes(True) != hashes(False)
    assert list(hashes(True)) == ["hidden"]


def test_attention_maps_take_a_users_weights_beside_shipped_ones():
    register_mixer("awkward", Awkward)
    fields = {"name": "awkward+lstm+transformer", "layers": 3, "width": 12, "heads": 2}
    task, model, _ = builders.assembled({"name": "recall"}, **fields)
    _, params = random_model(model.config, model.vocabulary)
    maps = TrainedModel(task, model, params, 0, []).attention_maps([1, 2, 3, 4])
    assert maps.layer.values.tolist() == [0, 2]
    np.testing.assert_allclose(maps.sum("key", skipna=False)[:, :, 0], [[1, np.nan], [1, 1]], 1e-5)
    assert not np.triu(maps[0, 0], 1).any()
    sharpened = {"model.name": "awkward", "train.sharpening.kind": "entropy"}
    assert resolve(with_overrides(default_config(), sharpened))


def test_a_site_that_depends_on_the_edges_of_chunks_is_not_fed_in_pieces():
    class Chunked(Mixer):
        @nn.compact
        def __call__(self, x, carry):
            place_in_chunk = jnp.arange(x.shape[1])[:, None] % 4
            return nn.Dense(x.shape[-1])(
                Site(name="shifted")(x + place_in_chunk) - place_in_chunk
            ), None

    register_mixer("chunked", Chunked)
    model = Backbone(small_config("chunked"), VOCABULARY)
    assert not can_stream(model, find_swaps(model, "shifted"), (0, 12), TIME)
    assert can_stream(model, find_swaps(model, "block_input"), (0, 12), TIME)


@pytest.mark.slow
def test_a_mixer_that_reads_its_depth_from_its_path_is_patched_exactly():
    class Deep(Mixer):
        @nn.compact
        def __call__(self, x, carry):
            total = jnp.cumsum(x, 1) + (0 if carry is None else carry[:, None])
            scale = 0.1 if "blocks_1" in self.path else 0.3
            return nn.Dense(x.shape[-1])(scale * total), total[:, -1]

    register_mixer("deep", Deep)
    check_site(*random_model(small_config("deep")), "block_input", "block_input")


def test_a_wrong_head_axis_is_named(awkward):
    overrides = {"model.name": "awkward", "signature.sites": "no_heads.heads"}
    with pytest.raises(InputError, match=r"head_axis=1 is no axis over heads; use \[2\]"):
        resolve(with_overrides(default_config(), overrides))
