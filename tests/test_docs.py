import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lodserve_server.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_operator_reference_is_current():
    fresh = subprocess.check_output(
        [sys.executable, ROOT / "docs/generate_operators.py"], text=True
    )
    assert (ROOT / "docs/operators.md").read_text() == fresh, "run `make docs`"


def test_every_flag_of_the_server_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    for setting in dataclasses.fields(Settings):
        assert f"| `--{setting.name.replace('_', '-')}`" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists(), link


def test_the_python_example_of_the_readme_runs(server, capsys):
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    exec(code.replace("localhost:8001", server.address), {})
    assert "0.665" in capsys.readouterr().out
