"""The code in the README, the manual and the examples runs, and its assertions hold."""

import re
import runpy
from pathlib import Path

import pytest

import mmljax as mml
from mmljax.core.status import EXPLANATIONS

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_PAGES = {"README.md", "index.md", "regression.md"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in FIRST_PAGES else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, heading in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        text = (page.parent / (name or page.name)).read_text("utf-8")
        headings = [
            re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-")
            for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not heading or heading in headings


@pytest.mark.slow
def test_quickstart(capsys):
    comparison = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))["main"](samples=20_000)
    assert all(fit.code == "mml87" for fit in comparison.fits.values())
    bias = dict(re.findall(r"^(ml|mml) +(\S+)", capsys.readouterr().out, re.MULTILINE))
    # Maximum likelihood overestimates a Weibull shape from ten points by about 17%.
    assert float(bias["ml"]) == pytest.approx(0.17 * 1.5, abs=0.01)
    assert abs(float(bias["mml"])) < float(bias["ml"]) / 2


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: mmljax\.(\w+)$", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(mml.__all__)


def test_every_status_is_explained():
    text = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    assert not [status for status in EXPLANATIONS if f"`{status.name.lower()}`" not in text]
