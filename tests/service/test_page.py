"""The web page in headless Chromium, from upload to download."""

import io
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import otx_opt
from tests.support import tiny
from tests.support.service import MODEL, TOKEN

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
MARKUP = "<img src=x onerror=document.title=1> & <b>green"
JOB_MILLISECONDS = 240_000
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    """Signed in by the printed link. Any script error, blocked resource or call to another host fails the test."""
    page, faults = browser.new_page(viewport={"width": 1000, "height": 800}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: server.url in request.url or faults.append(request.url))
    page.goto(re.search(r"Open (\S+)", server.log.read_text())[1])
    yield page
    page.close()
    assert not faults


def check_looks(page, name):
    """It fits a phone. With OTX_OPT_SCREENSHOTS set to a folder, pictures are left there."""
    for scheme, width in (("dark", 360), ("light", 1000)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("OTX_OPT_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True)


def error_of(page, label):
    return page.locator(".field", has=page.get_by_label(label, exact=True)).get_by_role("alert")


def choose(page, button, path):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=button).press("Enter")
    chooser.value.set_files(path)


def test_signing_in(page, server):
    expect(page.get_by_role("heading", name="New job")).to_be_visible()
    assert "key" not in page.url
    assert TOKEN not in server.log.read_text()
    page.evaluate("sessionStorage.clear()")
    page.reload()
    for token, outcome in (("wrong", "That token is wrong"), (TOKEN, "Start the job")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()


def test_the_form_follows_the_task_and_puts_errors_beside_their_fields(page):
    expect(page.get_by_label("Ignore value")).to_have_count(0)
    page.get_by_label("Task", exact=True).select_option("segmentation")
    for label, text in {
        "Ignore value": "-1",
        "Accuracy budget": "101",
        "Time limit": "soon",
        "Model": "timm:x",
    }.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_text("More options").click()
    page.get_by_label("Batch size").fill("many")
    page.keyboard.press("Enter")
    expected = {"Dataset": "required", "Model": "Unknown model", "Accuracy budget": "100", "Time limit": "duration"}
    for label, message in (expected | {"Ignore value": "greater than", "Batch size": "integer"}).items():
        expect(error_of(page, label)).to_contain_text(message)
    expect(page.get_by_label("Model", exact=True)).to_be_focused()
    check_looks(page, "errors")

    dropped = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['x'], 'a.zip')); return d }"
    )
    page.locator(".drop").first.dispatch_event("drop", {"dataTransfer": dropped})
    expect(error_of(page, "Dataset")).to_contain_text("zip")
    page.locator(".drop").last.dispatch_event("drop", {"dataTransfer": dropped})
    page.get_by_role("button", name="Start the job").click()
    expect(page.locator("[aria-invalid=true]")).to_have_count(1)


def test_from_upload_to_download(page, server, data, timm_weights, tmp_path):
    folder = shutil.copytree(data, tmp_path / "<i>colours")
    for each in list(folder.glob("*/green")):
        each.rename(each.with_name(f"green {MARKUP}"))
    choose(page, "Choose a folder for the dataset", folder)
    choose(page, "Choose a file for the weights", timm_weights)
    expect(page.locator(".chip")).to_have_text(["blue sky", f"green {MARKUP}", "красный"])
    expect(page.get_by_text("180 images")).to_be_visible()
    expect(page.get_by_text("parameters,")).to_be_visible()
    page.get_by_label("Model", exact=True).fill(MODEL)
    page.get_by_label("Accuracy budget").fill("10")
    check_looks(page, "new")
    page.get_by_text("More options").press("Enter")
    for label, text in {"Input size": "32", "Mean": "0.5", "Std": "0.25"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")

    page.wait_for_url(re.compile("#/jobs/"))
    job_id = page.url.rpartition("/")[2]
    server.catch_in(job_id, "Calibrating")
    expect(page.get_by_role("log")).to_contain_text("Calibrating")
    expect(page.locator("svg .budget")).to_have_count(1)
    check_looks(page, "running")
    page.get_by_role("button", name="Cancel").press("Enter")
    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.locator(".verdict")).to_contain_text("Accepted. The model is", timeout=JOB_MILLISECONDS)
    expect(page.locator("circle.chosen")).to_have_count(1)
    expect(page.get_by_role("cell", name="post-training INT8")).to_be_visible()

    image = next(data.glob("val/green/*.png"))
    page.get_by_label("An image of your own").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": b"x"}
    )
    expect(page.get_by_text("Cannot read the image")).to_be_visible()
    page.get_by_label("An image of your own").set_input_files(image)
    expect(page.locator("figcaption")).to_contain_text([f"Original: green {MARKUP}", f"Optimized: green {MARKUP}"])
    check_looks(page, "result")

    with page.expect_download() as download:
        page.get_by_role("button", name="The model, as a zip").press("Enter")
    zipfile.ZipFile(io.BytesIO(download.value.path().read_bytes())).extractall(tmp_path / "model")
    shutil.copy(image, tmp_path / "image.jpg")
    snippet = page.get_by_label("Python that runs the model").inner_text()
    setting = "import os, sys, numpy; os.chdir(sys.argv[1]); batch = numpy.zeros((1, 3, 32, 32), 'f')\n"
    assert MARKUP in tiny.python(setting + snippet, tmp_path)

    report = page.context.browser.new_page()
    report.set_content(otx_opt.ModelEntity.load(tmp_path / "model").get_data("report.html").decode())
    expect(report.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(report.locator("img[src=x]")).to_have_count(0)
    report.close()


def test_two_jobs_are_listed_and_compared(page, server, data, ir):
    request = server.request(data, ir)
    strict = {"nncf_optimization.maximal_accuracy_degradation": 0}
    quick = {"stages": {"only": {"modifiers": {"quantize": {}}}}}
    page.get_by_role("link", name="Jobs").press("Enter")
    server.client.submit(**request)
    server.client.submit(**request | {"hyperparameters": strict}, recipe=quick)
    rows = page.locator(".jobs li", has_text="uploaded model")
    expect(rows.locator(".badge")).to_have_text(["not met", "succeeded"], timeout=JOB_MILLISECONDS)
    for row in rows.all():
        row.get_by_role("checkbox").press("Space")
    check_looks(page, "jobs")
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.get_by_role("row", name="Budget").get_by_role("cell")).to_have_text(["Budget", "0", "10"])
    check_looks(page, "compare")
    page.get_by_role("link", name="uploaded model").first.press("Enter")
    expect(page.locator(".verdict")).to_contain_text("Budget not met.")
