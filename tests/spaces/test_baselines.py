"""The space of manually designed classifiers."""

import pytest

from nasmith.schemas.data import Problem
from nasmith.space import make_space

CIFAR_10, IMAGENET = Problem(10, (32, 32)), Problem(1000, (224, 224))


@pytest.mark.parametrize(
    ("problem", "encoding", "expected_count"),
    [
        (CIFAR_10, {"family": "resnet", "width": 16, "repeats": 3}, 272_474),
        (IMAGENET, {"family": "mobilenet_v2", "width": 32}, 3_504_872),
        (IMAGENET, {"family": "resnet", "width": 64, "repeats": 2}, 11_689_512),
    ],
)
def test_baseline_has_published_parameter_count(problem, encoding, expected_count):
    assert make_space("handmade", problem=problem).cost(encoding).params == expected_count
