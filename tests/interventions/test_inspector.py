import itertools
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import At, InputError, Inspector, Pairs, attribution
from atrpp_jax.running.trained import TrainedModel
from tests import builders

TIME = 7
CYCLE = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "hops": (2,)}


@cache
def hybrid():
    model, params = builders.random_model(builders.small_config("mamba2+transformer"))
    return Inspector(model, {"params": params})


def random_pairs(count=TIME):
    """As many pairs as tokens, so that a mask on the wrong axis would fit."""
    clean, corrupted = (builders.random_tokens(count, TIME, seed) for seed in (0, 1))
    return Pairs(clean, corrupted, TIME - 1 - np.arange(count) % 2, np.arange(count) % 7)


def plain(inspector, tokens, change=lambda path, value: value, carry=None):
    """Logits and the carry, with each module's array passed through `change`."""

    def interceptor(call, args, kwargs, context):
        output = call(*args, **kwargs)
        is_array = context.method_name == "__call__" and isinstance(output, jax.Array)
        return change("/".join(context.module.path), output) if is_array else output

    with nn.intercept_methods(interceptor):
        return inspector.module.apply(inspector.variables, tokens, carry, method="stream")


def recorded(inspector, tokens, change=lambda path, value: value):
    seen = {}
    plain(inspector, tokens, lambda path, value: seen.setdefault(path, change(path, value)))
    return {path: np.asarray(value) for path, value in seen.items()}


def score(logits, pairs):
    rows = np.arange(len(logits))
    return np.asarray(jax.nn.log_softmax(logits))[rows, pairs.position, pairs.answer]


def copying(source, entries):
    """A change that takes these entries of each path from the source."""

    def change(path, value):
        value = np.array(value)
        for index in entries.get(path, ()):
            value[index] = source[path][index]
        return jnp.asarray(value)

    return change


EVERY = slice(None)
MASK = np.random.RandomState(0).rand(TIME, TIME) < 0.4
PLACES = [
    At("keys", layer=1, positions=[1, 4], heads=1),
    At("convolution_output", positions=MASK),
    At("head_0", positions=slice(2, 5)),
    At("mixer/gate", layer=0, positions="answer"),
]
ENTRIES = [
    {"blocks_1/mixer/keys": [(EVERY, 1, [1, 4])]},
    {"blocks_0/mixer/convolution_output": [MASK]},
    {f"blocks_{layer}/mixer/heads": [(EVERY, slice(2, 5), 0)] for layer in (0, 1)},
    {"blocks_0/mixer/gate": [(np.arange(TIME), random_pairs().position)]},
]
PATCHES = [*PLACES, PLACES]
ALL_ENTRIES = [*ENTRIES, {path: at for entries in ENTRIES for path, at in entries.items()}]


@pytest.mark.parametrize("into", ["corrupted", "clean"])
def test_patches_alone_and_together_equal_a_plain_loop(into):
    model, pairs = hybrid(), random_pairs()
    tokens, source = pairs[:2] if into == "clean" else pairs[1::-1]
    result, seen = model.intervene(pairs, PATCHES, into), recorded(model, source)
    expected = [score(plain(model, tokens, copying(seen, at))[0], pairs) for at in ALL_ENTRIES]
    np.testing.assert_allclose(result.patched.T, expected, atol=1e-4)
    np.testing.assert_allclose(result.clean, score(plain(model, pairs.clean)[0], pairs), atol=1e-4)
    assert (abs(result.patched.T - getattr(result, into)).max(1) > 1e-3).all()


@pytest.mark.parametrize("kind", ["zero", "mean"])
def test_ablations_equal_a_plain_loop(kind):
    model, pairs = hybrid(), random_pairs()
    seen = recorded(model, pairs.clean)
    share = {"zero": 0, "mean": 1}[kind]
    source = {path: 0 * value + share * value.mean(0) for path, value in seen.items()}
    expected = [
        score(plain(model, pairs.clean, copying(source, at))[0], pairs) for at in ALL_ENTRIES
    ]
    np.testing.assert_allclose(model.ablate(pairs, PATCHES, kind).patched.T, expected, atol=1e-4)


def test_resampling_takes_each_pair_from_another_and_uses_each_once():
    model, pairs = hybrid(), random_pairs()
    patched = model.ablate(pairs, At("block_input", layer=0), "resample").patched[:, 0]
    log_probabilities = np.asarray(jax.nn.log_softmax(plain(model, pairs.clean)[0]))
    by_source = log_probabilities[:, pairs.position, pairs.answer]
    sources = abs(by_source - patched).argmin(0)
    np.testing.assert_allclose(by_source[sources, np.arange(TIME)], patched, atol=1e-4)
    assert sorted(sources) == list(range(TIME)) and (sources != np.arange(TIME)).all()


