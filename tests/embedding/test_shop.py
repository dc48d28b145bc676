"""The shop example as it is deployed: two gunicorn workers behind a proxy that adds a prefix."""

import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
import requests
from support import BIN, ROOT, Api
from werkzeug.middleware.http_proxy import ProxyMiddleware

PASSWORD = "a test password"
SETTINGS = {"SHOP_SECRET_KEY": "a key for the tests", "SHOP_API_TOKEN": "the-back-office-token"}


class Visitor(Api):
    """Signed in, with the session's cookie and CSRF token."""

    def __init__(self, shop, name):
        super().__init__(f"{shop}/agent")
        with requests.Session() as browser:
            token = re.search(r'csrf_token" value="(.+?)"', browser.get(f"{shop}/sign-in").text)[1]
            home = browser.post(f"{shop}/sign-in", {"name": name, "password": PASSWORD, "csrf_token": token})
            assert (home.url, f"Signed in as {name}" in home.text) == (f"{shop}/", True)
            self.cookie = {"Cookie": f"session={browser.cookies['session']}"}
        self.headers = self.cookie | {"X-CSRFToken": token}


@pytest.fixture
def shop(tmp_path, gunicorn, listen):
    shutil.copytree(ROOT / "examples/shop", tmp_path / "shop", ignore=shutil.ignore_patterns("instance"))
    seed = [BIN / "flask", "seed", "--password", PASSWORD]
    subprocess.run(seed, cwd=tmp_path / "shop", env=os.environ | SETTINGS, check=True)
    assert not (tmp_path / "shop/instance/journal").exists()
    server = gunicorn(None, "-w", "2", "--threads", "8", folder=tmp_path / "shop", env=SETTINGS)
    server.start()
    forward = ProxyMiddleware(
        None, {"/store/": {"target": server.url, "remove_prefix": True, "host": None}}, 60
    )

    def proxy(environ, start_response):
        if not environ["PATH_INFO"].startswith("/store/"):
            start_response("404 Not Found", [])
            return []
        return forward(environ | {"HTTP_X_FORWARDED_PREFIX": "/store"}, start_response)

    yield f"{listen(proxy)}/store"
    assert "Traceback" not in server.log


def refunds(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop/instance/shop.db")) as db:
        return db.execute('SELECT id, refunded_by FROM "order" WHERE refunded_by NOT NULL').fetchall()


def test_customers_see_their_own_orders_and_staff_approve_a_refund(shop, tmp_path):
    ada, ben, sam = (Visitor(shop, name) for name in ("ada", "ben", "sam"))
    hers, his = (each.say("Show my orders", address="help") for each in (ada, ben))
    assert re.findall(r"Order \d: (\w+)", hers["response"]) == ["Teapot", "Kettle"]
    assert re.findall(r"Order \d: (\w+)", his["response"]) == ["Lamp"]
    run = f"/runs/{hers['run_id']}"
    assert [each.get(run).status_code for each in (ada, ben, sam)] == [200, 403, 403]

    accepted = ada.post(run, {"text": "Refund 1"}, headers={"Prefer": "respond-async"})
    assert accepted.headers["Location"] == f"/store/agent/bonnie/v1{run}"
    assert ada.settled(hers["run_id"])["suspend"]["arguments"] == {"order_id": 1}
    approval = {"responses": [{"approved": True}]}
    assert [each.post(f"{run}/respond", approval).status_code for each in (ada, ben)] == [403, 403]
    assert refunds(tmp_path) == []
    assert [each["owner"] for each in sam.ok("/runs?state=waiting")["runs"]] == ["shop:ada"]
    assert "Teapot, $24.00 (refunded)" in sam.ok(f"{run}/respond", approval)["response"]

    ben.say("Refund 2", address="help")  # hers: even an approval does not make it his
    assert "no order 2" in sam.answer(his["run_id"], "approve")["response"]
    assert refunds(tmp_path) == [(1, "sam")]
    assert ada.ok("/openapi.json")["servers"] == [{"url": "/store/agent"}]


def test_a_cookie_alone_posts_nothing_and_a_token_needs_no_csrf_token(shop):
    ada, ben, stranger = Visitor(shop, "ada"), Visitor(shop, "ben"), Api(f"{shop}/agent")
    body = '{"text": "Refund 1"}'
    forged = ada.cookie | {"Origin": "https://elsewhere.example", "Content-Type": "text/plain"}
    for extra, status in [
        ({}, 400),
        ({"X-CSRFToken": ben.headers["X-CSRFToken"]}, 400),
        ({"Authorization": "Bearer a guess"}, 401),
        ({"Authorization": "Basic YTpi"}, 401),
    ]:
        assert stranger.request("POST", "/runs", data=body, headers=forged | extra).status_code == status
    assert ada.ok("/runs")["runs"] == []
    assert stranger.get("/runs").status_code == 401
    signing_out = requests.post(f"{shop}/sign-out", headers=ada.cookie | {"Authorization": "Bearer x"})
    assert signing_out.status_code == 400

    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    script = stranger.as_user(SETTINGS["SHOP_API_TOKEN"])
    assert script.request("POST", "/runs", data=body, headers=as_curl_sends_it).json()["state"] == "completed"


def test_in_a_browser(shop, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is missing: sudo apt-get install chromium")
    from playwright.sync_api import expect, sync_playwright

    def signed_in(name):
        page = browser.new_context().new_page()
        page.goto(f"{shop}/")
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        return page

    def say(text, then):
        ada.get_by_label("Message").fill(text)
        ada.get_by_role("button", name="Send").click()
        expect(ada.locator("#entries")).to_contain_text(then, timeout=30_000)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        ada, sam = signed_in("ada"), signed_in("sam")
        say("<b>Hello</b>", then="You said: <b>Hello</b>")
        say("Request approval", then="Over to you.")  # the model's own question is hers to answer
        say("yes", then="Your decision: approved")
        say("A refund, please", then="Which order?")
        say("2", then="Waiting for our staff.")
        Visitor(shop, "ben").say("Refund 3", address="help")
        approve = sam.get_by_role("button", name="approve")
        expect(approve).to_have_count(2, timeout=30_000)
        sam.locator("#entries p", has_text="shop:ada").get_by_role("button", name="approve").click()
        expect(sam.locator("#entries")).to_contain_text("You answered: approve", timeout=30_000)
        sam.mouse.down()  # a second click at the same spot
        sam.mouse.up()
        expect(approve).to_have_count(1)
        expect(ada.locator("#entries")).to_contain_text("Kettle, $39.00 (refunded)", timeout=30_000)
        assert [run["owner"] for run in Visitor(shop, "sam").ok("/runs?state=waiting")["runs"]] == [
            "shop:ben"
        ]
        browser.close()
    assert refunds(tmp_path) == [(2, "sam")]
