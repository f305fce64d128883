"""The constrained field types and the page wrapper that the REST schemas share."""

from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from nasmith.config import Schema
from nasmith.utils.units import parse_count, parse_duration


def _truncate_message(text: str) -> str:
    """Remove NULs, which SQL text cannot store, and shorten a long `text` instead of rejecting it."""
    text = text.replace("\0", "")
    return text if len(text) <= 4000 else f"{text[:2000]} ... {text[-1900:]}"


Message = Annotated[str, Field(min_length=1), AfterValidator(_truncate_message)]
ShortString = Annotated[str, Field(max_length=100)]
NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]
BoundedFloat = Annotated[float, Field(ge=-1e100, le=1e100)]
Curve = Annotated[list[tuple[BoundedFloat, BoundedFloat]], Field(max_length=200)]
Count = Annotated[int, Field(gt=0, le=10**15), BeforeValidator(parse_count, json_schema_input_type=int | str)]
Seconds = Annotated[
    float, Field(gt=0, le=10**9), BeforeValidator(parse_duration, json_schema_input_type=float | str)
]
ItemT = TypeVar("ItemT")


class Page(Schema, Generic[ItemT]):
    items: list[ItemT]
    next: str | None = None
    """The `cursor` parameter for the next page. It is null on the last page."""
