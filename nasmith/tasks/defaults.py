"""Default training settings, which depend on the task and on whether the weights are pretrained."""

from collections.abc import Mapping
from typing import NamedTuple


class TrainingDefaults(NamedTuple):
    optimizer: str = "muon"
    learning_rates: Mapping[str, float] = {"muon": 0.02, "adamw": 0.01, "sgd": 0.1}
    batch_size: Mapping[str, int] = {"cpu": 64, "cuda": 256}
    trial_samples: Mapping[str, int] = {"cpu": 8_000, "cuda": 100_000}
    """The number of training samples in a level 0 trial, unless the dataset or the budget allows fewer."""
    shift: float = 0.1
    zoom: float = 0
    crop: float = 0
    min_epochs: int = 20
    """The default `max_work` admits the networks that final training can train for this many epochs."""
    max_epochs: int = 200
    """The epochs beyond which further training adds little."""
    export_seconds: float = 3


FROM_SCRATCH = TrainingDefaults()
FINE_TUNING = TrainingDefaults(
    optimizer="adamw",
    learning_rates={"muon": 0.002, "adamw": 0.001, "sgd": 0.01},
    batch_size={"cpu": 32, "cuda": 128},
    trial_samples={"cpu": 1_600, "cuda": 20_000},
    shift=0,
    crop=0.7,
    min_epochs=5,
    max_epochs=40,
    export_seconds=5,
)
DENSE_PREDICTION = TrainingDefaults(
    learning_rates={"muon": 0.01, "adamw": 0.003, "sgd": 0.02},
    batch_size={"cpu": 4, "cuda": 16},
    trial_samples={"cpu": 1_000, "cuda": 20_000},
    zoom=0.25,
    min_epochs=12,
    max_epochs=100,
    export_seconds=25,
)
