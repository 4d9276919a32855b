"""The manual names only files, headings and functions that exist, and its worked values are right."""

import re
from pathlib import Path

import pytest
import torch

import reroll
from reroll.algorithms.advantages import GROUP_RULES

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


def test_the_map_of_the_code_names_files_that_exist():
    guide = (ROOT / "CONTRIBUTING.md").read_text().partition("## Tests that need more")[0]
    paths = re.findall(r"`(\w+/[\w/.]*)`", guide)
    assert len(paths) > 30
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/reroll" / path).exists()
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_in_the_project_and_every_benchmark_exists(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/])((?:benchmarks|docs|examples|recipes|tests)/[\w/.-]*\w)", text)
    modules = [module.replace(".", "/") for module in re.findall(r"-m (benchmarks[\w.]*\w)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [module for module in modules if not any(ROOT.glob(f"{module}*"))] == []


def test_the_api_page_has_every_public_name():
    named = re.findall(r"`(\w+)[`(.]", (ROOT / "docs/api.md").read_text())
    assert set(reroll.__all__) <= set(named)


@pytest.mark.parametrize(("rule", "column", "tolerance"), [("rloo", 1, 0.05), ("gprs", 3, 0)])
def test_the_advantages_on_the_page_of_concepts(rule, column, tolerance):
    rows = re.findall(r"^\| [A-D] \| (.*) \|$", (ROOT / "docs/concepts.md").read_text(), re.MULTILINE)
    table = torch.tensor([[float(cell.replace("−", "-")) for cell in row.split(" | ")] for row in rows])
    advantages = GROUP_RULES[rule](table[None, :, 0])
    torch.testing.assert_close(advantages[0].float(), table[:, column], atol=tolerance, rtol=0)
