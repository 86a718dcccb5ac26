import re
import subprocess
import sys
from pathlib import Path

import pytest

from lodserve_server.cli.serve import serve
from lodserve_server.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/how-to/*.md")),
]


def test_the_operator_reference_is_current():
    fresh = subprocess.check_output(
        [sys.executable, ROOT / "docs/generate_operators.py"], text=True
    )
    assert (ROOT / "docs/operators.md").read_text() == fresh, "run `make docs`"


def documented_defaults(flag):
    """Its cell in each table that has a column of defaults."""
    for page in PAGES:
        for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
            header, *rows = (
                [cell.strip(" `") for cell in line.split("|")[1:]] for line in table.splitlines()
            )
            if "default" in header:
                yield from (row[header.index("default")] for row in rows if row[0] == flag)


@pytest.mark.parametrize("option", serve.params, ids=lambda option: option.name)
def test_every_flag_of_the_server_is_documented_with_its_default(option):
    stated = list(documented_defaults(option.opts[0]))
    assert stated, "no table of defaults lists it"
    if isinstance(option.show_default, str):
        stated.append(option.show_default)
    default = getattr(Settings, option.name)
    for text in stated:
        if option.is_flag:
            assert not text
        elif default is None:  # The manual may say in words what happens without the flag.
            assert not re.search(r"\d", text)
        else:
            assert option.type(text) == default


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists(), link


def test_the_python_example_of_the_readme_runs(server, capsys):
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    exec(code.replace("localhost:8001", server.address), {})
    assert "0.665" in capsys.readouterr().out