@pytest.mark.slow
def test_one_part_of_a_carry_is_patched_alone_or_with_a_site():
    model, pairs = hybrid(), random_pairs()
    memory, keys = At("state", 0, 3, part="memory"), At("state", 1, 3, part="keys")
    result = model.intervene(pairs, [memory, keys, [memory, At("values", 1, [2, 5])]])
    (_, clean_ssm, clean_cache), seen = (
        plain(model, pairs.clean[:, :4])[1],
        recorded(model, pairs.clean),
    )

    def expected(edit, first_entries=(), second_entries=()):
        path = "blocks_1/mixer/values"
        start = copying(seen, {path: first_entries})
        rest = copying({path: seen[path][:, :, 4:]}, {path: second_entries})
        first, carry = plain(model, pairs.corrupted[:, :4], start)
        second, _ = plain(model, pairs.corrupted[:, 4:], rest, edit(*carry))
        return score(np.concatenate([first, second], 1), pairs)

    def with_memory(embedding, ssm, cache):
        return embedding, ssm._replace(mixer=(ssm.mixer[0], clean_ssm.mixer[1])), cache

    def with_keys(embedding, ssm, cache):
        return (
            embedding,
            ssm,
            cache._replace(mixer=cache.mixer._replace(keys=clean_cache.mixer.keys)),
        )

    together = expected(with_memory, [(EVERY, EVERY, 2)], [(EVERY, EVERY, 1)])
    np.testing.assert_allclose(
        result.patched.T, [expected(with_memory), expected(with_keys), together], atol=1e-4
    )


@pytest.mark.slow
def test_a_list_of_sites_or_paths_is_patched_at_once_and_memory_changes_nothing():
    inspector, pairs = hybrid(), random_pairs()
    module, variables = inspector.module, inspector.variables
    model = TrainedModel(builders.task(), module, variables["params"], 0, [])
    model.memory_gb = 1e-6
    together = model.patch(pairs, ["keys", "values"]).patched[:, 1]
    paths = ["blocks_1/mixer/keys", "blocks_1/mixer/values"]
    by_path = atrpp_jax.patch_module(module, variables, pairs, paths).patched
    seen = recorded(inspector, pairs.clean)
    for position in range(TIME):
        change = copying(seen, {path: [(EVERY, EVERY, position)] for path in paths})
        expected = score(plain(inspector, pairs.corrupted, change)[0], pairs)
        np.testing.assert_allclose(together[:, position], expected, atol=1e-4)
        np.testing.assert_allclose(by_path[:, position], expected, atol=1e-4)

    model.memory_gb = 2
    each_its_own = np.resize([3, 3, TIME - 1], (TIME, 1))
    states = model.intervene(pairs, [At("state", layer, each_its_own) for layer in (0, 1)]).patched
    by_cone = model.patch(pairs, "state", (np.arange(TIME) == each_its_own)[:, None]).patched
    np.testing.assert_allclose(states, by_cone[..., 0], atol=1e-4)
    zeroed = model.ablate(pairs, At("state", 0, 3, part="memory"), "zero").patched[:, 0]
    first, (embedding, ssm, cache) = plain(inspector, pairs.clean[:, :4])
    carry = embedding, ssm._replace(mixer=(ssm.mixer[0], 0 * ssm.mixer[1])), cache
    second, _ = plain(inspector, pairs.clean[:, 4:], carry=carry)
    np.testing.assert_allclose(zeroed, score(np.concatenate([first, second], 1), pairs), atol=1e-4)


def test_activations_are_labelled_and_equal_the_models_own():
    model, tokens = hybrid(), random_pairs().clean
    found, seen = model.activations(tokens, ["keys", "gates", "logits"]), recorded(model, tokens)
    keys = found["keys"]
    assert keys.dims == ("row", "layer", "position", "head", "channel")
    in_attention = keys.sel(layer=1).transpose("row", "head", ...)
    np.testing.assert_allclose(in_attention, seen["blocks_1/mixer/keys"], atol=1e-5)
    in_ssm = keys.sel(layer=0).dropna("head", how="all").dropna("channel").squeeze("head")
    np.testing.assert_allclose(in_ssm, seen["blocks_0/mixer/keys"], atol=1e-5)
    assert found["gates"].layer.values.tolist() == [0] and "head" not in found["gates"].dims
    np.testing.assert_allclose(found["logits"], plain(model, tokens)[0], atol=1e-5)
    assert (keys.token == tokens).all()


