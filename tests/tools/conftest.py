import random

import pytest
from hands_support import Desk, obey

from bonnie import bearer_token

TOKEN = "token-of-the-desk"


@pytest.fixture
def make_desk(serve, tmp_path):
    """`make_desk(**settings)`: a conversation over HTTP with an agent that makes the calls it is told to."""

    def make(**settings):
        api = serve(obey, authenticator=bearer_token(TOKEN), **settings)
        api.headers = api.as_user(TOKEN).headers
        return Desk(api, tmp_path / "journal")

    return make


@pytest.fixture
def nap():
    """A length of sleep that marks this test's processes, and ends them should the test fail."""
    return f"100.{random.SystemRandom().randrange(10**12)}"
