"""report.html, driven in headless Chromium."""

import contextlib
import os
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import parity as package
from helpers import shallow

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = "</script><img src=x onerror=alert(1)> ../../`|\x1b[31m\u202e&\"'\n# [a](b)"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        executable = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert executable, "install Chromium, or set CHROMIUM to its path"
        yield playwright.chromium.launch(executable_path=executable, args=QUIET)


@contextlib.contextmanager
def opened(browser, result, **options):
    page, problems, url = browser.new_page(**options), [], (result.out / "report.html").as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on(
        "request", lambda request: request.url == url or request.url.startswith("data:") or problems.append(request.url)
    )
    page.goto(url)
    yield page
    page.close()
    assert problems == []


def test_a_breach_is_on_the_first_screen_and_every_stage_opens(parity, browser):
    result = parity("run", *shallow("qwen2_5_vl"), "--fault", "full-attention-everywhere")
    with opened(browser, result) as page:
        for words in ("FAIL", "vision.layer.0 is", "Cause (confirmed)", "--fault full-attention-everywhere"):
            expect(page.locator("header").get_by_text(words).first).to_be_in_viewport()
        expect(page.locator("#detail h2")).to_contain_text("vision.layer.0")
        expect(page.get_by_role("img", name="Error by patch").locator("rect")).to_have_count(192)

        page.get_by_role("tab", selected=True).press("ArrowLeft")
        expect(page.get_by_role("tab", selected=True)).to_contain_text("single_window")
        expect(page.locator("#detail")).to_contain_text("margin")
        page.keyboard.press("Tab")
        page.keyboard.press("Home")
        expect(page.locator("#detail img")).to_be_visible()
        for stage in result.report["cases"][0]["stages"]:
            assert stage["name"] in page.locator("#detail h2").inner_text()
            page.keyboard.press("ArrowDown")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    with opened(browser, result, color_scheme="dark") as page:
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.parametrize(
    ("fault", "shown"),
    [("resize-filter", "Difference, times 8"), ("position-routing", "reference"), ("class-token", "Error by patch")],
)
def test_pixels_integers_and_tiles_have_their_own_views(parity, browser, fault, shown):
    with opened(browser, parity("run", "--family", "llava", "--golden", "--fault", fault)) as page:
        expect(page.locator("#detail section").get_by_text(shown).first).to_be_visible()


def test_users_text_stays_text_and_steers_no_path(parity, browser, tmp_path):
    for name, value in (("a", 1.0), ("b", np.nan)):
        recorder = package.Recorder()
        recorder.record(HOSTILE, np.full((4, 4), value))
        recorder.save(tmp_path / name)
    compared, prompted = (
        parity("compare", "a", "b", "--out", "deep/er/out"),
        parity("run", *shallow("llama"), "--prompt", HOSTILE),
    )
    assert [path.parent for path in tmp_path.rglob("*.safetensors")] == [compared.out / "tensors/compare"]
    for result in (compared, prompted):
        with opened(browser, result) as page:
            assert (page.locator("img").count(), "</script><img src=x" in page.inner_text("main")) == (0, True)
        ElementTree.parse(result.out / "junit.xml")
        summary = re.sub(r"(?s)(`{3,})text\n.*?\n\1\n", "", (result.out / "summary.md").read_text())
        assert not any(hidden in text for text in (result.stdout, summary) for hidden in ("\x1b", "\u202e", "\n# [a]"))
