"""The running product of elements of a solvable group, from counters alone.

Let G = N[0] > N[1] > ... > 1 be the derived series, and P[t] = g[1] ... g[t] the product. Suppose
that each position knows P[t] up to N[j], as P[t] = n[t] R[t] with n[t] in N[j], and R[t] a fixed
member of its coset. Then

    n[t] = n[t - 1] * (R[t - 1] g[t] R[t]^-1),

and each position can work out its own factor, since R[t - 1] stands for R[t] g[t]^-1. Up to
N[j + 1] these factors commute, so counting them gives P[t] up to N[j + 1].
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from atrpp_jax.circuits.rules import Amounts, RuleCircuit, Variable, bits
from atrpp_jax.tasks.automata import algebra
from atrpp_jax.tasks.automata.holonomy import Permutation


def product(*permutations: Permutation) -> Permutation:
    """First the first, then the second, and so on."""
    return reduce(lambda first, then: tuple(then[place] for place in first), permutations)


def inverse(permutation: Permutation) -> Permutation:
    """The permutation that undoes it."""
    return tuple(np.argsort(permutation).tolist())


class Quotient(NamedTuple):
    """N[j] / N[j + 1], as counters. Cosets go by their least member."""

    orders: list[int]  # Of the generators.
    element: dict[tuple[int, ...], Permutation]  # For each count of the generators, their product.
    counts: dict[Permutation, tuple[int, ...]]  # For each coset, counts that give it.


class GroupProduct:
    """Adds two blocks to a circuit for each step of the derived series."""

    def __init__(self, plan: RuleCircuit, generators: Sequence[Permutation]) -> None:
        group = algebra.semigroup(generators)
        if group is None:
            raise plan.too_large(f"one of its groups has over {algebra.MAX_ELEMENTS:,} elements")
        series = [
            sorted(tuple(member.tolist()) for member in subgroup.values())
            for subgroup in algebra.derived_series(group)
        ]
        self.plan, self.elements = plan, series[0]
        self.identity = self.elements[0]
        self.is_solvable = len(series[-1]) == 1
        self._cosets = [_least_members(self.elements, subgroup) for subgroup in series]
        self._quotients = list(map(_quotient, series, self._cosets[1:]))
        self._increments = [plan.take(len(each.orders)).tolist() for each in self._quotients]

    def first_increments(self, factor: Permutation) -> Amounts:
        """What a position must have written, before `multiply`, if this is its g[t]."""
        return self._increments_for(0, self.identity, factor)

    def multiply(
        self,
        choice: Variable,
        factors: Sequence[Permutation],
        write: Callable[[int, Permutation], Amounts],
    ) -> None:
        """Writes `write(choice, P[t])`, where g[t] is `factors[choice]`, and g[0] the identity."""
        plan = self.plan
        known: Variable = ()
        cosets = [self.identity]  # What each value of `known` stands for.
        for step, quotient in enumerate(self._quotients):
            counters = self._count(step)
            finer = sorted(set(self._cosets[step + 1].values()))
            number = {coset: index for index, coset in enumerate(finer)}
            is_last = step == len(self._quotients) - 1
            now_known = () if is_last else plan.variable(len(finer))
            plan.attend()
            for (index, coset), counts in itertools.product(enumerate(cosets), quotient.element):
                so_far = self._cosets[step + 1][product(quotient.element[counts], coset)]
                when = {known: index, **dict(zip(counters, counts, strict=True))}
                plan.rule(when, bits(now_known, number[so_far]))
                for chosen, factor in enumerate(factors):
                    if is_last:
                        outputs = write(chosen, so_far)
                    else:
                        outputs = self._increments_for(step + 1, so_far, factor)
                    plan.rule({**when, choice: chosen}, outputs)
            known, cosets = now_known, finer

    def _count(self, step: int) -> list[Variable]:
        """A block that adds up each generator's increments, modulo its order."""
        plan, quotient = self.plan, self._quotients[step]
        totals = plan.take(len(quotient.orders)).tolist()
        plan.attend(plan.running_sums(dict(zip(self._increments[step], totals, strict=True))))
        counters = [plan.variable(order) for order in quotient.orders]
        for total, counter, order in zip(totals, counters, quotient.orders, strict=True):
            sums = range((order - 1) * plan.language.length)
            plan.by_value({total: 1.0}, sums, [bits(counter, count) for count in range(order)])
        return counters

    def _increments_for(self, step: int, coset: Permutation, factor: Permutation) -> Amounts:
        if not self._quotients:
            return {}
        before = self._cosets[step][product(coset, inverse(factor))]
        own = self._cosets[step + 1][product(before, factor, inverse(coset))]
        return dict(zip(self._increments[step], self._quotients[step].counts[own], strict=True))


def _least_members(
    group: Iterable[Permutation], subgroup: Sequence[Permutation]
) -> dict[Permutation, Permutation]:
    """For each member of a sorted group, the first of its coset. The identity comes first."""
    least: dict[Permutation, Permutation] = {}
    for member in group:
        if member not in least:
            least |= {product(inner, member): member for inner in subgroup}
    return least


def _quotient(group: Sequence[Permutation], coset_of: dict[Permutation, Permutation]) -> Quotient:
    identity = group[0]

    def powers(generator: Permutation) -> list[Permutation]:
        found = [identity]
        while (power := coset_of[product(found[-1], generator)]) != identity:
            found.append(power)
        return found

    orders = []
    element: dict[tuple[int, ...], Permutation] = {(): identity}
    cosets = sorted({coset_of[member] for member in group})
    for candidate in sorted(cosets, key=lambda coset: -len(powers(coset))):
        if candidate not in element.values():
            orders.append(len(powers(candidate)))
            element = {
                (*counts, count): coset_of[product(member, power)]
                for counts, member in element.items()
                for count, power in enumerate(powers(candidate))
            }
    counts = {member: counts for counts, member in reversed(element.items())}
    return Quotient(orders, element, counts)
