"""A report's page, in a real browser."""

import linecache
import shutil

import pytest
import torch
from torch import nn

import refcompiler

HOSTILE = "</script><img src=x onerror=alert(1)><!-- </iframe> \"' &lt; $data ${x} */"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = q @ k.mT
        weights = (scores / 4).softmax(-1)
        return x + nn.functional.gelu(self.out(weights @ v))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """It fails the test if a script fails, opens a dialog, or asks for anything but its own file."""
    page, mishaps = browser.new_page(viewport={"width": 1400, "height": 800}, offline=True), []
    page.set_default_timeout(20_000)
    for event in ("pageerror", "console"):
        page.on(event, mishaps.append)
    page.on("dialog", lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith(".html") or mishaps.append(request.url))
    yield page
    page.close()
    assert list(map(str, mishaps)) == []


@pytest.fixture(scope="module")
def report():
    return refcompiler.explain(Transformer().double())(torch.randn(2, 24, 32).double())


@pytest.fixture
def show(page, tmp_path):
    def show(report):
        report.save_html(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())

    return show


def lit(page, pane, part=""):
    return page.locator(f"#{pane} [aria-selected=true][role=option] {part}").all_text_contents()


def pick(page, text):
    page.locator("#code [role=option]", has_text=text).click()


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def test_a_line_lights_up_its_nodes_loops_and_kernel(page, show, report):
    show(report)
    assert lit(page, "stages") == []
    pick(page, "(scores / 4).softmax(-1)")
    assert [line.split(" = ")[1].split("(")[0] for line in lit(page, "stages") if "detach" not in line] == [
        "aten.div.Tensor",
        "aten._softmax.default",
    ] * 3
    (kernel,) = (k for k in report.kernels if k.graph == "forward" and "softmax" in k.name)
    assert lit(page, "picture", "b") == [kernel.name] * 3
    (loops,) = lit(page, "kernels", "pre")
    assert loops.splitlines() == [*kernel.loops.splitlines(), *(f"# {choice}" for choice in kernel.choices)]
    for tab, pane, text in [
        ("Captured", "stages", "softmax("),
        ("Lowered", "stages", "max over"),
        ("Scheduled", "stages", "sum over"),
        ("Kernel source", "kernels", kernel.source.strip()),
        ("Host code", "kernels", f"{kernel.name}("),
        ("backward", "picture", "softmax_backward"),
    ]:
        open_tab(page, tab)
        assert any(text in row for row in lit(page, pane)), tab


def test_a_kernel_lights_up_its_line_and_a_call_all_that_is_under_it(page, show, report):
    show(report)
    page.locator("#picture .box", has_text="softmax").last.click()
    assert [line.strip() for line in lit(page, "code")] == ["weights = (scores / 4).softmax(-1)"]
    assert len(lit(page, "picture")) == 1
    view, row = (page.locator(each).first.bounding_box() for each in ("#stages .list", "#stages .lit"))
    assert view["y"] <= row["y"] <= view["y"] + view["height"] - row["height"]

    page.get_by_label("Hide the rest").check()
    assert page.locator("#stages .line:visible").all_text_contents() == lit(page, "stages")
    pick(page, "x = block(x)")
    assert len(lit(page, "picture")) >= page.locator("#picture .box").count() - 1


def test_the_picture_has_each_launch_and_call_with_edges_that_meet_them(page, show, report):
    show(report)
    open_tab(page, "backward")
    launches = sum(k.launches for k in report.kernels if k.graph == "backward")
    calls = sum(call.graph == "backward" for call in report.library_calls)
    assert [page.locator(f"#picture .{kind}").count() for kind in ("kernel", "call")] == [launches, calls]
    gaps = page.evaluate("""() => {
        const boxes = [...document.querySelectorAll(".box")];
        const gap = ({x, y}) => Math.min(...boxes.map((b) => Math.hypot(
            Math.max(b.offsetLeft - x, 0), Math.max(b.offsetTop - y, y - b.offsetTop - b.offsetHeight, 0))));
        return [...document.querySelectorAll("path")].map((path) =>
            [gap(path.getPointAtLength(0)), gap(path.getPointAtLength(path.getTotalLength()))]);
    }""")
    assert len(gaps) >= launches + calls - 1
    assert all(start < 1 and arrowhead < 8 for start, arrowhead in gaps)


