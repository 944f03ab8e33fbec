"""The page, in headless Chromium."""

import base64
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import visionkern as vk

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
    status, markup = page.get_by_role("status"), "<b>dog</b>"
    expect.set_options(timeout=60_000)
    expect(page.get_by_label("Task")).to_have_value("segmentation")
    page.get_by_role("button", name="Run").click()
    expect(status).to_have_text("Choose an image first.")
    page.evaluate(DROP, list(png(Image.new("RGB", (140, 100), "black"))))
    expect(page.locator("canvas")).to_be_visible()
    page.get_by_label("Prompt").fill(f"{markup}, cat")
    page.keyboard.press("Enter")
    expect(status).to_contain_text("API key")

    page.get_by_label("API key").fill(KEY)
    with page.expect_response("**/upload") as answered:
        page.keyboard.press("Enter")
    reply = answered.value.json()
    expect(status).to_contain_text(f"{len(reply['masks'])} found")
    expect(page.locator("#timings")).to_contain_text("total")
    assert page.locator("#found td:first-child").all_inner_texts() == reply["result"]["labels"]
    assert markup in reply["result"]["labels"]

    # A mask, with its box and tag out of the way, is painted on just its own pixels.
    mask = torch.rand(100, 140) > 0.7
    mask[:, 20:60] = True
    (rle,) = vk.Masks.from_packed(torch.from_numpy(np.packbits(mask, 1))[None], (140, 100)).rle()
    page.evaluate("x => draw(140, 100, [x])", reply["masks"][0] | {"rle": rle, "bbox": [0, 999, 1, 999]})
    drawn = base64.b64decode(page.evaluate("$('canvas').toDataURL()").partition(",")[2])
    assert np.array_equal(np.array(Image.open(io.BytesIO(drawn)).convert("L"))[5::10, 5::10] > 20, mask)
