"""The built-in page, in Chromium, on the server and on the gateway."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.endpoints import DROP, event
from support.issuer import CLIENT, SECRET
from support.servers import CHAT, HELLO, free_port

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=\"document.title='hacked'\"> & <b>bold</b>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page
        assert faults == []


@pytest.fixture
def broken(backend):
    """Started before the browser, whose event loop would be in its way."""
    return backend(lambda *_: [event({"content": "half"}), 0.05, DROP])


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def panel(page, title):
    return page.locator(".panel", has=page.get_by_role("heading", name=title, exact=True)).locator(".value")


@pytest.mark.parametrize("through_gateway", [False, True])
def test_chat_shows_text_as_text_with_its_timeline(page, serve, gateway, through_gateway):
    script = [{"match": "endless", "text": "x" * 700}, {"text": MARKUP}]
    place = serve("--simulate", script=script, key=None if through_gateway else "secret")
    place = gateway(place) if through_gateway else place
    key = place.lock() if through_gateway else "secret"
    page.goto(place.url)
    for each in ("wrong", key):
        expect(page.get_by_role("alert")).to_be_visible()
        page.get_by_label("API key").fill(each)
        page.get_by_role("button", name="Use key").click()
    expect(panel(page, "First token")).to_have_text("None lately")

    say(page, MARKUP)
    expect(page.locator(".legend")).to_contain_text("Prefill")
    assert page.locator(".turn .text").all_inner_texts() == [MARKUP, MARKUP]
    assert (page.locator("img, b").count(), page.title(), page.locator(".bar span").count()) == (0, "Tokenmill", 4)
    expect(panel(page, "Time a token")).to_contain_text(" ms")

    say(page, "endless")
    expect(panel(page, "Running")).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    expect(panel(page, "Cancellations")).to_have_text("1")
    expect(panel(page, "Cache hits")).to_contain_text("%")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    place.process.kill()
    expect(panel(page, "Errors")).to_have_text("Unknown")


def test_login_and_a_stream_that_fails(gateway, broken, issuer, page):
    port = free_port()
    settings = issuer.settings(client_id=CLIENT, client_secret={"env": "SECRET"}, public_url=f"http://127.0.0.1:{port}")
    front = gateway(broken, settings=settings, env={"SECRET": SECRET}, port=port)
    page.goto(front.url)
    page.get_by_role("link", name="Log in").click()
    expect(page.locator("#caller")).to_have_text("oidc:ada")
    expect(panel(page, "Errors")).to_have_text("0")
    say(page, "hello")
    expect(page.locator(".error")).to_contain_text("connection broke")
    expect(panel(page, "Errors")).to_have_text("1")
    expect(panel(page, "KV use")).to_have_text("Not reported")

    [cookie] = page.context.cookies()
    sent = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert (cookie["httpOnly"], front.request("/auth/me", headers=sent).status) == (True, 200)
    assert front.request(CHAT, {"messages": HELLO}, sent | {"Origin": "https://evil.example"}).status == 401
    assert front.request("/auth/callback?code=x&state=y", headers={"Cookie": "tokenmill_pending=z"}).status == 401
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("link", name="Log in")).to_be_visible()
    assert front.request("/auth/me", headers=sent).status == 401