@pytest.mark.slow
def test_paths_equal_a_plain_loop():
    model, pairs = hybrid(), random_pairs()
    sender, receiver = "blocks_0/mixer/heads", "blocks_1/mixer/values"
    clean, corrupted = recorded(model, pairs.clean), recorded(model, pairs.corrupted)
    held = {f"blocks_{path}_output": [EVERY] for path in ("0/mlp", "1/mixer", "1/mlp")}
    direct = copying({**corrupted, sender: clean[sender]}, {**held, sender: [(EVERY, EVERY, 1)]})
    received = copying(recorded(model, pairs.corrupted, direct), {receiver: [(EVERY, 0)]})
    expected = [score(plain(model, pairs.corrupted, how)[0], pairs) for how in (received, direct)]
    ends = [At("values", 1, heads=0), "logits", At("values", 0)]
    result = model.patch_paths(pairs, [At("heads", 0, heads=1)], ends)
    np.testing.assert_allclose(result.patched[:, 0].T, [*expected, result.corrupted], atol=1e-4)
    assert abs(np.array(expected) - result.corrupted).max(1).min() > 1e-3


def circuit_and_unrelated_pairs(name, count):
    task, module, params = builders.assembled(CYCLE, name=name)
    examples = task.examples("test", 0, 4 * count)
    other = np.roll(np.arange(4 * count), 1)
    kept = np.flatnonzero(examples.targets[:, 0] != examples.targets[other, 0])[:count]
    asked = examples.positions[kept, 0], examples.targets[kept, 0]
    pairs = Pairs(examples.tokens[kept], examples.tokens[other[kept]], *asked)
    return TrainedModel(task, module, params, 0, []), pairs


def test_path_patching_finds_just_the_edges_that_pointer_jumping_was_built_with():
    model, pairs = circuit_and_unrelated_pairs("pointer_jumping", 12)
    ends = [*itertools.product(range(4), ("queries", "keys", "values")), "logits"]
    receivers = [*(At(site, layer) for layer, site in ends[:-1]), "logits"]
    senders = [At("heads", layer) for layer in range(4)]
    lost = 1 - attribution(model.patch_paths(pairs, senders, receivers, into="clean")).mean(0)
    assert ((abs(lost) < 1e-3) | (lost > 0.2)).all()
    assert {(sender, ends[end]) for sender, end in np.argwhere(lost > 0.2)} == {
        *((0, (layer, "keys")) for layer in (1, 2, 3)),  # Each lookup matches the bound key.
        *((0, (layer, "values")) for layer in (1, 2)),  # Each hop copies the bound parent.
        (1, (2, "queries")),
        (1, (3, "queries")),  # The second hop adds to the first one's key.
        (2, (3, "queries")),
        (3, "logits"),
    }


def test_the_heads_of_a_circuit_are_drawn_by_layer():
    model, _ = circuit_and_unrelated_pairs("pointer_jumping", 12)
    restored = model.patch_heads(model.pairs("head_type", 4), positions="answer")
    np.testing.assert_allclose(restored.mean("pair").sel(head=0), [0, 0, 0, 1], atol=1e-4)
    drawn = atrpp_jax.plots.heads(restored).axes[0].images[0].get_array()
    np.testing.assert_allclose(drawn[:, 0], [0, 0, 0, 1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("streaming_table", 200), ("pointer_jumping", 40)])
def test_the_search_finds_the_channels_that_the_key_was_put_in(name, steps):
    model, _ = circuit_and_unrelated_pairs(name, 1)
    params = jax.tree.map(np.copy, model.variables["params"])
    table, keys = params["embedding"]["table"], model.encode([f"ID:{key}" for key in range(6)])
    key_channels = np.flatnonzero(table[keys].std(0))
    pairs, at = model.pairs("referent_query", 256), At("block_input", 1, [18, 20])
    if name == "streaming_table":
        # The end marker differs too, by more, in two channels that no block reads.
        stand_ins, end = model.encode("PAD NULL"), model.encode("EOS")[0]
        own_flags = [table[tokens].min(0) > table[stand_ins[0]] for tokens in ([end], keys)]
        table[stand_ins, [flags.argmax() for flags in own_flags]] = 5
        pairs.corrupted[:, 18] = np.resize(stand_ins, 256)
    model.variables = {"params": params}
    if name == "streaming_table":
        assert model.find_subspace(pairs, at, rank=5, steps=0).scores.accuracy["learned"] < 0.9
    basis, scores = model.find_subspace(pairs, at, rank=5, steps=steps)
    np.testing.assert_allclose(basis.T @ basis, np.eye(5), atol=1e-4)
    assert np.square(basis[key_channels]).sum() > 0.9 * 5
    assert (scores["count"] == 128).all()
    assert scores.accuracy["learned"] == scores.accuracy["whole"] == 1
    assert scores.accuracy[["untrained", "random", "nothing"]].max() < 0.4


