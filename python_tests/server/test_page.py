"""The page, in headless Chromium."""

import base64
import io
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import visionkern as vk
from visionkern.data.output import encoded

from .serving import KEY, png

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DROP = """bytes => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
  document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture
def page(server):
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(str(server.base_url))
        yield page
    assert not errors


def test_drop_type_and_see(page):
    status, markup = page.get_by_role("status"), "<b>dog</b>, big"
    expect.set_options(timeout=60_000)
    expect(page.get_by_label("Task")).to_have_value("segmentation")
    page.get_by_role("button", name="Run").click()
    expect(status).to_have_text("Choose an image first.")
    page.evaluate(DROP, list(png(black := Image.new("RGB", (140, 100), "black"))))
    expect(page.locator("#picture")).to_be_visible()
    page.get_by_label("Prompt").fill(markup)
    page.get_by_role("button", name="Add a name").click()
    page.keyboard.type("cat")
    page.keyboard.press("Enter")
    expect(status).to_contain_text("API key")

    page.get_by_label("API key").fill(KEY)
    with page.expect_response("**/upload") as answered:
        page.keyboard.press("Enter")
    reply = answered.value.json()
    expect(status).to_contain_text(f"{len(reply['masks'])} found")
    expect(page.locator("#timings")).to_contain_text("total")
    assert page.locator("#found td:first-child").all_inner_texts() == reply["result"]["labels"]
    assert (
        markup in reply["result"]["labels"]
        and page.locator("#picture").get_attribute("src") == reply["picture"]
    )
    drawn = Image.open(io.BytesIO(base64.b64decode(reply["picture"].partition(",")[2])))
    wanted = vk.Result.from_dict(reply["result"]).plot(black)
    assert drawn.tobytes() == Image.open(io.BytesIO(encoded(wanted, ".jpg", quality=92))).tobytes()
    assert [x["prompt"] for x in reply["result"]["generations"]] == [markup, "cat"]

    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#answer")).to_be_hidden()
    expect(page.locator("#picture")).not_to_have_attribute("src", reply["picture"])
    expect(status).to_contain_text("API key")


def test_the_schema_is_shown_once_it_has_the_key(page, server):
    page.goto(str(server.base_url.join("docs")))
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("POST /v1/chat/completions")
    expect(page.locator("main")).to_contain_text("max_completion_tokens")
    for kind in "file, required", "Options as JSON text", "list of 4 number":
        expect(page.locator("main")).to_contain_text(kind)
