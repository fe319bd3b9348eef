"""The page, in headless Chromium."""

import os
import runpy
import shutil

import pytest
import torch

playwright = pytest.importorskip("playwright.sync_api")

MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><!-- $data'
FORWARD, BACKWARD = "47,116,224", "232,118,28"


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH, and CHROMIUM does not name one")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser):
    """Open a report offline. It must load nothing else, and log no error."""
    context = browser.new_context(offline=True, viewport={"width": 1300, "height": 1200})
    page, requests, errors = context.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda said: said.type == "error" and errors.append(said.text))

    def open_report(report):
        page.goto((report.folder / "index.html").as_uri())
        return page

    yield open_report
    context.close()
    assert len(requests) == 1 and errors == []


def painted(page, colour):
    """How many pixels of the chart have this colour, once some do."""
    count = """colour => {
        const canvas = document.querySelector("canvas"), [r, g, b] = colour.split(",");
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((_, i) => data[i] == r && data[i + 1] == g && data[i + 2] == b).length;
    }"""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate(count, colour)


def test_a_faulty_run(show, faulty):
    page = show(faulty)
    assert "ranks 0-1, 6" in page.inner_text("header") and "1 error" in page.inner_text("header")
    assert "layers.1.mlp_norm.weight" in page.inner_text(".finding .message")
    assert page.inner_text(".finding .culprit").endswith("optimizer.step()")
    assert "not summed" in page.inner_text("tr.suspect")
    assert page.locator("tr.suspect .type").all_inner_texts()[-2:] == ["dp: R", "tp: P"]
    assert "paused by no_typecheck" in page.inner_text("#unverified")
    assert "reduce_scatter" in page.inner_text("#collectives")
    assert "estimated" in page.inner_text("#timeline") and "TFLOP/s" in page.inner_text("#method")
    assert painted(page, FORWARD) > 1000 and painted(page, BACKWARD) > 1000


def test_folded_layers_open_and_close(show, llama):
    page = show(llama)
    assert "does not fit in 40 GiB" in page.inner_text(".tiles")
    rows, layers = page.locator("#modules tr"), page.locator("tr.module", has_text="0-4")
    before = rows.count()
    layers.locator("button").click()
    assert rows.count() == before + 7 + 2 * 2  # Its matrices, and two norms with their weights.
    layers.locator("button").click()
    assert rows.count() == before


def test_pointing_and_zooming(show, llama):
    page = show(llama)
    canvas = page.locator("canvas")
    canvas.hover(position={"x": 100, "y": 35})
    assert page.inner_text(".tooltip").startswith("forward")
    assert page.is_disabled("text=Reset zoom")
    canvas.drag_to(canvas, source_position={"x": 90, "y": 60}, target_position={"x": 110, "y": 60})
    assert page.is_enabled("text=Reset zoom")
    canvas.hover(position={"x": 600, "y": 87})
    assert "llama_405b.py:" in page.inner_text(".tooltip")
    canvas.hover(position={"x": 600, "y": 300})
    assert "optimizer state" in page.inner_text(".tooltip")


def test_light_dark_and_narrow(show, faulty):
    page = show(faulty)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light and painted(page, FORWARD) == 0
    page.click("#theme")
    assert page.evaluate(background) == light and painted(page, FORWARD) > 1000
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_markup_in_names_and_source_stays_text(show, report_of, tmp_path):
    script = tmp_path / "<b onclick=x>.py"
    script.write_text(
        "import torch, spmd_types as spmd\n"
        f"inner = type({MARKUP!r}, (torch.nn.Linear,), {{}})(2, 2)\n"
        f"model = torch.nn.Sequential(); model._modules[{MARKUP!r}] = inner\n"
        f"model(spmd.assert_type(torch.randn(2), {{{MARKUP!r}: spmd.P}}).relu())  # {MARKUP}\n"
        f"spmd.all_reduce(spmd.assert_type(torch.ones(2), spmd.P), {MARKUP!r}, dst=spmd.R)\n"
        f"with spmd.no_typecheck(): pass  # {MARKUP}\n"
    )
    page = show(report_of(lambda mesh: runpy.run_path(str(script)), **{MARKUP: 2}))
    for part in ("header", ".message", ".culprit", "#collectives", "#modules", "#unverified"):
        assert MARKUP in page.inner_text(part)
    assert script.name in page.inner_text("#findings")
    assert page.locator("main img, main script, main [onclick]").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("body", [lambda mesh: None, lambda mesh: torch.empty(4)])
def test_a_run_with_nothing_in_it(show, report_of, body):
    page = show(report_of(body))
    assert "There were none" in page.inner_text("#collectives")
    assert "NaN" not in page.inner_text("main") and "undefined" not in page.inner_text("main")


def test_choosing_other_ranks(show, command, tmp_path):
    script = tmp_path / "stages.py"
    script.write_text("import os, torch\nx = torch.ones(256 << int(os.environ['RANK']))\n")
    page = show(command("check", "--world-size", 2, script))
    assert page.locator(".figure").first.inner_text() == "1 KiB"
    page.select_option("select", "rank 1")
    assert page.locator(".figure").first.inner_text() == "2 KiB"
