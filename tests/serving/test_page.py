"""The page, in headless Chromium. These tests skip unless `chromium` and `chromedriver` are on the PATH."""

import base64
import os
import shutil

import numpy as np
import pytest
from detection.signals import ToneScorer
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from serving.service import TOKEN, encode_audio, encode_speech, post_file, run_service, wait_until
from speech import create_labeled_speech, create_speech

from rf_prompt_peft import Detector

CHROMIUM, CHROMEDRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and CHROMEDRIVER), reason="needs chromium and chromedriver")

CHROMIUM_FLAGS = """headless disable-gpu disable-quic disable-dev-shm-usage disable-background-networking disable-sync
    disable-component-update no-first-run no-proxy-server mute-audio use-fake-ui-for-media-stream
    use-fake-device-for-media-stream"""
MARKUP = "<img src=x onerror=alert(1)>"
DROP_FILE = """
const [name, content] = arguments, dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
document.querySelector("h1").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
"""
RECORD_PLAYBACK = """
const start = AudioBufferSourceNode.prototype.start;
window.playbacks = [];
AudioBufferSourceNode.prototype.start = function (when, offset, duration) {
  playbacks.push([offset, offset + duration]);
  start.call(this, when, offset, duration);
};
"""


class NamingScorer(ToneScorer):
    generator_names = (MARKUP,)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (microphone := tmp_path_factory.mktemp("browser") / "input.wav").write_bytes(encode_speech(label=1, seconds=10))
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    flags = [*CHROMIUM_FLAGS.split(), f"use-file-for-fake-audio-capture={microphone}"]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(CHROMEDRIVER)) as driver:
        yield driver


@pytest.fixture(scope="module")
def client():
    with run_service(Detector(NamingScorer()), max_megabytes=2) as client:
        yield client


@pytest.fixture
def page(browser, client):
    open_page(browser, client)
    yield browser
    assert [entry for entry in browser.get_log("browser") if "/v1/score" not in entry["message"]] == []


def open_page(browser, client):
    browser.get(str(client.base_url))
    wait_for_text(browser, "#limits", "up to")


def find_element(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector)


def wait_for_text(page, selector, text):
    wait_until(lambda: any(text in element.text for element in page.find_elements(By.CSS_SELECTOR, selector)))


def drop_file(page, name, content):
    page.execute_script(DROP_FILE, name, base64.b64encode(content).decode())


def get_foreign_resources(page, client):
    urls = page.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert urls
    return [url for url in urls if not url.startswith(f"{client.base_url}/")]


def test_chosen_file_shows_verdict_and_probability(page, client, tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_speech())
    find_element(page, "#file").send_keys(str(tmp_path / "a.wav"))
    wait_for_text(page, "#verdict", "Likely real")
    probability = post_file(client, encode_speech()).json()["fake_probability"]
    assert find_element(page, "#probability").text == f"{probability:.0%}"
    assert page.switch_to.active_element == find_element(page, "#verdict")
    assert all(text in find_element(page, "main").text for text in ("screening tool", "No suspect segments"))
    assert get_foreign_resources(page, client) == []


def test_suspect_segment_plays_on_click_and_on_enter(page, client):
    content = encode_audio(np.concatenate([create_speech(9, 0), create_labeled_speech(1, 1, 11), create_speech(9, 2)]))
    result = post_file(client, content).json()
    ((start, end),) = [(segment["start"], segment["end"]) for segment in result["suspect"]]
    page.execute_script(RECORD_PLAYBACK)
    drop_file(page, "a.wav", content)
    wait_for_text(page, "#verdict", "Likely fake")

    region, timeline = find_element(page, ".region"), find_element(page, "#timeline")
    seconds_per_pixel = result["seconds"] / timeline.rect["width"]
    assert (region.rect["x"] - timeline.rect["x"]) * seconds_per_pixel == pytest.approx(start, abs=0.2)
    assert region.rect["width"] * seconds_per_pixel == pytest.approx(end - start, abs=0.2)
    region.click()
    button = find_element(page, "#segments button")
    button.send_keys(Keys.ENTER)
    assert button.accessible_name.startswith(f"Play 0:{start:04.1f}")
    ActionChains(page).click(find_element(page, "#timeline")).perform()
    assert page.execute_script("return playbacks") == [pytest.approx([start, end])] * 3


def test_file_and_generator_names_stay_text(page):
    drop_file(page, MARKUP, encode_speech(label=1))
    wait_for_text(page, "#file-name", MARKUP)
    assert MARKUP in find_element(page, "#details").text and not page.find_elements(By.CSS_SELECTOR, "main img")
    drop_file(page, MARKUP, b"not audio")
    wait_for_text(page, "[role=alert]", f"{MARKUP} cannot be decoded")
    assert not find_element(page, "#result").is_displayed() and not page.find_elements(By.CSS_SELECTOR, "main img")


def test_oversized_file_shows_limit(page):
    drop_file(page, "a.wav", bytes(2_000_001))
    wait_for_text(page, "[role=alert]", "a.wav is larger than the limit of 2 MB")


def test_microphone_recording_is_scored(page):
    find_element(page, "#record").click()
    wait_for_text(page, "#record", "Stop and analyze")
    ActionChains(page).pause(4).click(find_element(page, "#record")).perform()
    wait_for_text(page, "#verdict, #error", " ")
    assert [find_element(page, name).text for name in ("#error", "#verdict", "#record")] == [
        "",
        "Likely fake",
        "Record",
    ]


def test_narrow_viewport_has_no_horizontal_overflow(page):
    metrics = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    drop_file(page, "w" * 200, encode_speech(label=1))
    wait_for_text(page, "#verdict", "Likely fake")
    scroll_width = page.execute_script("return document.documentElement.scrollWidth")
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert scroll_width <= 320


def test_token_field_authorizes_upload(page):
    assert not find_element(page, "#token").is_displayed()
    with run_service(Detector(ToneScorer()), token=TOKEN) as client:
        open_page(page, client)
        drop_file(page, "a.wav", encode_speech())
        wait_for_text(page, "[role=alert]", "token is missing")
        page.switch_to.active_element.send_keys(TOKEN)
        drop_file(page, "a.wav", encode_speech())
        wait_for_text(page, "#verdict", "Likely real")


def test_api_reference_renders_from_local_files(page, client):
    page.find_element(By.LINK_TEXT, "API reference").click()
    wait_for_text(page, ".opblock-summary-path", "/score")
    assert get_foreign_resources(page, client) == []
