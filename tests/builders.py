"""Small tasks and models that several test files share, so that they share compilations too."""

from functools import cache

import jax
import numpy as np

from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.embedding import Vocabulary
from atrpp_jax.running.resolve.assembly import assemble
from atrpp_jax.settings import parse
from atrpp_jax.tasks.registry import make_task, parse_task
from atrpp_jax.training import padding
from atrpp_jax.training.sampling import Sampler, order_of

TOKENS, ANSWERS = 11, 7
VOCABULARY = Vocabulary(np.arange(TOKENS)[:, None], ANSWERS, length=128, query_marker=TOKENS - 1)


def task(name="atrpp", **fields):
    return make_task(parse_task({"name": name, **fields}))


def small_config(name, **fields):
    sizes = {"layers": 2, "width": 12, "heads": 2, "state_size": 4, "chunk_size": 8, "mlp_ratio": 1}
    return parse(ModelConfig, {"name": name, **sizes, **fields}, "model")


@cache
def random_model(config, vocabulary=VOCABULARY):
    """Every parameter is random, so that no path hides behind a zero or a one."""
    model = Backbone(config, vocabulary)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    return model, _drawn(shapes)


def random_mixer(config):
    """The first block's mixer alone, and its random weights. It is quicker to trace."""
    mixer = Backbone(config, VOCABULARY).mixers[0]
    x = np.zeros((1, 1, config.width), np.float32)
    return mixer, _drawn(jax.eval_shape(mixer.init, jax.random.key(0), x, None)["params"])


def _drawn(shapes):
    random = np.random.RandomState(0)

    def draw(path, leaf):
        scale = leaf.shape[0] ** -0.5 if path[-1].key == "kernel" else 0.7
        return (scale * random.randn(*leaf.shape)).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)


def assembled(task_fields, **model):
    task_config = task(**task_fields).config
    return assemble(task_config, parse(ModelConfig, model, "model"))


def random_tokens(batch, time, seed=0):
    return np.random.RandomState(seed).randint(TOKENS, size=(batch, time)).astype(np.int32)


def training_batch(task, config, aids, step, curriculum_step, rows):
    """The first rows of what a trial reads at that step."""
    order = order_of(task, config, aids, step, curriculum_step)
    return Sampler(task, tuple(range(rows))).draw([order])[0]


def blank_batch(program):
    """For tests that trace a step, and do not run it."""
    return padding.blank((program.config.batch_size,), padding.padded_shape(program, 0))
