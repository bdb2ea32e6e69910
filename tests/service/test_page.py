"""The web page in headless Chromium, from upload to download."""

import io
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from otx_opt.entities.schema import merged
from tests.support import layouts, tiny
from tests.support.service import MODEL, OPTIONS, TOKEN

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


def fill_in(page, texts):
    for label, text in texts.items():
        page.get_by_label(label, exact=True).fill(text)


def hold_back(page, pattern):
    """Keeps the next such request from the server. Returns a list that gets it."""
    held = []
    page.route(
        pattern, lambda route: held.append(route) if route.request.method == "POST" and not held else route.fallback()
    )
    return held


def sent_by_start(page):
    with page.expect_request(lambda request: request.method == "POST" and request.url.endswith("/v1/jobs")) as sent:
        page.get_by_role("button", name="Start the job").click()
    return sent.value.post_data_json


def test_nothing_typed_is_lost_to_another_task_another_view_or_signing_in(page, server):
    page.get_by_text("More options").click()
    fill_in(page, typed := {"Model": MODEL, "Name": "Mine", "Batch size": "8"})
    page.get_by_label("Task", exact=True).select_option("detection")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Batch size")).to_have_value("8")
    assert "key" not in page.url
    assert TOKEN not in server.log.read_text()
    page.evaluate("sessionStorage.clear()")
    page.reload()
    for token, outcome in (("wrong", "That token is wrong"), (TOKEN, "Start the job")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    for label, text in (typed | {"Task": "detection"}).items():
        expect(page.get_by_label(label, exact=True)).to_have_value(text)
    page.get_by_role("button", name="Clear the form").click()
    expect(page.get_by_label("Name", exact=True)).to_have_value("")


def test_what_is_shown_is_what_is_sent(page):
    page.get_by_text("More options").click()
    expect(page.get_by_label("Cascade")).to_be_hidden()
    page.get_by_label("Preset", exact=True).select_option("fastest")
    page.get_by_label("Cascade").select_option("no")
    fill_in(page, {"Time limit": "30", "Batch size": "8"})
    page.get_by_label("Never train").check()
    sent = sent_by_start(page)
    assert (sent["preset"], sent["time_limit"], sent["hyperparameters"]) == ("fastest", "30m", {"job.cascade": False})

    recipe = {"name": "own.yaml", "mimeType": "text/plain", "buffer": "name: é".encode("utf-16")}
    page.get_by_label("Recipe", exact=True).set_input_files(recipe)
    expect(page.get_by_text("own.yaml, under More options, runs in its place")).to_be_visible()
    expect(page.get_by_label("Preset", exact=True)).to_be_hidden()
    assert {key: sent_by_start(page).get(key) for key in ("preset", "recipe")} == {"preset": None, "recipe": "name: é"}
    page.get_by_role("button", name="Remove the recipe file").click()
    expect(page.get_by_label("Preset", exact=True)).to_have_value("fastest")


def test_uploads_are_cancelled_replaced_read_again_and_removed(page, server, weights, ir, tmp_path):
    held = hold_back(page, "**/v1/weights")
    choose(page, "Choose a file for the weights", weights)
    page.get_by_role("button", name="Cancel the upload of the weights").click()
    expect(page.get_by_role("progressbar")).to_have_count(0)
    held.clear()
    choose(page, "Choose a file for the weights", weights)
    with page.expect_event("requestfailed"):  # the earlier of two is given up
        choose(page, "Choose a file for the weights", [ir.with_suffix(".bin"), ir])
    expect(page.get_by_text(re.compile("^openvino, .* parameters"))).to_be_visible()
    expect(page.get_by_label("Model", exact=True)).to_be_hidden()

    layouts.coco(tmp_path / "boxes")
    choose(page, "Choose a folder for the dataset", tmp_path / "boxes")
    expect(error_of(page, "Dataset")).to_be_hidden()
    expect(page.get_by_text("9 images")).to_be_visible()
    page.get_by_label("Weights", exact=True).select_option("")
    page.get_by_label("Task", exact=True).select_option("segmentation")
    page.get_by_role("button", name="Use the task detection").click()
    expect(page.locator(".chip")).to_have_text(tiny.CLASSES)

    for number in range(51):  # more than a page
        server.copy_upload(f"copy {number}")
    page.get_by_role("link", name="Uploads").click()
    expect(page.get_by_text(re.compile(r"^copy \d+$"))).to_have_count(51)
    for each in list(server.client.datasets())[:51]:
        server.client.delete_dataset(each.id)
    expect(page.get_by_text("copy 0")).to_have_count(0)
    check_looks(page, "uploads")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete boxes").click()
    expect(page.get_by_text("boxes", exact=True)).to_have_count(0)
    assert "boxes" not in [each.name for each in server.client.datasets()]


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
    expected = {
        "Dataset": "required",
        "Model": "Unknown model",
        "Accuracy budget": "at most 100",
        "Time limit": "duration",
    }
    for label, message in (expected | {"Ignore value": "at least 0", "Batch size": "whole number"}).items():
        expect(error_of(page, label)).to_contain_text(message)
    expect(page.get_by_label("Dataset", exact=True)).to_be_focused()
    check_looks(page, "errors")
    fill_in(page, {"Time limit": "5m"})
    expect(error_of(page, "Time limit")).to_be_hidden()

    dropped = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['x'], 'a.zip')); return d }"
    )
    page.locator(".drop").first.dispatch_event("drop", {"dataTransfer": dropped})
    expect(error_of(page, "Dataset")).to_contain_text("zip")
    page.get_by_role("button", name="Go on without").click()

    # Refused weights hold the job back, however often Start is pressed.
    held = hold_back(page, "**/v1/jobs")
    page.locator(".drop").nth(1).dispatch_event("drop", {"dataTransfer": dropped})
    for _ in range(2):
        page.get_by_role("button", name="Start the job").click()
        expect(error_of(page, "Weights")).to_contain_text("not a safetensors file")
        expect(page.get_by_role("button", name="Start the job")).to_be_enabled()
    assert not held


