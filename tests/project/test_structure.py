"""The layout's rules that import-linter cannot see."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stochapprox import _modes

ROOT = Path(__file__).parents[2]
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")}


def nodes(kind):
    for path, tree in SOURCES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_loop_stands_for_an_if():
    loops = [(path, loop) for path, loop in nodes(ast.For) if isinstance(loop.body[-1], ast.Raise)]
    assert [f"{path}:{loop.lineno}" for path, loop in loops] == []


def test_only_one_module_names_a_private_part_of_pytorch():
    private = re.compile(r"\b(torch|nn|dist)(\.\w+)*\._[a-zA-Z]")
    users = {path.name for path in SOURCES if private.search(path.read_text("utf-8"))}
    assert users == {"_private_apis.py"}


def test_each_mode_has_its_own_kernel_code():
    assert sorted(mode.code for mode in _modes.MODES.values()) == list(_modes.KernelCode)


@pytest.mark.parametrize("mode", _modes.MODES.values(), ids=list(_modes.MODES))
def test_a_modes_row_is_consistent(mode):
    assert mode.moment_weights(0.0, 0.0) == (1, 0)
    assert mode.refuses.keys() <= {"beta2", "block", "signal_fraction", "direction"}
    assert _modes.MOMENTUM in mode.state or "signal_fraction" in mode.refuses


def test_the_manuals_copy_of_the_table_of_modes_is_true():
    page = (ROOT / "docs/training/reference.md").read_text("utf-8")
    copy = page.partition("<!-- modes -->\n")[2].partition("\n\n")[0].splitlines()
    assert len(copy) > 2
    assert set(copy) <= set(_modes.markdown_table().splitlines())


@pytest.mark.slow
def test_the_statistics_tests_load_without_pytorch():
    code = """
import sys, pytest
status = pytest.main(["--collect-only", "-qq", "tests/stats"])
sys.exit(status or "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
