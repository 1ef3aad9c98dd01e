"""Chooses a learning rate from the scores of one seed, which is not among those that are scored."""

from __future__ import annotations

from collections.abc import Mapping

from atrpp_jax.leaderboard.protocol import FIRST_RATES, RATES

_TIE = 0.01  # Of the scale. Models at chance differ by about this much.


def best_rate(shares: Mapping[float, float]) -> float:
    """The middle one of the rates that tie for the best score, each as a share of the top score.

    Of two in the middle, it is the one that is further from the ends of the search.

    >>> best_rate({0.0016: 0.2, 0.004: 0.995, 0.01: 1.0, 0.025: 1.0, 0.0625: 0.0})
    0.01
    """
    rates = sorted(shares)
    tied = [
        place for place, rate in enumerate(rates) if shares[rate] >= max(shares.values()) - _TIE
    ]
    middle = tied[(len(tied) - 1) // 2], tied[len(tied) // 2]
    return rates[min(middle, key=lambda place: abs(place - (len(rates) - 1) / 2))]


def searched_rates(shares: Mapping[float, float]) -> list[float]:
    """The rates that the search needs, as far as these scores tell. It is over if they have all.

    While the best is the lowest or the highest so far, the next one beyond it joins them.
    """
    rates = list(FIRST_RATES)
    while all(rate in shares for rate in rates):
        best = best_rate({rate: shares[rate] for rate in rates})
        if best == rates[0] != RATES[0]:
            rates.insert(0, RATES[RATES.index(best) - 1])
        elif best == rates[-1] != RATES[-1]:
            rates.append(RATES[RATES.index(best) + 1])
        else:
            break
    return rates
