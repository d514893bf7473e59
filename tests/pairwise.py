"""Seeded pairwise sampling: a few cases in which every two levels of two factors occur together."""

import random
from itertools import combinations, product

_CANDIDATE_COUNT = 300


def sample_cases(factors, required=(), seed=0):
    """Returns dicts with one level of each factor. `factors` maps names to lists of levels.

    `required` holds partial cases, of any number of factors, that must occur too.
    """
    rng = random.Random(seed)
    uncovered = [*required, *list_pairs(factors)]
    cases = []
    while uncovered:
        candidates = [_draw_case(factors, uncovered, rng) for _ in range(_CANDIDATE_COUNT)]
        best = max(candidates, key=lambda case: sum(contains(case, part) for part in uncovered))
        cases.append(best)
        uncovered = [part for part in uncovered if not contains(best, part)]
    return cases


def list_pairs(factors):
    return [
        dict(zip(names, levels, strict=True))
        for names in combinations(factors, 2)
        for levels in product(*(factors[name] for name in names))
    ]


def contains(case, partial_case):
    return partial_case.items() <= case.items()


def _draw_case(factors, uncovered, rng):
    """A random case that contains the first of `uncovered`, and several others if they fit."""
    case = {name: rng.choice(levels) for name, levels in factors.items()}
    for part in [*rng.choices(uncovered, k=len(factors)), uncovered[0]]:
        case |= part
    return case
