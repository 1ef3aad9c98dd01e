import jax
import pytest

from atrpp_jax.tasks.ancestry.rejection import first_accepted


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("first", [0, 5, 15, 16, 100])
def test_the_first_accepted_proposal_is_the_same_however_many_are_made_at_once(
    backend, first, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    proposal, accepted = first_accepted(lambda number: (3 * number, number >= first))
    assert (proposal, accepted) == (3 * first, True)


def test_it_gives_up_if_none_is_accepted():
    assert not first_accepted(lambda number: (number, number < 0))[1]
