import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_model_page_quotes_the_source():
    source = " ".join(" ".join(path.read_text() for path in (ROOT / "hnp_pyro").rglob("*.py")).split())
    blocks = python_blocks("docs/model.md")
    assert blocks
    assert [block for block in blocks if " ".join(block.split()) not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("gp_regression.py --steps 5 --out figure.png", "exact GP -1."),
        ("new_group.py figure.png", "It reached"),
        ("classification.py --steps 5", "% correct"),
        ("custom_prior.py 2", "95% coverage"),
        ("custom_guide.py 2", "95% coverage"),
        ("nuts_check.py --steps 2 --samples 6", "gap to NUTS"),
    ],
)
def test_examples_run(command, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    output = capsys.readouterr().out
    assert printed in output and "nan" not in output
