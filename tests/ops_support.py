"""What the tests of the trace, the console and the upkeep commands share."""

import html
import json
import re
import shutil

import pytest
import requests
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from bonnie import Approval, Principal, Unauthenticated, tool
from bonnie.cli import main

TOKEN = "a-long-token-for-the-tests"


def bonnie(*arguments, status=0):
    """Run a command on the test's journal, and return what it printed."""
    result = CliRunner().invoke(
        main, list(map(str, arguments)), env={"BONNIE_JOURNAL": "journal"}, catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def traced(*arguments):
    return json.loads(bonnie("trace", "--json", *arguments))


def stages(entry):
    return [step["stage"] for step in entry["steps"]]


def program(name, package):
    if not (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
        pytest.skip(f"{name} is missing. Install it with: sudo apt-get install {package}")
    return path


def by_name(request):
    """An authenticator for which the token `ann` is `user:ann`."""
    if not request.authorization or request.authorization.token not in ("ann", "bob", "boss"):
        raise Unauthenticated("Nobody has that name.")
    return Principal("user", "user", request.authorization.token)


def refund_tool(done, **approval):
    @tool(approval=Approval(**approval))
    def refund(cents: int) -> str:
        """Return money."""
        done.append(cents)
        return "refunded"

    return refund


class Console:
    """The console without a browser. `token` is sent as a bearer header."""

    def __init__(self, url, token=None):
        self.base = f"{url}/bonnie/console/"
        self.session = requests.Session()
        self.session.headers.update({"Authorization": f"Bearer {token}"} if token else {})

    def get(self, path="", **options):
        return self.session.get(self.base + path, timeout=60, **options)

    def text(self, path=""):
        """What a reader sees."""
        response = self.get(path)
        assert response.status_code == 200, response.text
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())

    def proof(self):
        return re.search(r'name="bonnie_csrf" data-proof value="(\w+)"', self.get("chat").text)[1]

    def post(self, path, headers=None, **fields):
        if "bonnie_csrf" not in fields:
            fields["bonnie_csrf"] = self.proof()
        return self.session.post(self.base + path, fields, headers=headers, allow_redirects=False, timeout=60)

    def sign_in(self, token, **fields):
        return self.post("sign-in", token=token, bonnie_csrf="", **fields)


def scrape(api):
    """Values by name and label values, such as `turns_total http failed`."""
    response = api.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return {
        " ".join([sample.name.removeprefix("bonnie_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }
