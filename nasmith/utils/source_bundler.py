"""Extracts definitions, with all that they refer to, as Python source that runs without their package."""

import ast
import inspect
from collections import defaultdict
from functools import cache
from importlib import import_module
from typing import NamedTuple


class _Statement(NamedTuple):
    node: ast.stmt
    text: str


def bundle_definitions(*classes: type) -> str:
    """Return the source of `classes` and of the module-level names that they use, transitively.

    A name imported from nasmith, or from the package of one of `classes`, is inlined. Other imports stay.
    Raises `ValueError` if two modules define one name, or if an inlined name is imported under an alias.
    """
    inlined_packages = {"nasmith", *(cls.__module__.partition(".")[0] for cls in classes)}
    imports, definitions = list[str](), dict[str, tuple[str, _Statement]]()

    def include_name(module: str, name: str) -> None:
        node, text = _index_module(module).get(name) or (None, "")
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in inlined_packages:
            (alias,) = node.names
            if alias.asname:
                raise ValueError(f"cannot export {module}: it imports {alias.name} as {alias.asname}")
            include_name(node.module or "", name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imports.append(text)
        elif node and name not in definitions:
            definitions[name] = module, _Statement(node, text)
            for child in ast.walk(node):
                if isinstance(child, ast.Name):
                    include_name(module, child.id)
        elif node and definitions[name][0] != module:
            raise ValueError(f"cannot export {name}: both {module} and {definitions[name][0]} define it")

    @cache
    def get_import_depth(module: str) -> int:
        nodes = (node for node, _ in _index_module(module).values() if isinstance(node, ast.ImportFrom))
        imported = {node.module for node in nodes} & {module for module, _ in definitions.values()}
        return 1 + max(map(get_import_depth, imported), default=0)

    for cls in classes:
        include_name(cls.__module__, cls.__name__)
    # A module's definitions follow those of the modules that it imports.
    entries = {(get_import_depth(m), m, node.lineno, text) for m, (node, text) in definitions.values()}
    return join_sources(*imports, *(text for *_, text in sorted(entries)))


def join_sources(*sources: str) -> str:
    """Concatenate `sources`, with their top-level imports merged at the start."""
    modules, names_by_module, bodies = set[str](), defaultdict[str, set[str]](set), []
    for source in sources:
        lines = source.splitlines(keepends=True)
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = names_by_module[node.module or ""] if isinstance(node, ast.ImportFrom) else modules
                names.update(map(ast.unparse, node.names))
                del lines[node.lineno - 1 : node.end_lineno]
        bodies.append("".join(lines).strip())
    imports = ["from __future__ import annotations\n", *(f"import {module}" for module in sorted(modules))]
    for module in sorted(names_by_module.keys() - {"__future__"}):
        imports.append(f"from {module} import {', '.join(sorted(names_by_module[module]))}")
    return "\n\n\n".join(["\n".join(imports), *filter(None, bodies)]) + "\n"


@cache
def _index_module(module: str) -> dict[str, _Statement]:
    """Return the top-level statement that binds each name in `module`. Imports are split by name."""
    source, statements = inspect.getsource(import_module(module)), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single_import = type(node)(**{**vars(node), "names": [alias]})
                name = alias.asname or alias.name.partition(".")[0]
                statements[name] = _Statement(single_import, ast.unparse(single_import))
            continue
        first_line = min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))
        statement = _Statement(node, "\n".join(source.splitlines()[first_line - 1 : node.end_lineno]))
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            statements[node.name] = statement
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            statements |= {target.id: statement for target in targets}
    return statements
