"""The default site, built with no network, and read in Chromium."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from rehearsal import uncontrolled

from isotropy_icl._project import shipped_root
from isotropy_icl.chapter.claims import PAPER_ITEMS

pytestmark = pytest.mark.book

PAGES = re.findall(r"(?:file|root): (\S+)", (shipped_root() / "_toc.yml").read_text())
CHAPTERS = [page.removeprefix("notebooks/") for page in PAGES if page.startswith("notebooks/")]
STRAY = (
    r"\bnan\b|\bNaN\b|\[\s*,|\w+Warning\b|Loading weights|it/s\]|/tmp/|/home/|/root/|site-packages"
    rf"|{re.escape(str(shipped_root()))}|\$[^$\s][^$]*\$|\\[a-z]{{3,}}|\*\*\w"
)


@pytest.fixture(scope="module")
def site(build):
    return build(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("name", PAGES)
def test_page_renders_on_a_phone_and_fits_its_formulas_on_a_laptop(page, name):
    page.goto(f"{name}.html")
    page.evaluate("window.MathJax?.startup?.promise")
    assert page.locator("article .math:not(:has(mjx-container)), mjx-merror").count() == 0
    assert page.locator('mjx-mtext[style*="red"]').count() == 0  # an unknown command
    broken = "images => images.filter(i => !i.naturalWidth || !i.alt).map(i => i.src)"
    assert page.eval_on_selector_all("article img", broken) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    spilling = """boxes => boxes.filter(box => box.getBoundingClientRect().right > 376
        && !box.parentElement.closest('.scrolls, .pst-scrollable-table-container, .math, pre')
    ).map(box => box.outerHTML.slice(0, 200))"""
    assert page.eval_on_selector_all("article :is(p, img, table, code, .math)", spilling) == []
    page.evaluate(
        "document.querySelectorAll('.cell_input, .highlight, code, .sig').forEach(e => e.remove())"
    )
    assert re.findall(STRAY, page.inner_text("article")) == []

    page.set_viewport_size({"width": 1280, "height": 900})
    cut_off = "all => all.filter(e => e.scrollWidth > e.clientWidth + 2).map(e => e.textContent)"
    assert page.eval_on_selector_all("div.math, div.math mjx-container", cut_off) == []


def test_every_link_and_image_exists(site):
    soups = {
        site / f"{name}.html": BeautifulSoup((site / f"{name}.html").read_text(), "html.parser")
        for name in PAGES
    }
    broken = []
    for path, soup in soups.items():
        for tag in soup.select("a[href], img[src], source[srcset]"):
            link = urlsplit(tag.get("href") or tag.get("src") or tag.get("srcset"))
            if not link.scheme:
                target = Path(path.parent, unquote(link.path)).resolve() if link.path else path
                anchored = not link.fragment or soups[target].find(id=unquote(link.fragment))
                broken += [] if target.is_file() and anchored else [(path.name, link.geturl())]
    assert broken == []


def test_every_item_of_the_paper_has_a_verdict(site):
    claims = json.loads((site / "claims.json").read_text())["claims"]
    assert set(PAPER_ITEMS) - {claim["item"] for claim in claims} == set()
    assert [claim["name"] for claim in claims if not claim["evidence"]] == []


@pytest.mark.parametrize("name", CHAPTERS)
def test_verdicts_are_the_expected_ones(site, name):
    """To change one, edit its file in verdicts/, and give the reason in the commit."""
    claims = json.loads((site / "claims.json").read_text())["claims"]
    found = {c["name"]: c["verdict"] for c in claims if f"/{name}.html#" in c["link"]}
    assert found == json.loads((Path(__file__).parent / f"verdicts/{name}.json").read_text())


def test_no_check_of_a_theorem_passes_its_negative_control(site):
    claims = json.loads((site / "claims.json").read_text())["claims"]
    assert uncontrolled(claims) == []
    assert [claim["name"] for claim in claims if claim["control_passed"]] == []


def test_no_address_is_invented_and_no_local_path_leaks(site):
    assert "colab" not in (site / "notebooks/setting.html").read_text().lower()
    for notebook in (site / "downloads").glob("*.ipynb"):
        assert str(site.parents[1]) not in notebook.read_text()
        assert str(shipped_root()) not in notebook.read_text()


def test_one_search_box_that_finds_stable_rank(page):
    page.set_viewport_size({"width": 1400, "height": 900})
    page.goto("index.html")
    page.wait_for_selector('#explorer[aria-busy="false"]')
    assert page.locator(".search-button__button:visible").count() == 1
    page.goto("search.html?q=stable+rank")
    page.wait_for_selector('#search-results a[href*="notebooks/setting.html"]')
