import pytest

from atrpp_jax.tasks.ancestry.rejection import first_accepted


@pytest.mark.parametrize("first", [0, 5, 100])
def test_it_gives_the_first_accepted_proposal(first):
    proposal, accepted = first_accepted(lambda number: (3 * number, number >= first))
    assert (proposal, accepted) == (3 * first, True)


def test_it_gives_up_if_none_is_accepted():
    assert not first_accepted(lambda number: (number, number < 0))[1]
