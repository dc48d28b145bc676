"""The tiers, as pytest selects them from a small suite."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT

SUITE = """
import subprocess
import pytest

class Server:
    def start(self):
        subprocess.run(["true"])

@pytest.fixture
def server():
    return lambda: Server()

def test_plain(): pass
def test_fixture(server): pass
def test_helper(): Server()

@pytest.mark.slow
def test_slow(): pass

@pytest.mark.gate
def test_pinned(server): pass

@pytest.mark.any_platform
@pytest.mark.parametrize("name", ["slack", "github"])
def test_matrix(name): pass
"""
QUICK = {"plain", "matrix[slack]"}


@pytest.mark.gate
@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        (["--tier", "quick"], QUICK),
        (["--tier", "gate"], QUICK | {"pinned"}),
        ([], QUICK | {"pinned", "fixture", "helper", "slow", "matrix[github]"}),
    ],
)
def test_each_tier_selects_its_tests(tmp_path, monkeypatch, options, chosen):
    shutil.copy(ROOT / "tests/tiers.py", tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tiers", "--collect-only", "-q", *options]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert {line.partition("::test_")[2] for line in lines if line.startswith("test_suite.py::")} == chosen
