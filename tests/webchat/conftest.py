import pytest
from webchat_support import TOKEN, TOOLS, Hesitant, customer

from bonnie import WebChat, bearer_token


@pytest.fixture
def shop(serve):
    """`shop(chat={...}, **settings)`: the staff's `Api` of an agent with a web chat."""

    def start(chat=None, **settings):
        channel = WebChat(**{"authenticator": customer, "show_tools": ["book"]} | (chat or {}))
        api = serve(
            model=Hesitant(), tools=TOOLS, channels=[channel], authenticator=bearer_token(TOKEN), **settings
        )
        api.headers = api.as_user(TOKEN).headers
        api.decide = lambda text: api.answer(api.ok("/runs?state=waiting")["runs"][0]["run_id"], text)
        return api

    return start