def test_from_upload_to_download(page, server, data, timm_weights, tmp_path):
    folder = shutil.copytree(data, tmp_path / "<i>colours")
    for each in list(folder.glob("*/green")):
        each.rename(each.with_name(f"green {MARKUP}"))
    choose(page, "Choose a folder for the dataset", folder)
    choose(page, "Choose a file for the weights", timm_weights)
    expect(page.locator(".chip")).to_have_text(["blue sky", f"green {MARKUP}", "красный"])
    expect(page.get_by_text("180 images")).to_be_visible()
    expect(page.get_by_text("parameters")).to_be_visible()
    fill_in(page, {"Model": "timm:test_resnet", "Accuracy budget": "10", "Name": MARKUP})
    check_looks(page, "new")
    page.get_by_text("More options").press("Enter")
    fill_in(page, {"Input size": "32", "Mean": "0.5", "Std": "0.25"})
    page.keyboard.press("Enter")
    expect(error_of(page, "Weights")).to_contain_text("The weights in trained.safetensors do not fit")
    page.get_by_role("button", name=f"Use {MODEL}").click()
    page.get_by_role("button", name="Start the job").click()

    page.wait_for_url(re.compile("#/jobs/"))
    job_id = page.url.rpartition("/")[2]
    server.catch_in(job_id, "Calibrating")
    expect(page.get_by_role("log")).to_contain_text("Calibrating")
    expect(page.locator(".time")).to_contain_text(re.compile(r"\d:\d\d used, at most 2\d:\d\d left"))
    expect(page.locator("svg .budget")).to_have_count(1)
    check_looks(page, "running")
    page.get_by_role("button", name="Cancel").press("Enter")
    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.locator(".verdict")).to_contain_text("The model is", timeout=JOB_MILLISECONDS)
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    page.get_by_text("Log", exact=True).click()
    page.wait_for_function("(log) => log.scrollTop > 0", arg=page.get_by_role("log").element_handle())
    expect(page.locator("circle.chosen")).to_have_count(1)
    expect(page.get_by_role("cell", name="post-training INT8")).to_be_visible()

    image = next(data.glob("val/green/*.png"))
    page.get_by_label("An image of your own").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": b"x"}
    )
    expect(page.get_by_text("Cannot read the image")).to_be_visible()
    hold_back(page, "**/predictions")
    page.get_by_label("An image of your own").set_input_files(next(data.glob("val/blue sky/*.png")))
    with page.expect_event("requestfailed"):
        page.get_by_label("An image of your own").set_input_files(image)
    expect(page.locator("figcaption")).to_contain_text([f"Original: green {MARKUP}", f"Optimized: green {MARKUP}"])
    check_looks(page, "result")

    with page.expect_download() as download:
        page.get_by_role("button", name="Download the model").press("Enter")
    zipfile.ZipFile(io.BytesIO(download.value.path().read_bytes())).extractall(tmp_path / "model")
    shutil.copy(image, tmp_path / "image.jpg")
    snippet = page.get_by_label("Python that runs the model").inner_text()
    setting = "import os, sys; os.chdir(sys.argv[1]); sys.modules['otx_opt'] = None\n"
    assert MARKUP in tiny.python(setting + snippet, tmp_path)

    report = page.context.browser.new_page()
    report.set_content(server.http.get(f"/v1/jobs/{job_id}/artifacts/report.html").text)
    check_looks(report, "report")
    expect(report.get_by_text(f"{MODEL} with trained.safetensors · on <i>colours")).to_be_visible()
    expect(report.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(report.locator("img[src=x]")).to_have_count(0)
    report.close()

    page.get_by_label("Format to export").select_option("torchscript")
    page.get_by_role("button", name="Export", exact=True).click()
    with page.expect_download(timeout=JOB_MILLISECONDS) as download:
        page.get_by_role("button", name="Download torchscript-fp32").click()
    assert "predict.py" in zipfile.ZipFile(download.value.path()).namelist()


def test_from_a_miss_to_a_model_and_back_to_the_form(page, server, data, ir):
    request = server.request(data, ir)
    strict = {"nncf_optimization.maximal_accuracy_degradation": 0, "job": {"runtime": "onnxruntime"}}
    quick = {"stages": {"only": {"modifiers": {"quantize": {}}}}}
    page.get_by_role("link", name="Jobs").press("Enter")
    missed = server.client.submit(**request | {"hyperparameters": strict}, recipe=quick, name="Strict", time_limit=90)
    rows = page.locator(".jobs li", has_text="Strict")
    expect(rows.locator(".badge")).to_have_text(["not met"], timeout=JOB_MILLISECONDS)
    expect(rows).to_contain_text(re.compile(rf"x · drop .* on {data.name} · custom · budget 0 · operator"))
    page.get_by_role("link", name="Strict").press("Enter")
    expect(page.get_by_role("heading", name="Budget not met")).to_be_visible()
    expect(page.locator(".verdict")).to_have_text(server.client.job(missed.id).outcome.sentence)
    page.get_by_role("button", name=re.compile("^int8: ")).press("Enter")
    check_looks(page, "miss")
    page.locator(".selected").get_by_role("button", name="Take int8 with a budget").click()
    expect(page.get_by_text("judged in ONNX Runtime. The zip holds model.onnx")).to_be_visible(timeout=JOB_MILLISECONDS)
    picked = page.url.rpartition("/")[2]
    assert "model.onnx" in zipfile.ZipFile(io.BytesIO(server.http.get(f"/v1/jobs/{picked}/model").content)).namelist()

    page.get_by_role("link", name="Jobs", exact=True).press("Enter")
    expect(rows).to_have_count(2)
    for row in rows.all():
        row.get_by_role("checkbox").press("Space")
    check_looks(page, "jobs")
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.get_by_role("row", name="Budget").get_by_role("cell").last).to_have_text("0")
    check_looks(page, "compare")
    page.get_by_role("link", name="Strict").first.press("Enter")
    expect(page.get_by_role("heading", name="Accepted")).to_be_visible()
    server.client.delete(picked)
    expect(page.get_by_text("This job has been deleted")).to_be_visible()

    page.goto(f"{server.url}/#/jobs/{missed.id}")
    page.get_by_role("button", name="Edit and run again").click()
    expect(page.get_by_label("Runtime")).to_have_value("onnxruntime")
    hold_back(page, "**/v1/jobs")
    again = sent_by_start(page)
    assert again.items() >= {key: missed.request[key] for key in ("name", "dataset", "weights", "recipe")}.items()
    assert (again["time_limit"], merged({}, again["hyperparameters"])) == ("90s", merged({}, strict))


def test_a_job_that_ran_out_of_time_offers_more(page, server, data, ir):
    job = server.client.wait(server.client.submit(**server.request(data, ir), time_limit=0.1).id)
    page.goto(f"{server.url}/#/jobs/{job.id}")
    expect(page.get_by_role("heading", name="Out of time")).to_be_visible()
    page.get_by_role("button", name="Run again with 5 minutes").click()
    page.wait_for_url(lambda url: job.id not in url)
    again = server.client.cancel(page.url.rpartition("/")[2])
    assert (again.time_limit, again.budget) == (300, OPTIONS["nncf_optimization.maximal_accuracy_degradation"])
