import shutil
import subprocess
import sys

import pytest
from hands_support import needs_bubblewrap
from support import ROOT


@needs_bubblewrap
def test_example_answers_as_its_readme_shows(gunicorn, tmp_path):
    shutil.copytree(
        ROOT / "examples/analyst", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
    )
    url = gunicorn(None).start().url
    shown = (tmp_path / "README.md").read_text().split("```text\n")[1].split("```")[0]
    from_a_spreadsheet = (tmp_path / "sales.csv").read_text().replace(",", ";") + "Total;;60;2400\n;;;\n"
    (tmp_path / "Sales (Q1).csv").write_text(from_a_spreadsheet, "utf-8-sig", newline="\r\n")
    for name in ("sales.csv", "Sales (Q1).csv"):
        command = [sys.executable, "ask.py", name, "Which region sold most?", "--url", url]
        assert shown in subprocess.check_output(command, text=True)
    assert "revenue: total 2400.00" in shown


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("region,revenue\n,USD\nNorth,4\nSouth,6\n", ["\n2 rows", "revenue USD: total 10,"]),
        ("region,revenue\nNorth,\nSouth,6\n", ["2 rows", "revenue: total 6,"]),
        ("region,revenue\nNorth,4\nWest,n/a\nSouth,6\n", ["3 rows", "not totalled", "'n/a'"]),
    ],
)
def test_summary_counts_no_heading_as_data_and_names_a_stray_cell(tmp_path, table, expected):
    (tmp_path / "table.csv").write_text(table)
    script = ROOT / "examples/analyst/agent/skills/profile-table/scripts/summary.py"
    printed = subprocess.check_output([sys.executable, "-S", script, tmp_path / "table.csv"], text=True)
    assert all(each in printed for each in expected), printed
