import gc
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

from tests import xla_flags

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = xla_flags.for_jaxlib(importlib.metadata.version("jaxlib"))
os.environ["NO_GCE_CHECK"] = "true"  # TFDS must not look for a cloud around it.
# Commands under test share a cache of compiled programs, and leave the user's own alone.
_CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# No test reads the source locations and module names that a program carries for profilers.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["FLAX_PROFILE"] = "false"
# Commands also import the same source, which is several times as fast from bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, on cores that other tests need.

import fsspec
import jax
import pytest
from absl import logging
from hypothesis import settings

from atrpp_jax.interventions.cone import sizes as cone_sizes
from atrpp_jax.models import registry
from atrpp_jax.running import compiled_programs
from atrpp_jax.storage import buckets
from atrpp_jax.tasks.registry import SHIPPED_TASKS, TASKS
from tests.forks import GC_THRESHOLD
from tests.running.object_store import ObjectStore

gc.freeze()
gc.set_threshold(GC_THRESHOLD)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
logging.set_verbosity(logging.ERROR)
cone_sizes.SHORT_ROW = 24  # So that patches start from carries on the short rows of tests too.
cone_sizes.FEW_PATCHES = 0  # And with the few masks of tests.
compiled_programs.release = lambda: None  # Tests share programs. Their commands do release them.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

collect_ignore = [
    "stored",  # Users' config files, which register their code when imported.
    "references",  # These need PyTorch. Name the folder to run them.
]


@pytest.fixture(autouse=True)
def forget_registered_mixers_and_tasks():
    yield
    registry.MIXERS.clear()
    registry.MIXERS.update(registry.SHIPPED)
    for name in TASKS.keys() - SHIPPED_TASKS.keys():
        del TASKS[name]
    TASKS.update(SHIPPED_TASKS)


@pytest.fixture(autouse=True)
def free_compiled_programs():
    """Each takes memory mappings, and XLA aborts a process that passes Linux's limit of 65,530."""
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture
def bucket(monkeypatch):
    """An object store in memory, which stands behind every gs:// path."""
    for name, value in {
        "objects": {},
        "written": [],
        "failing": staticmethod(lambda *_: False),
    }.items():
        monkeypatch.setattr(ObjectStore, name, value, raising=False)
    monkeypatch.setattr(buckets, "client", ObjectStore)
    monkeypatch.setattr(fsspec, "filesystem", None)  # Nothing may reach a real store.
    return ObjectStore
