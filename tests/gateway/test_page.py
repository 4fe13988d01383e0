"""The page in a real Chromium, served by the real front."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.support import MIB, fake_model, front
from tests.support.server import SMOL

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=window.ran=1><b>é 漢字 &amp;"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_ROUTE = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    program = os.getenv("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Put chromium on the PATH, or set CHROMIUM to its program or to Chrome's."
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A tab, which must raise no error, break no rule of its policy, and stay on its server."""
    page, faults, urls = browser.new_page(viewport={"width": 1200, "height": 700}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert not faults
    assert all(url.startswith(urls[0]) for url in urls)
    page.close()


@pytest.fixture
def server(tmp_path):
    shelf = tmp_path / ".lmstudio/models"
    fake_model(shelf / "org/chat", size=500 * MIB, plan=600 * MIB)
    fake_model(shelf / "org/embedder", "embedding", plan=200 * MIB)
    fake_model(shelf / "org/broken", error=MARKUP)
    fake_model(shelf / "org" / MARKUP)
    with front(tmp_path) as running:
        yield running


def row(page, model):
    return page.locator("#models li").filter(has=page.get_by_role("heading", name=model))


def say(page, text, model=None):
    if model:
        page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def steer(page, **fields):
    """Add the fields that direct a stand-in to the page's requests, and return those as sent."""
    sent = []

    def forward(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.route(CHAT_ROUTE, forward)
    return sent


def test_a_model_is_loaded_and_released_from_the_keyboard(page, server):
    page.goto(server.url)
    expect(row(page, "org/chat")).to_contain_text("chat · 500 MiB")
    expect(page.locator("#chat-model option")).to_have_text(
        [f"org/{MARKUP}", "org/broken", "org/chat"]
    )
    page.get_by_label("Load org/chat").click()
    page.get_by_label("Load org/embedder").press("Enter")
    for model in ("org/chat", "org/embedder"):
        expect(row(page, model)).to_contain_text("ready")
    expect(row(page, "org/chat")).to_contain_text("32,768 tokens of context")
    expect(page.locator("#memory")).to_contain_text("800 MiB planned")
    bar, chat = (page.locator(x).bounding_box() for x in ("#memory-bar", "#memory-bar .color-0"))
    total = server.http.get("/gateway/status").json()["memory"]["total"]
    assert chat["width"] == pytest.approx(bar["width"] * 600 * MIB / total, abs=3)

    expect(page.get_by_label("Release org/embedder")).to_be_focused()
    page.keyboard.press("Enter")
    expect(row(page, "org/embedder")).to_contain_text("Asleep")
    expect(page.get_by_label("Load org/embedder")).to_be_disabled()
    expect(page.locator("#legend li")).to_have_text(["org/chat 600 MiB", re.compile("Unplanned")])


def test_a_conversation_streams_stops_and_goes_on(page, server):
    page.goto(server.url)
    sent = steer(page, max_tokens=2000, token_seconds=0.05, token="a ")
    say(page, "one\ntwo", "org/chat")
    expect(page.locator(".text")).to_contain_text("a a a")
    expect(page.locator("#speed")).to_have_text(re.compile(r"^(1\d|20)\.\d$"))
    expect(page.locator("#requests")).to_contain_text("1 running")
    expect(page.locator("#hits")).to_have_text("80%")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#requests")).to_contain_text("0 running")
    assert server.events("org/chat", "abort")

    partial, sent = page.locator(".text").text_content(), steer(page)
    say(page, "three")
    expect(page.locator(".reply .facts").last).to_contain_text("first after")
    assert [message["content"] for message in sent[0]["messages"]] == ["one\ntwo", partial, "three"]
    page.get_by_role("button", name="New chat").click()
    say(page, "four")
    expect(page.locator(".text")).to_have_text(["word0 word1 word2"])
    assert sent[1]["messages"] == [{"role": "user", "content": "four"}]


def test_names_replies_and_errors_stay_text(page, server):
    page.goto(server.url)
    steer(page, token=MARKUP, max_tokens=2)
    say(page, MARKUP, f"org/{MARKUP}")
    expect(page.locator(".text")).to_have_text(MARKUP * 2)
    for place in (".question", ".reply h3", "#legend", "#models"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    say(page, "Hello", "org/broken")
    expect(page.locator("#chat-error")).to_contain_text(MARKUP)
    expect(row(page, "org/broken").locator(".error")).to_contain_text(MARKUP)
    expect(page.get_by_label("Message")).to_have_value("Hello")
    assert page.locator("main img").count() == 0
    assert page.evaluate("window.ran") is None


def test_thinking_is_kept_apart_and_a_cut_stream_is_reported(page, server):
    page.goto(server.url)
    deltas = ({"reasoning": MARKUP}, {"content": "\n\n"}, {"content": "Yes"})
    events = "".join(f"data: {json.dumps({'choices': [{'delta': x}]})}\r\n\r\n" for x in deltas)
    page.route(CHAT_ROUTE, lambda route: route.fulfill(body=f": keep-alive\n\n{events}"))
    say(page, "Hello", "org/chat")
    expect(page.locator("#chat-error")).to_have_text("The reply was cut off.")
    page.get_by_text("Thinking").click()
    expect(page.locator(".thinking")).to_have_text(MARKUP)
    assert page.locator(".text").text_content() == "Yes"


def test_a_crash_in_a_reply_shows_its_cause(page, server):
    page.goto(server.url)
    steer(page, crash_at=2)
    say(page, "Hello", "org/chat")
    expect(page.locator("#chat-error")).to_contain_text("The GPU has gone")
    expect(page.locator(".text")).to_have_text("word0 word1")


def test_it_asks_for_the_key_finds_downloads_and_notices_the_end(page, tmp_path):
    with front(tmp_path, "--api-key", "secret") as running:
        page.goto(running.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("refused that key")).to_be_visible()
        page.keyboard.type("secret\n")
        expect(page.get_by_text("The disk has no models")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_disabled()
        fake_model(tmp_path / ".lmstudio/models/org/new")
        page.wait_for_timeout(1100)  # The front looks at the disk at most once a second.
        page.reload()
        say(page, "Hello")
        expect(page.locator(".text")).to_have_text("word0 word1 word2")
        assert "secret" not in page.url and not page.context.cookies()
    expect(page.locator("#connection")).to_have_text("Not connected")


_LEAST_CONTRAST = """() => {
  const light = (color) => {
    const [r, g, b] = color.match(/[\\d.]+/g).map((x) => x / 255)
      .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const color = getComputedStyle(node).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : color;
  };
  return Math.min(...[...document.querySelectorAll("body *")].map((node) => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return node.innerText ? Math.max(ratio, 1 / ratio) : Infinity;
  }));
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_on_a_narrow_screen(page, server, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.url)
    steer(page, token="x" * 100)
    say(page, "y" * 200, "org/chat")
    expect(page.locator(".reply .facts")).to_contain_text("first after")
    assert page.evaluate(_LEAST_CONTRAST) >= 4.5  # This is WCAG's level AA.
    for place in ("html", "#messages"):
        assert page.locator(place).evaluate("node => node.scrollWidth <= node.clientWidth")


def test_real_models_answer_in_it(page, tmp_path):
    """With PAGE_PICTURE set to a file, this also takes the picture of the docs."""
    from huggingface_hub import constants, snapshot_download

    for model in (SMOL, EMBEDDER):
        files = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(model, allow_patterns=files)
    (config := tmp_path / "config.toml").write_text(
        f'version = 1\n[flags]\n"{EMBEDDER}" = "--dtype float32"\n'
        f'"{SMOL}" = "--dtype float32 --override-generation-config.temperature 0"'
    )
    arguments = (SMOL, EMBEDDER, "--config", config)
    with front(tmp_path, *arguments, real=True, HF_HUB_CACHE=constants.HF_HUB_CACHE) as running:
        page.goto(running.url)
        page.get_by_label(f"Load {EMBEDDER}").click()
        for model in (SMOL, EMBEDDER):
            expect(row(page, model)).to_contain_text("ready", timeout=600_000)
        # The cache holds whole blocks, and it takes two turns to fill one.
        questions = (
            "What is the capital of France?",
            "Describe that city in two sentences.",
            "Name one museum there.",
        )
        for index, question in enumerate(questions):
            say(page, question)
            facts = page.locator(".reply .facts").nth(index)
            expect(facts).to_contain_text("tokens at", timeout=600_000)
        expect(page.locator(".text").first).to_contain_text("Paris")
        expect(facts).to_contain_text("prompt tokens cached")
        counters = running.status(SMOL)["counters"]
        hits = f"{counters['cached_tokens']} of {counters['prompt_tokens']},"
        expect(page.locator("#hits-detail")).to_contain_text(hits)
        if file := os.getenv("PAGE_PICTURE"):
            page.screenshot(path=file)
