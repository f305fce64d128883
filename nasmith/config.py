"""The base class of all typed settings."""

import ast
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from nasmith.errors import SpecError
from nasmith.storable import describe_invalid_text


@cache
def _read_field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstrings of the fields that `cls` itself declares, by field name."""
    docstrings = {}
    with suppress(OSError, TypeError, SyntaxError):  # the class has no source, or is nested
        for statements in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(cls)).body[0])):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings


def _add_field_descriptions(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Copy the docstrings of the fields of `model` into its JSON `schema`.

    Pydantic's `use_attribute_docstrings` reads the source at import time, which slows every command.
    """
    for cls in model.__mro__[: model.__mro__.index(Schema)]:
        for name, text in _read_field_docstrings(cls).items():
            schema["properties"].get(name, {}).setdefault("description", text)


class Schema(BaseModel, json_schema_extra=_add_field_descriptions):
    """A model whose fields' docstrings are their descriptions in the JSON schema and the OpenAPI document."""


class Config(Schema):
    """Immutable settings that reject unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: object, *key_prefix: str) -> Self:
        """Validate `values`, or raise a `SpecError` that names each invalid key, prefixed by `key_prefix`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SpecError(format_validation_errors(error.errors(), *key_prefix)) from error


def format_validation_errors(errors: Iterable[Mapping[str, Any]], *key_prefix: str) -> str:
    """Format the first 10 pydantic `errors` as `key.path: cause`, with `key_prefix` before each path."""
    messages = []
    for error in errors:
        path = ".".join(map(str, (*key_prefix, *error["loc"])))
        cause = "unknown key" if error["type"] == "extra_forbidden" else error["msg"]
        if error["type"] == "string_unicode" and isinstance(error["input"], str):
            cause = describe_invalid_text(error["input"]) or cause
        cause = cause.removeprefix("Value error, ")
        messages.append(f"{path}: {cause}" if path else cause)
    return "; ".join(messages[:10])