class Reader(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(builders.TOKENS, 8, name="embed")(tokens)
        x = nn.MultiHeadAttention(2, name="attention")(x)
        return {"logits": nn.Dense(builders.ANSWERS)(x)}


def test_any_linen_model_is_inspected_by_its_paths():
    module, pairs = Reader(), random_pairs(3)
    variables = jax.jit(module.init)(jax.random.key(0), pairs.clean)
    model = Inspector(module, variables)
    embedded = model.activations(pairs.clean[0], "embed")
    assert embedded.dims == ("position", "channel")
    np.testing.assert_allclose(embedded, variables["params"]["embed"]["embedding"][pairs.clean[0]])
    patched = model.intervene(pairs, At("embed", positions=[0, 2])).patched[:, 0]
    mixed = np.where(np.isin(np.arange(TIME), [0, 2]), pairs.clean, pairs.corrupted)
    np.testing.assert_allclose(
        patched, score(jax.jit(module.apply)(variables, mixed)["logits"], pairs), atol=1e-5
    )
    with pytest.raises(InputError, match=r"no such module.*attention/value"):
        model.intervene(pairs, At("attention/values"))
    with pytest.raises(InputError, match="needs the blocks"):
        model.patch_paths(pairs, At("embed"), "logits")


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        (At("key"), r"site='key'.*choose from block_input.*did you mean 'keys'"),
        (At("mixer/qury"), r"did you mean 'mixer/query'"),
        (At("gates", layer=1), r"layer=1: it has no gates; choose from 0"),
        (At("keys", layer=2), r"layer=2: give numbers from 0 to 1"),
        (At("values", heads=[0, 2]), r"heads=2: give numbers from 0 to 1"),
        (At("keys", heads=0), r"keys has none in layer 0"),
        (At("keys", positions=-1), r"positions=-1: give numbers from 0 to 6"),
        (At("keys", positions="last"), r"positions='last'.*'answer'"),
        (At("keys", positions=np.ones(6, bool)), r"positions.shape=\(6,\).*booleans \[7\]"),
        (At("keys", positions=MASK.astype(int)), r"give a mask as booleans"),
        (At("keys", positions=random_pairs().position), r"may be one for each pair"),
        (At("values", heads=[1, 1]), r"each number once, or a mask as booleans"),
        (At("keys", positions=slice(40, 50)), r"that selects nothing"),
        (At("keys", part="tail"), r"only the site state has parts"),
        (At("state", positions=[1, 2]), r"replaced after one token"),
        (At("state", 0, 3, part="keys"), r"part='keys': the carry has tail \[3, 20\], memory"),
        ("keys", r"give an atrpp_jax.At"),
        ([], r"give an atrpp_jax.At"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_place_gets_one_line_with_what_is_valid(patches, message):
    with pytest.raises(InputError, match=message) as caught:
        hybrid().intervene(random_pairs(), patches)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, pairs: model.intervene(pairs, At("keys"), "both"), "corrupted, clean"),
        (lambda model, pairs: model.ablate(pairs, At("keys"), "noise"), "zero, mean, resample"),
        (lambda model, pairs: model.patch_heads(pairs, "gates"), "choose from values, steps"),
        (lambda model, pairs: model.patch_paths(pairs, At("heads"), "logits"), "one layer"),
        (lambda model, pairs: model.find_subspace(pairs, At("keys"), 2), "in one layer"),
        (lambda model, pairs: model.find_subspace(pairs, At("keys", 0), 2), "16 or more"),
        (lambda model, pairs: model.activations([[1, 2], [3]]), "rows of one length"),
        (lambda model, pairs: model.activations([1, 99]), "from 0 to 10"),
    ],
)
def test_other_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(hybrid(), random_pairs())
