"""A comparison's page, in real Chromium."""

import pytest
from playwright.sync_api import expect

from profiling_daemon.exports.page.comparison import render
from tests.comparisons import MS, comparison, run_of
from tests.processes import cli
from tests.synthetic import write_inferences
from tests.viewers import tab


def written(home, result):
    path = home / "page.html"
    path.write_text(render(result), encoding="utf-8")
    return path


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_both_distributions_and_each_run_lie_where_their_axes_say(browser, home):
    quiet = {f"quiet{k}": 0.001 for k in range(20)}
    old = run_of(home, {"conv": 1.978, **quiet}, inferences=10)  # 2 ms in all
    new = run_of(home, {"conv": 3.978, **quiet}, inferences=30)
    with tab(browser, written(home, comparison([old] * 8, [new] * 8)), java_script_enabled=False) as page:
        expect(page.locator("h1")).to_have_text("REGRESSION: p50 grew by more than 10%.")
        heights = []
        for side, label, count in (("old", "2 ms", 80), ("new", "4 ms", 240)):
            bar = page.locator(f".{side} .column")
            assert bar.get_attribute("title").startswith(f"{count} inferences (100.0%)")
            tick = page.locator(f".{side} .x-tick").get_by_text(label, exact=True)
            assert middle(bar)[0] == pytest.approx(middle(tick)[0], abs=bar.bounding_box()["width"])
            heights.append(bar.bounding_box()["height"])

            dots = page.locator(f".dot.{side}")
            expect(dots).to_have_count(8)
            level = page.locator(".runs .y-tick").get_by_text(label, exact=True)
            assert middle(dots.last)[1] == pytest.approx(middle(level)[1], abs=2)
        assert heights[0] == heights[1]

        layers = page.locator("tr:visible", has_text="quiet")
        expect(layers).to_have_count(4)
        page.locator("summary", has_text="All layers").click()
        expect(layers).to_have_count(24)


def test_names_stay_text_and_fit_a_phone(browser, home):
    name = '</script><img src=x>"{{ 7*7 }}\u202e' + "long" * 40
    shown = name.replace("\u202e", r"\u202e")
    old, new = (run_of(home, {name: milliseconds}, network=name) for milliseconds in (2, 4))
    result = comparison([old], [new], names=(name, name), warnings=[name])
    with tab(browser, written(home, result), width=360) as page:
        for place in (".verdict", ".warning", "h2", "tr[data-verdict=REGRESSION] >> nth=-1", "#sides"):
            expect(page.locator(place).first).to_contain_text(shown)
        expect(page.locator("img, .runs")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_gate_that_cannot_judge_still_gives_both_forms(browser, home):
    write_inferences(home / "old", [[("a", MS)]] * 9, network="toy")
    write_inferences(home / "new", [[("b", MS)]] * 9, network="resnet")
    printed = cli("diff", "old", "new", "--fail-over=10%", "--markdown", "--html=page.html", status=1).stdout
    assert printed.startswith("### ❌ CANNOT BE JUDGED")
    with tab(browser, home / "page.html") as page:
        expect(page.locator(".verdict.loss")).to_contain_text("no network in common")
        expect(page.locator(".network", has_text="toy").locator(".histogram b")).to_have_text(
            ["Old inferences by latency"]
        )
