"""A space declared in the job itself, for use with an external trainer."""

from functools import cached_property
from typing import Annotated

from pydantic import Field, field_validator

from nasmith.config import Config
from nasmith.space import Choice, Chooser, Decision, Encoding, Space

Options = Annotated[tuple[Choice, ...], Field(min_length=1, max_length=1024)]


class ChoicesConfig(Config):
    decisions: dict[str, Options] = Field(min_length=1, max_length=256)

    @field_validator("decisions")
    @classmethod
    def _validate_unique_options(cls, decisions: dict[str, Options]) -> dict[str, Options]:
        for name, options in decisions.items():
            if len(set(options)) < len(options):
                raise ValueError(f"{name} has a duplicate option (true equals 1, and false equals 0)")
        return decisions


class _HashedOptions(tuple[Choice, ...]):
    """A tuple with constant-time `in`, which agents evaluate for every decision of a proposal."""

    @cached_property
    def _members(self) -> frozenset[Choice]:
        return frozenset(self)

    def __contains__(self, value: object) -> bool:
        return value in self._members if isinstance(value, Choice) else super().__contains__(value)


class ChoicesSpace(Space[ChoicesConfig]):
    """Independent named decisions, each with a list of options."""

    config_type = ChoicesConfig

    @cached_property
    def _decisions(self) -> list[Decision]:
        return [Decision(name, _HashedOptions(options)) for name, options in self.config.decisions.items()]

    def sample(self, choose: Chooser) -> Encoding:
        return {decision.name: choose(decision) for decision in self._decisions}
