"""The source bundler, on a package that each test writes."""

import importlib
import sys
import textwrap
import uuid

import pytest

from nasmith.utils.source_bundler import bundle_definitions, join_sources


@pytest.fixture
def bundle_package(tmp_path, monkeypatch):
    """Return a function that writes modules by name and bundles `main.Main`. PACKAGE is their package."""
    package = f"package_{uuid.uuid4().hex}"
    (tmp_path / package).mkdir()

    def bundle_modules(**sources):
        for name, source in sources.items():
            (tmp_path / package / f"{name}.py").write_text(
                textwrap.dedent(source).replace("PACKAGE", package)
            )
        monkeypatch.syspath_prepend(tmp_path)
        source = bundle_definitions(importlib.import_module(f"{package}.main").Main)
        assert package not in source
        return source

    yield bundle_modules
    for name in [name for name in sys.modules if name.startswith(package)]:
        del sys.modules[name]


def execute_source(source):
    exec(source, scope := {})
    return scope


def test_bundle_handles_multi_paragraph_docstrings(bundle_package):
    main = '''
        """The module's summary.

        import this_line_is_prose
        """

        class Main:
            """The class's summary.

            from prose import nothing
            """
    '''
    source = bundle_package(main=main)
    assert "this_line_is_prose" not in source
    assert "from prose import nothing" in execute_source(source)["Main"].__doc__


def test_bundle_keeps_only_used_names_of_wrapped_imports(bundle_package):
    main = """
        from math import (
            ceil,
            floor,
        )

        from PACKAGE.utilities import (
            UNUSED,
            scale_value,
        )

        class Main:
            value = floor(scale_value(1.3))
    """
    utilities = """
        import operator as op

        FACTOR, OFFSET = 2, 10
        UNUSED = 0

        def scale_value(x):
            return op.mul(FACTOR, x) + OFFSET
    """
    source = bundle_package(main=main, utilities=utilities)
    scope = execute_source(source)
    assert scope["Main"].value == 12
    assert not scope.keys() & {"ceil", "UNUSED"}
    assert source.count("FACTOR, OFFSET =") == 1


def test_bundle_includes_decorators_and_their_definitions(bundle_package):
    main = """
        from functools import total_ordering

        def set_label(label):
            return lambda cls: setattr(cls, "label", label) or cls

        @set_label(
            "decorated",
        )
        @total_ordering
        class Main:
            def __lt__(self, other):
                return True
    """
    main_class = execute_source(bundle_package(main=main))["Main"]
    assert main_class.label == "decorated"
    assert main_class() <= main_class()


def test_bundle_rejects_name_defined_in_two_modules(bundle_package):
    main = """
        from PACKAGE.base import Base

        WIDTH = 1

        class Main(Base):
            width = WIDTH
    """
    with pytest.raises(ValueError, match=r"cannot export WIDTH: both \S+ and \S+ define it"):
        bundle_package(main=main, base="WIDTH = 2\nclass Base:\n    base_width = WIDTH")


def test_bundle_rejects_aliased_import_from_package(bundle_package):
    main = "from PACKAGE.base import Base as Parent\nclass Main(Parent): ..."
    with pytest.raises(ValueError, match="imports Base as Parent"):
        bundle_package(main=main, base="class Base: ...")


def test_join_sources_merges_only_top_level_imports():
    first = "from math import (\n    floor,\n)\nimport os\nA = 1"
    second = "from math import ceil, floor\ndef f():\n    import sys"
    assert list(filter(None, join_sources(first, second).splitlines())) == [
        "from __future__ import annotations",
        "import os",
        "from math import ceil, floor",
        "A = 1",
        "def f():",
        "    import sys",
    ]
