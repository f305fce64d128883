"""Finds decisions that do not affect the reward, such as the operation of a layer beyond the depth."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nasmith.space import Choice

Choices = Mapping[str, Choice]
Region = dict[str, set[Choice]]
"""All architectures that take one of the given options at each decision."""

MAX_DISTANCE = 2
"""Equal rewards of architectures that differ in more decisions than this count as a coincidence."""


def compute_distance(choices: Choices, region: Region) -> int:
    """Return the number of `choices` that are outside `region`."""
    return sum(choice not in region.get(name, ()) for name, choice in choices.items())


def find_plateaus(results: Sequence[tuple[Choices, float]]) -> list[Region]:
    """Return the regions spanned by neighboring `results` with equal rewards that contain no other reward."""
    choices_by_reward = defaultdict(list)
    for choices, reward in results:
        choices_by_reward[reward].append(choices)
    plateaus = []
    for reward, tied_choices in choices_by_reward.items():
        regions: list[Region] = []
        for choices in tied_choices:
            nearby = next((r for r in regions if compute_distance(choices, r) <= MAX_DISTANCE), None)
            if nearby is None:
                regions.append(nearby := {})
            for name, choice in choices.items():
                nearby.setdefault(name, set()).add(choice)
        plateaus += [
            region
            for region in regions
            if any(len(options) > 1 for options in region.values())
            and all(other == reward or compute_distance(choices, region) for choices, other in results)
        ]
    return plateaus
