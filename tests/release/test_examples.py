"""Every example that a reader meets runs: the Python blocks of the README and docs, and the docstrings' examples."""

import doctest
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import sortinterp as si

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(
    r"(?P<skip>^ *<!-- not run: .+ -->\n)?^(?P<indent> *)```python\b.*\n(?P<code>(?s:.*?))^(?P=indent)```", re.MULTILINE
)


def python_blocks(text):
    """The code of each block that is meant to run, padded so that a traceback names its line in the page."""
    return [
        "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])
        for block in BLOCK.finditer(text)
        if not block["skip"]
    ]


PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if python_blocks(page.read_text())
]
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "sortinterp").rglob("*.py"))
    if ">>> " in file.read_text()
]
# The only examples that may be marked +SKIP: one needs Tracr, and test_installs.py runs the other's study.
SKIPPED = {"sortinterp.rasp.tracr_import.from_tracr", "sortinterp.workflows.reproduce.reproduce"}


def test_only_marked_blocks_are_skipped():
    text = "```python\na\n```\n<!-- not run: why -->\n```python\nb\n```\n```sh\nc\n```\n  ```python\n  d\n  ```\n"
    assert python_blocks(text) == ["\na\n", "\n" * 11 + "d\n"]


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in python_blocks((ROOT / page).read_text()):
        exec(compile(code, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_give_what_they_show(name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    found = doctest.DocTestFinder().find(importlib.import_module(name), globs={"si": si, "np": np})
    docstrings = [docstring for docstring in found if docstring.examples]
    assert docstrings
    for docstring in docstrings:
        assert docstring.name in SKIPPED or "+SKIP" not in docstring.docstring
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        runner.run(docstring)
    assert runner.failures == 0


def test_every_public_function_has_an_example():
    exports = {f"{p.__name__}.{name}": getattr(p, name) for p in (si, si.views, si.rasp) for name in p.__all__}
    functions = {name: member for name, member in exports.items() if inspect.isfunction(inspect.unwrap(member))}
    assert "sortinterp.train_agent" in functions
    assert [name for name, each in functions.items() if not re.search(r"Example:\s+>>> ", each.__doc__ or "")] == []
