import os
import tempfile

# Tests run small arrays a few times each, so compiling fast matters more than running fast.
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["NO_GCE_CHECK"] = "true"  # TFDS must not look for a cloud around it.
# Commands under test share a cache of compiled programs, and leave the user's own alone.
_CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import jax
from absl import logging
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
logging.set_verbosity(logging.ERROR)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
