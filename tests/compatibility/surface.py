"""Describes the REST API and the command line as sets of names."""

import typer.main


def describe_routes(openapi):
    """Return each user route's parameter names and the names of all fields in its bodies, at any depth."""
    schemas = openapi["components"]["schemas"]

    def collect_names(node, visited):
        if isinstance(node, dict):
            if (name := node.get("$ref", "").rpartition("/")[2]) and name not in visited:
                visited.add(name)
                yield from collect_names(schemas[name], visited)
            yield from node.get("properties", ())
            yield from (parameter["name"] for parameter in node.get("parameters", ()))
            yield from map(str, node.get("enum", ()))
            node = list(node.values())
        if isinstance(node, list):
            for child in node:
                yield from collect_names(child, visited)

    return {
        f"{method.upper()} {path}": " ".join(sorted(set(collect_names(operation, set()))))
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
        if "controller" not in operation.get("tags", ())
    }


def describe_commands(app):
    """Return each command's option names."""

    def walk(name, command):
        options = (option for parameter in command.params for option in parameter.opts)
        yield name, " ".join(sorted(option for option in options if option.startswith("-")))
        for child_name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {child_name}", child)

    return dict(walk("nasmith", typer.main.get_command(app)))
