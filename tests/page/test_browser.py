"""The report's page, clicked and typed on in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from profiling_daemon.analysis.model import Selection
from tests.page.models import MS, layer, nested_model, run_of
from tests.processes import cli
from tests.recorded import RECORDINGS
from tests.reports import report_of
from tests.scripts import Script, Span
from tests.synthetic import write_executions, write_inferences
from tests.viewers import tab

HOSTILE = ["</script><script>document.title='ran'</script>", '"><img src=x>', "<!--<script>", "{{ 7*7 }}", "слой 🎉"]
UNPRINTABLE = {"evil\u202egnp": r"evil\u202egnp", "bell\x07\x1b[2J\n": r"bell\x07\x1b[2J\n"}


@pytest.fixture
def model(home):
    return nested_model(home / "model")


def names(page):
    return page.locator(".layer-table td.name bdi").all_inner_texts()


def box(page, name):
    return page.locator(".boxes").get_by_role("button", name=re.compile(f"^{re.escape(name)}, "))


def part_of_width(page, name):
    return box(page, name).bounding_box()["width"] / page.locator(".boxes").bounding_box()["width"]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_icicle_zooms_by_mouse_and_by_keyboard(open_page, model):
    page = open_page(model)
    trail = page.locator(".trail button")
    assert part_of_width(page, "body") == pytest.approx(0.6, abs=0.002)
    box(page, "body.conv").hover()
    expect(page.locator(".readout")).to_contain_text("body.conv Conv2d CPU40.0% of the time · p50 4 ms")

    box(page, "body").click()
    expect(trail).to_have_text(["net", "body"])
    expect(box(page, "head")).to_have_count(0)
    assert part_of_width(page, "body.conv") == pytest.approx(4 / 6, abs=0.002)
    box(page, "body").click()
    expect(trail).to_have_text(["net"])

    press(page, "ArrowDown", "ArrowRight", "ArrowDown", "ArrowRight", "Enter")
    expect(trail).to_have_text(["net", "body", "act"])
    press(page, "Escape")
    expect(trail).to_have_text(["net", "body"])
    trail.first.click()
    press(page, "Tab")
    expect(page.get_by_label("Filter the layers")).to_be_focused()  # all boxes are one stop


def test_the_table_folds_sorts_and_filters(open_page, model):
    page = open_page(model)
    table = page.locator(".layer-table")
    everything = ["stem", "body", "conv", "act", "head", "(between layers)"]
    assert names(page) == everything
    table.get_by_title("body", exact=True).click()
    assert names(page) == ["stem", "body", "head", "(between layers)"]
    press(page, "ArrowRight", "ArrowDown")
    assert names(page) == everything
    press(page, "ArrowLeft", "ArrowLeft")
    assert "conv" not in names(page)

    table.get_by_label("Filter the layers").press_sequentially("CONV2D")
    assert names(page) == ["stem", "body", "conv"]
    expect(table.get_by_role("status")).to_have_text("2 of 5 layers, with 49.0% of the time")
    table.get_by_label("Filter the layers").clear()
    assert "conv" not in names(page)

    table.get_by_role("button", name="List").click()
    assert names(page)[:3] == ["body.conv", "head", "body.act"]
    table.get_by_role("button", name="p99").click()
    by_p99 = ["body", "body.conv", "head", "body.act", "stem", "(between layers)"]  # 900 µs is less than 6 ms
    assert names(page) == by_p99
    press(page, "Enter")
    assert names(page) == by_p99[::-1]
    expect(table.locator("th.p99")).to_have_attribute("aria-sort", "ascending")


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (800, "light")])
def test_p99_is_in_sight_on_a_narrow_screen(open_page, home, width, scheme):
    capture = nested_model(home / "long", prefix="a.very.long.name" * 6)
    page = open_page(capture, width=width, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    edges = [heading.bounding_box() for heading in page.locator("th", has_text="p99").all()]
    assert len(edges) == 2
    assert all(edge["x"] + edge["width"] <= width for edge in edges)
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")
    expect(page.locator(".layer-table th.max")).to_be_hidden()
    page.locator(".layer-table").get_by_label("All columns").check()
    expect(page.locator(".layer-table th.max")).to_be_visible()


def test_the_summary_needs_no_script(open_page, model):
    text = open_page(model, java_script_enabled=False).locator("body").inner_text()
    assert re.search(r"Steady max\s+10 ms\s+First inference\s+10 ms", text)
    assert re.search(r"body\.conv\s+Conv2d.*40\.0%", text)
    assert re.search(r"Conv2d.*49\.0%", text)
    assert "Latency of net" in text
    assert "Unfold all" not in text


def test_names_stay_text(open_page, home):
    layers = [(name, 1000) for name in (*HOSTILE, *UNPRINTABLE)]
    page = open_page(write_inferences(home / "<b>", [layers] * 2, HOSTILE[0], "app\u202e"))
    assert page.title() == "<b>"
    assert names(page) == [*HOSTILE, *UNPRINTABLE.values(), "(between layers)"]
    assert page.locator("img, h1 b").count() == 0
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert re.fullmatch(r"default-src 'none';.* script-src 'sha256-\S+'", policy)
    assert not re.search("[\u202e\x07\x1b]", page.locator("body").text_content())


def test_five_thousand_layers_draw_few_elements_and_all_can_be_reached(open_page, home):
    script = Script()
    layers = [Span(f"layer {number}", 1000 * (number + 1), 1000 * (number + 2)) for number in range(5000)]
    script.run(Span("net", 1000, layers[-1].end, children=layers))
    (home / "wide").write_bytes(script.file())
    page = open_page(home / "wide")
    assert page.locator("*").count() < 1500
    page.locator(".box.bundle").first.click()
    page.locator(".box.layer").first.click()
    expect(page.locator(".readout b")).to_have_text("layer 0")
    expect(page.locator(".more")).to_have_text("Show more (4,976 rows left)")
    page.locator(".more").click()
    assert len(names(page)) == 200
    page.get_by_label("Filter the layers").fill("4999")
    assert names(page) == ["layer 4999"]


def test_launch_times_are_marked(open_page, home):
    runs = [run_of(10**9, [layer("conv", 1000, backend="CUDA launch"), layer("copy", 1000)])]
    page = open_page(write_executions(home / "gpu", runs))
    expect(page.locator(".layer-table tr:has(.tag) td.name")).to_have_text("conv launch")
    expect(page.locator(".box.launch")).to_have_text("conv")
    expect(page.locator(".note")).to_contain_text("handing work to the device")


def test_one_cursor_runs_through_latency_and_counters(browser, home):
    cli("report", RECORDINGS / "version-1.capture", "--html", "page.html")
    with tab(browser, home / "page.html") as page:
        plots = page.locator(".time-plot:visible")
        latency, counter = plots.first, plots.last
        expect(counter).to_have_class(re.compile("counter"))
        for edge in ("x", "width"):
            assert latency.locator(".area").bounding_box()[edge] == counter.locator(".area").bounding_box()[edge]
        assert (
            latency.locator(".x-tick:visible").all_text_contents()
            == counter.locator(".x-tick:visible").all_text_contents()
        )
        latency.locator(".area").focus()
        press(page, "Home")
        expect(latency.locator("output")).to_have_text(re.compile(r"s at \d"))
        first = latency.locator("output").inner_text()
        press(page, "End")
        expect(latency.locator("output")).not_to_have_text(first)
        press(page, "Escape")
        expect(latency.locator("output")).to_be_empty()


def test_the_time_axis_switches_and_counts_from_the_start_of_the_capture(open_page, home):
    runs = [run_of(10**9 + start * MS, [layer("conv", MS)]) for start in (0, 810, 830, 850, 2000)]
    selection = Selection(from_ns=400 * MS, to_ns=1000 * MS)
    page = open_page(write_executions(home / "late", runs), selection=selection)
    ticks = page.locator(".latency .x-tick:visible")
    expect(ticks).to_have_text(["810 ms", "820 ms", "830 ms", "840 ms", "850 ms"])
    area = page.locator(".latency .area")
    area.hover()
    expect(page.locator("output")).to_have_text("1 ms at 830 ms")
    page.get_by_role("button", name="All the time").click()
    expect(ticks).to_have_text([f"0.{tenths} s" for tenths in range(4, 10)] + ["1.0 s"])
    dots = page.locator(".latency .dots").bounding_box()
    middle = dots["x"] + dots["width"] / 2 - area.bounding_box()["x"]
    assert middle / area.bounding_box()["width"] == pytest.approx(430 / 600, abs=0.01)


def test_losses_are_on_the_first_screen(open_page):
    page = open_page(RECORDINGS / "lossy.pipe", width=390)
    messages = [loss["message"] for loss in report_of(RECORDINGS / "lossy.pipe")["losses"]]
    expect(page.locator(".loss li")).to_have_text(messages)
    expect(page.locator(".loss")).to_be_in_viewport()
    expect(page.get_by_text("No loss was found")).to_have_count(0)
