import copy
import json
import re
import zlib

import pytest

from atrpp_jax import InputError, load
from atrpp_jax.interventions.protocol import PROTOCOL_VERSION
from atrpp_jax.leaderboard import small
from atrpp_jax.leaderboard.protocols import LEADERBOARD
from atrpp_jax.tasks.pairs import draw_pairs
from experiments import EXAMPLE_RESULTS
from tests import builders
from tests.commands import ROOT, run


@pytest.fixture(scope="module")
def entry():
    return small.make_entry(list(load(EXAMPLE_RESULTS).select(model="mamba2")))


def test_the_protocol_and_its_examples_never_change():
    task = builders.task(**LEADERBOARD["task"])
    pairs = draw_pairs(task, "test", "referent_document", 1, 0, 128)
    drawn = task.examples("length", 0, 128).tokens.tolist(), pairs.corrupted.tokens.tolist()
    assert (small.FINGERPRINT, zlib.crc32(json.dumps(drawn).encode())) == (
        "ad95e95e3d30",
        2186157628,
    )
    assert (task.splits, tuple(task.corruptions)) == (
        LEADERBOARD["splits"],
        LEADERBOARD["corruptions"],
    )
    assert LEADERBOARD["version"] == PROTOCOL_VERSION


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry["protocol"].update(fingerprint="0"), "protocol.fingerprint"),
        (lambda entry: entry["config"]["task"].update(max_nodes=9), "task.max_nodes=9"),
        (lambda entry: entry["config"]["signature"].update(pairs=4), "signature.pairs=4"),
        (lambda entry: entry["config"]["signature"].update(screening=True), "screening.*False"),
        (lambda entry: entry["config"]["task"].update(tool_calls=True), "tool_calls.*False"),
        (lambda entry: entry["seeds"].pop(), "every seed"),
        (lambda entry: (entry["seeds"].pop(), entry["config"]["seeds"].pop()), "too few"),
        (lambda entry: entry.update(curriculum="none"), "declare"),
        (lambda entry: entry["splits"]["length"]["accuracy"].update(mean=1), "does not follow"),
        (lambda entry: entry["seeds"][0].update(mechanism="bind_then_read"), "do not fit"),
        (lambda entry: entry["config"]["train"].update(origin="x"), "from scratch"),
        (lambda entry: entry.pop("seeds"), "lacks the field 'seeds'"),
        (lambda entry: entry["seeds"][0]["splits"]["train"].update(accuracy=7), "accuracy=7"),
        (lambda entry: entry["seeds"][0]["splits"]["length"].update(floor=0.99), "floor=0.99"),
        (lambda entry: entry["seeds"][0]["splits"]["test"].update(calibrated_log_loss=-1), "=-1"),
        (lambda entry: entry["seeds"][0].update(mechanism="failed"), "failed has none"),
        (lambda entry: entry["seeds"][0]["evidence"].update(pairs=[500, 128]), "pairs=500"),
        (lambda entry: entry["seeds"][0]["evidence"]["scores"][0].update(accuracy=7), "accuracy=7"),
        (lambda entry: entry["splits"]["test"]["accuracy"].update(low=7), "does not follow"),
        (lambda entry: entry["size"].update(parameters=-5), "parameters=-5"),
        (lambda entry: entry.pop("name"), "name=None"),
        (lambda entry: entry["size"].clear(), "lacks the field 'parameters'"),
        (
            lambda entry: entry["seeds"][0]["heatmaps"]["referent_document"]["roles"].pop(),
            "not fit",
        ),
        (lambda entry: entry["seeds"][0]["evidence"].update(pairs=[1, 128]), "do not fit"),
        (lambda entry: entry["seeds"][0]["evidence"]["scores"][1].update(accuracy=0), "do not fit"),
    ],
)
def test_the_validator_refuses(entry, change, message):
    changed = copy.deepcopy(entry)
    change(changed)
    with pytest.raises(InputError, match=message):
        small.validate(changed, "entry")


@pytest.mark.slow
def test_the_page_ranks_the_shipped_entries_and_keeps_a_name_as_text(entry, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps({**entry, "name": "<b>own"}))
    shipped = sorted((ROOT / "leaderboard").glob("*.json"))
    run(
        "experiments.leaderboard",
        "page",
        *shipped,
        tmp_path / "own.json",
        f"--output={tmp_path}/page.html",
    )
    mechanism = (tmp_path / "page.html").read_text().partition("<h2>Mechanism")[2]
    assert "<b>own" not in mechanism and "&lt;b&gt;own" in mechanism
    assert mechanism.index("pointer_jumping") < mechanism.index("streaming_table")


@pytest.mark.parametrize("path", sorted(ROOT.glob("leaderboard/*.json")), ids=lambda x: x.stem)
def test_a_shipped_entry_validates(path):
    entry = json.loads(path.read_text())
    assert small.validate(entry, "entry") == entry  # So its name says whether it is tuned.


def test_an_entry_of_the_first_format_validates_as_what_it_was():
    stored = json.loads((ROOT / "tests/stored/entries-format-1/small.json").read_text())
    entry = small.validate(stored, "entry")
    assert (stored["name"], entry["name"]) == ("deltanet", "deltanet (tuned)")
    assert entry["config"]["train"]["optimizer"] == "muon_unscaled"
    assert entry["seeds"] == stored["seeds"]


def test_equal_entries_share_a_rank(entry):
    circuit = json.loads((ROOT / "leaderboard/pointer_jumping.json").read_text())
    page = small.render_page([entry, circuit, {**circuit, "name": "twin"}])
    ranks = re.findall(r"<tr><td>(\d)<td>(\w+)", page)
    assert ranks == [("1", "pointer_jumping"), ("1", "twin"), ("3", "mamba2")]
