"""Stored trials and data sets rest on these rows, which never change once they are released."""

import json
import zlib

import numpy as np
import pytest

from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import SHIPPED_TASKS, aids_of
from tests.builders import training_batch

pytestmark = pytest.mark.slow

# Small settings of each shipped task, and of three further forms.
SETTINGS = {
    "atrpp": {},
    "pointer_chasing": {"name": "pointer_chasing", "hops": (1, 3), "cut_share": 0.5},
    "flipflop": {"name": "flipflop", "length": 32},
    "automata": {
        "name": "automata",
        "automaton": "S4",
        "length": 12,
        "reveal": 0.5,
        "labels": "first",
    },
    "recall": {"name": "recall"},
    "treecall": {"name": "treecall", "head": "left", "depth": 2},
    "mqar": {"name": "mqar", "length": 16, "pairs": 3, "vocabulary_size": 18},
    "in_context_recall": {"name": "in_context_recall", "length": 16},
    "noisy_recall": {"name": "noisy_recall", "length": 32},
    "fuzzy_recall": {"name": "fuzzy_recall", "length": 48},
    "selective_copying": {"name": "selective_copying", "length": 40},
    "depo": {"name": "depo", "max_nodes": 12, "max_hops": 6, "queries": 4, "letters": 4},
    "parity": {"name": "parity", "max_length": 8, "test_length": 12},
    "capacity": {"name": "capacity", "keys": 16, "pairs": 6},
    "overwrite": {"name": "overwrite", "keys": 16, "registers": 4, "length": 12},
    "tracking": {"name": "tracking", "group": "S3", "length": 8},
    "length": {"name": "length", "keys": 16, "values": 4, "gap": 2},
    "ladder": {
        "name": "pointer_chasing",
        "num_keys": 6,
        "num_types": 4,
        "queries": 4,
        "record_form": "fused",
        "query_form": "token",
        "rung_records": (6, 6, 9),
        "rung_hops": (1, 2, 2),
        "memory": (1, "before"),
        "cut_share": 0.4,
    },
    "extended": {
        "max_nodes": 14,
        "num_keys": 14,
        "hops": (1,),
        "active_types": 2,
        "num_types": 4,
        "question": "equal",
        "edges": 3,
        "tool_calls": True,
    },
    "arora": {"name": "treecall", "rules": "arora"},
}
# CRCs of the vocabulary, of each split's rows, of training batches and of pairs. Then the floor.
RELEASED = {
    "atrpp": (1591313225, 256391207, 752451938, 1304281866, 0.225),
    "pointer_chasing": (1820310881, 738509119, 1693425166, 2549987504, 0.25),
    "flipflop": (586455245, 2317357413, 2632022711, 2577077900, 0.5),
    "automata": (2699269234, 3729929366, 1999647464, 1795627909, 0.3313),
    "recall": (2369280767, 1067766948, 4181808687, 337541183, 0.125),
    "treecall": (467488070, 144303399, 3117896529, 3105536171, 0.4759),
    "mqar": (716623152, 2474592691, 2282168473, 3092271943, 0.4266),
    "in_context_recall": (410977942, 3131113213, 1790333677, 823686739, 0.4506),
    "noisy_recall": (1918888405, 1835626380, 620920765, 2403617982, 0.4034),
    "fuzzy_recall": (3848163203, 2043914635, 586032811, 1198430398, 0.7032),
    "selective_copying": (1260109135, 3125222883, 1636493355, 1332409143, 0.2046),
    "depo": (3387614933, 117437973, 1769717995, 1198430398, 0.343),
    "parity": (3763628977, 1294485955, 188277259, 65698239, 0.5),
    "capacity": (2993377550, 852815760, 3512765161, 1198430398, 0.4764),
    "overwrite": (2993377550, 3983211079, 1387603812, 1198430398, 0.3372),
    "tracking": (1832622874, 757418010, 3370989898, 1198430398, 0.1979),
    "length": (3997471179, 2041461841, 4294189692, 1198430398, 0.25),
    "ladder": (2398844203, 2899199141, 2590561330, 689895987, 0.25),
    "extended": (3616358625, 1846390492, 4227472534, 1683161324, 0.5),
    "arora": (3053139975, 589931905, 2542809160, 207073487, 0.5806),
}


def crc(*arrays):
    return zlib.crc32(json.dumps([np.asarray(array).tolist() for array in arrays]).encode())


def rows(examples):
    return crc(*examples[:-1])


def trial_of(name):
    fields = dict(SETTINGS[name])
    tokens, where = fields.pop("memory", (0, "before"))
    model = {"layers": 1, "memory": {"tokens": tokens, "where": where}}
    return resolve({"task": fields, "model": model, "train": {"data_seed": 0}})[0]


def test_every_shipped_task_is_pinned():
    assert SHIPPED_TASKS.keys() <= RELEASED.keys()


@pytest.mark.parametrize("name", RELEASED)
def test_the_vocabulary_the_splits_and_the_pairs_stay_as_released(name):
    task = trial_of(name).assembly.task
    vocabulary, splits, _, pairs, floor = RELEASED[name]
    assert crc(task.token_names(), task.token_parts) == vocabulary
    assert crc([rows(task.examples(split, 0, 64)) for split in task.splits]) == splits
    assert task.floor("test") == pytest.approx(floor, abs=1e-4)
    found = []
    for corruption in task.corruptions:
        for hops in task.scored_hops:
            clean, corrupted, _, roles, stage = draw_pairs(task, "test", corruption, hops, 0, 100)
            named = crc(roles, task.role_names(hops))
            found.append([rows(clean), rows(corrupted), named, crc(stage)])
    assert crc(found) == pairs


@pytest.mark.parametrize("name", RELEASED)
def test_training_batches_stay_as_released_while_the_hints_fade(name):
    trial = trial_of(name)
    task = (trial.assembly.task, *trial.assembly.task.rung_tasks)[-1]

    def batch(step, faded):
        return training_batch(task, trial.train, aids_of(trial.task), step, faded, 32)

    assert crc([rows(batch(*at)) for at in ((0, 0), (3, 100), (7, 250))]) == RELEASED[name][2]
