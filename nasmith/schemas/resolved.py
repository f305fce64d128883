"""A job and a recipe after preparation, when every default has a value."""

from typing import Any, Literal, Self

from nasmith.schemas.data import DataSummary, Problem
from nasmith.schemas.job import Hardware, Job
from nasmith.schemas.job_spec import Augment, Recipe


class ResolvedAugment(Augment):
    flip: bool
    shift: float
    zoom: float


class ResolvedRecipe(Recipe):
    images: int
    epochs: float
    val_images: int
    batch_size: int
    optimizer: Literal["muon", "adamw", "sgd"]
    lr: float
    augment: ResolvedAugment

    @classmethod
    def from_recipe(cls, recipe: Recipe, **changes: Any) -> Self:
        """Return `recipe` with `changes`. Raises `ValidationError` if a setting is still unset."""
        return cls.model_validate(recipe.model_dump(include=set(Recipe.model_fields)) | changes)


class ResolvedJob(Job):
    """A job with data that is past `preparing`."""

    data: DataSummary
    hardware: Hardware

    @classmethod
    def from_job(cls, job: Job) -> Self:
        return cls.model_validate(dict(job))

    @property
    def problem(self) -> Problem:
        return self.data.problem

    def get_final_recipe(self, epochs: float = 1) -> ResolvedRecipe:
        """Return the recipe of final training. `epochs` is planned only after the search."""
        return ResolvedRecipe.from_recipe(self.spec.final, epochs=epochs)
