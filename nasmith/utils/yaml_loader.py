"""Parses YAML 1.2 and JSON, with limits on size and depth."""

import json
import math
import re
from collections import Counter
from typing import Any

import yaml

from nasmith.errors import SpecError

MAX_VALUES = 500_000
"""The maximum number of values in a document, after aliases are expanded."""
MAX_DEPTH = 100
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def _create_node_error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _LiteralLoader(yaml.BaseLoader):
    """Loads every scalar as a string."""


class _Loader(yaml.SafeLoader):
    """Resolves scalars as YAML 1.2 does, and rejects duplicate keys and types that JSON lacks.

    In YAML 1.1, `1e-3` is a string, `no` is false, `010` is 8 and `10:00` is 600.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        tag = node.tag.replace("tag:yaml.org,2002:", "!!")
        if tag in ("!!binary", "!!timestamp", "!!set", "!!omap", "!!pairs"):  # JSON has no such types
            raise _create_node_error(node, f"{tag} is not supported")
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError) as error:
            raise _create_node_error(node, f"{node.value!r:.60} is not a valid {tag}") from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise _create_node_error(key, f"{key.value} is given twice")
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,30}",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _construct_string(loader: Any, node: yaml.Node) -> str:
    """Join the surrogate pairs with which JSON escapes a character above U+FFFF."""
    text: str = loader.construct_scalar(node)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(_construct_string(loader, node)))
_Loader.add_constructor("tag:yaml.org,2002:str", _construct_string)
_LiteralLoader.add_constructor("tag:yaml.org,2002:str", _construct_string)


def parse_yaml(text: str | bytes, source: str, *, keep_strings: bool = False) -> Any:
    """Parse `text` as YAML, with every scalar as a string if `keep_strings`. `source` names it in errors."""
    try:
        value = yaml.load(text, _LiteralLoader if keep_strings else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecError(f"{source}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise SpecError(f"{source} is not UTF-8 text: {str(error).splitlines()[0]}") from error
    except (RecursionError, ValueError, OverflowError) as error:
        raise SpecError(f"{source} cannot be read: {error}") from error
    _validate_values(value, source)
    return value


def parse_json(content: bytes, source: str) -> Any:
    """Parse `content` as JSON, rejecting duplicate keys. `source` names it in errors."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{key} is given twice")
        return dict(pairs)

    try:
        value = json.loads(content, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise SpecError(f"{source}, {position}: invalid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise SpecError(f"{source} is not UTF-8 text: {error}") from error
    except (RecursionError, ValueError) as error:
        raise SpecError(f"{source} cannot be read: {error}") from error
    _validate_values(value, source)
    return value


def _validate_values(value: Any, source: str) -> None:
    """Reject what cannot be sent as JSON: too many or too deeply nested values, NaN and lone surrogates."""
    unvisited, value_count = [(value, 0)], 0
    while unvisited:
        item, depth = unvisited.pop()
        if isinstance(item, dict | list):
            if depth >= MAX_DEPTH:
                raise SpecError(f"{source} is nested more than {MAX_DEPTH} deep")
            if (value_count := value_count + len(item)) > MAX_VALUES:
                raise SpecError(f"{source} has more than {MAX_VALUES:,} values")
            children = [*item, *item.values()] if isinstance(item, dict) else item
            unvisited += ((child, depth + 1) for child in children)
        elif isinstance(item, float) and not math.isfinite(item):
            raise SpecError(f"{source}: {item} is not a finite number")
        elif isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
            raise SpecError(f"{source}: {item!a:.60} has an unpaired surrogate, which is not valid Unicode")
