import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.running.memory_tokens import WithMemory
from atrpp_jax.tasks.pairs import draw_pairs
from tests import builders, solver


@pytest.mark.parametrize("where", ["before", "between"])
def test_memory_tokens_are_all_that_changes(where):
    plain = builders.task()
    task = WithMemory(task=plain, count=2, where=where)
    rows = zip(
        *(solver.rows(version, version.examples("test", 0, 32)) for version in (plain, task)),
        strict=True,
    )
    for (tokens, _), (longer, targets) in rows:
        at = tokens.index("EOS") if where == "between" else 0
        assert longer == [*tokens[:at], "MEM:0", "MEM:1", *tokens[at:]]
        assert solver.read(longer).answers == targets
    before, after = (draw_pairs(version, "test", "pointer", 1, 0, 8) for version in (plain, task))
    is_memory = after.clean.tokens >= len(plain.token_parts)
    assert np.array_equal(after.roles[~is_memory], before.roles.ravel())
    assert {task.role_names(1)[role] for role in after.roles[is_memory]} == {"memory/MEM"}


def test_a_task_without_a_query_has_no_between():
    with pytest.raises(InputError, match="use 'before'"):
        WithMemory(task=builders.task("flipflop"), count=2, where="between")