def test_the_keyboard_does_all_that_the_mouse_does(page, show, report):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    show(report)
    press("Tab", "Tab", "Tab", "ArrowDown", "ArrowDown")
    assert [line.strip() for line in lit(page, "code")] == ["scores = q @ k.mT"]
    assert lit(page, "picture", "b") == ["aten.bmm.default"] * 3
    assert "3 library calls" in page.get_by_role("status").text_content()
    press("Shift+Tab", "Shift+Tab", "ArrowRight")
    assert lit(page, "picture", "b").count("aten.bmm.default") == 6
    press("Escape")
    assert lit(page, "code") == lit(page, "picture") == []
    press(*["Tab"] * 5, "End")
    assert lit(page, "picture") == page.locator(".box").last.all_text_contents()


@pytest.fixture
def hostile(monkeypatch):
    file = f"/no/such/{HOSTILE.replace('/', '|')}.py"
    source = f"def fn(x):\n    y = x[{HOSTILE!r}].sin()\n    print(end='')  # {HOSTILE} \u00e9\n    return y\n"
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    scope = {"__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    scope["fn"].__name__ = f"</title>\n{HOSTILE}"
    return refcompiler.explain(scope["fn"])({HOSTILE: torch.ones(3)}), source


def test_the_users_text_stays_text(page, show, hostile):
    report, source = hostile
    show(report)
    assert page.locator("#name").text_content() == f"</title>\n{HOSTILE}"
    assert page.locator("#code .line").all_text_contents() == source.splitlines()
    assert page.locator(".file").text_content() == f"{HOSTILE.replace('/', '|')}.py"
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    open_tab(page, "Graph breaks")
    page.locator("#notes .note").click()
    assert lit(page, "code") == [source.splitlines()[2]]


def test_source_that_has_changed_is_not_quoted(page, show, hostile):
    report, source = hostile
    file = report.graph_breaks[0].file
    linecache.cache[file] = (0, None, ["something else\n"] * 4, file)
    show(report)
    assert page.locator("#code .line").all_text_contents() == [line.strip() for line in source.splitlines()[1:3]]


def test_reports_in_a_notebook_disturb_neither_it_nor_each_other(page, report, hostile):
    own = '<main id="code"><p class="line lit">cell</p></main>'
    style = """() => [...document.querySelectorAll("body, main, p")].map((e) => getComputedStyle(e))
        .map((style) => [style.font, style.display, style.backgroundColor, style.margin])"""
    page.set_content(own)
    before = page.evaluate(style)
    page.set_content(own + report._repr_html_() + hostile[0]._repr_html_() + report._repr_html_())
    first, second, third = (page.frame_locator("iframe").nth(k) for k in range(3))
    first.locator("#code .list").press("End")
    assert lit(first, "picture") and lit(third, "picture") == []
    assert HOSTILE in second.locator("#name").text_content()
    assert (page.evaluate(style), page.evaluate("typeof report"), page.title()) == (before, "undefined", "")


def test_a_call_with_no_graph_has_a_page(page, show):
    show(refcompiler.explain(lambda: None)())
    page.locator("#picture .list").press("ArrowDown")
    assert page.locator("#picture .empty").is_visible()
    assert page.locator("#figures li").first.text_content() == "0 kernels"


def test_a_measured_report_has_time_bars_and_a_roofline_that_leads_to_lines(page, show):
    report = refcompiler.explain(Transformer(), measure=True)(torch.randn(2, 24, 32))
    show(report)
    parts = page.eval_on_selector_all("#code [data-time]", "all => all.map(x => +x.style.getPropertyValue('--part'))")
    assert len(parts) >= 5 and max(parts) == 1 and min(parts) > 0
    plot = page.locator(".roofline").bounding_box()
    for dot in (each.bounding_box() for each in page.locator("circle").all()):
        assert all(0 <= dot[axis] - plot[axis] <= plot[side] for axis, side in (("x", "width"), ("y", "height")))
    page.locator("circle", has_text="softmax").dispatch_event("click")
    assert [line.strip() for line in lit(page, "code")] == [
        "scores = q @ k.mT",
        "weights = (scores / 4).softmax(-1)",
        "return x + nn.functional.gelu(self.out(weights @ v))",
    ]
    assert page.locator("circle.lit").count() == 1 and "% of the" in lit(page, "picture")[0]
