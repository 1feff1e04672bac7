"""Compiled code on disk does not outlive the source that it came from."""

import subprocess
import sys

import pytest

CALLER = """
from stochapprox._jit import jit
from callee import dose

@jit
def predict():
    return dose()

print(predict(), sum(predict.stats.cache_hits.values()))
"""
CALLEE = "from stochapprox._jit import jit\n\n@jit\ndef dose():\n    return {}\n"


@pytest.mark.slow
def test_a_change_in_a_neighbouring_file_compiles_again(tmp_path):
    def prediction_and_cache_hits(dose):
        (tmp_path / "callee.py").write_text(CALLEE.format(dose))
        return subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True).split()

    (tmp_path / "caller.py").write_text(CALLER)
    results = [prediction_and_cache_hits(dose) for dose in (10, 10, 200)]
    assert results == [["10", "0"], ["10", "1"], ["200", "0"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "numba.core.caching.IndexDataCacheFile._open_for_write = refuse",
        "tempfile.TemporaryFile = refuse",  # with which Numba probes a folder
    ],
    ids=["full disk", "read-only folder"],
)
def test_a_damaged_cache_is_replaced_and_one_that_cannot_be_written_is_done_without(
    fault, tmp_path
):
    def cache_hits():
        output = subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True)
        assert output.split()[0] == "10"
        return int(output.split()[1])

    def damage():
        for file in tmp_path.rglob("caller*.nb?"):
            file.write_bytes(file.read_bytes()[:20])

    (tmp_path / "callee.py").write_text(CALLEE.format(10))
    faulty = "import numba, os, tempfile\ndef refuse(*_, **__): raise OSError(28, 'No space')\n"
    faulty += f"if os.path.exists({str(tmp_path / 'faulty')!r}): {fault}\n"
    (tmp_path / "caller.py").write_text(faulty + CALLER)
    cache_hits()
    damage()
    assert [cache_hits(), cache_hits()] == [0, 1]
    damage()
    (tmp_path / "faulty").touch()
    assert cache_hits() == 0
