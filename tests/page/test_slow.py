"""The page's slow inferences, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from profiling_daemon.exports import cause_text
from tests.page.models import nested_model
from tests.reports import networks, report_of
from tests.spikes import MS, PERIOD_NS, inference, spiky

HOSTILE = '"><img src=x></script>\u202e'
SHOWN = HOSTILE.replace("\u202e", r"\u202e")


@pytest.fixture
def capture(home):
    """The two spikes of `spiky`, and then ten smaller waits among 90 inferences."""
    script = spiky(layer=HOSTILE, tag=HOSTILE)
    for number in range(40, 130):
        wait = 0 if number % 9 else (5 + number // 9) * MS
        script.run(inference(10**9 + number * PERIOD_NS, layer=HOSTILE, wait=wait))
    (home / "spiky").write_bytes(script.file())
    return home / "spiky"


def chosen(page):
    return page.locator(".slow[open]")


def test_a_slow_inference_is_chosen_by_click_by_key_and_by_its_mark(open_page, capture):
    page = open_page(capture)
    [network] = networks(report_of(capture))
    expect(page.locator(".tail")).to_have_text(cause_text.tail_sentence(network))
    expect(page.locator(".slow > summary:visible")).to_have_count(8)

    page.locator(".slow > summary").first.click()
    expect(chosen(page).locator("summary")).to_have_text(re.compile(r"35 ms\s+at 2 s\s+waiting for a core 30 ms"))
    expect(chosen(page).locator(".pairs tbody td")).to_have_text([f"{SHOWN} CPU", "3 ms", "33 ms", "+30 ms"])
    usual, this = (bar.bounding_box()["width"] for bar in chosen(page).locator(".length").all())
    assert usual / this == pytest.approx(3 / 33, abs=0.005)
    expect(chosen(page).locator(".advice")).to_have_text(cause_text.advice("cpu_wait"))
    expect(chosen(page).locator("dd")).to_have_text(["r20", SHOWN])
    expect(page.locator("img")).to_have_count(0)

    page.keyboard.press("ArrowDown")
    expect(chosen(page).locator(".causes tbody td")).to_have_text(["garbage collection", "20 ms", "100.0%"])
    chosen(page).get_by_text("Show it over time").click()
    mark = page.locator(".mark.chosen:visible")
    expect(mark).to_be_in_viewport()
    area, dot = page.locator(".latency .area").bounding_box(), mark.bounding_box()
    assert (dot["x"] + dot["width"] / 2 - area["x"]) / area["width"] == pytest.approx(3 / 12.905, abs=0.005)

    expect(page.locator(".mark:visible")).to_have_count(12)
    page.get_by_title("15 ms at 4.5 s").click()  # the smallest, which is folded away
    expect(chosen(page).locator("summary")).to_contain_text("waiting for a core 10 ms")
    expect(chosen(page).locator("summary")).to_be_focused()
    expect(chosen(page)).to_be_in_viewport()
    page.keyboard.press("Home")
    expect(chosen(page)).to_contain_text("r20")


def test_it_fits_a_phone_and_needs_no_script(open_page, capture):
    page = open_page(capture, width=320, color_scheme="dark", java_script_enabled=False)
    page.locator(".slow > summary").first.click()
    excess = chosen(page).locator(".pairs tbody td").last
    expect(excess).to_have_text("+30 ms")
    assert excess.bounding_box()["x"] + excess.bounding_box()["width"] <= 320


def test_a_steady_run_says_so(open_page, home):
    page = open_page(nested_model(home / "steady"))
    expect(page.locator(".tail")).to_contain_text("Nothing stands out")
    expect(page.locator(".slow, .mark")).to_have_count(0)
