import pytest
from chat_support import NAMES, Bot, channel_of, echo, fake_of, load_key_unchecked
from cryptography.hazmat.primitives import serialization

from bonnie import delivery
from bonnie.platforms import base
from bonnie.testing import ScriptedModel


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(delivery, "MAX_PAUSE", 0.2)
    monkeypatch.setattr(base, "LANDING_SECONDS", 0)
    monkeypatch.setattr(serialization, "load_pem_private_key", load_key_unchecked)


@pytest.fixture
def make_fake():
    fakes = []

    def make(name, **options):
        fakes.append(fake_of(name, **{"rate": None} | options))
        return fakes[-1]

    yield make
    for fake in fakes:
        fake.close()


@pytest.fixture(params=NAMES)
def fake(request, make_fake):
    return make_fake(request.param)


@pytest.fixture
def start(make_agent):
    """`start(fake, *script, channel={...}, **settings)`: a running `Bot`. `fake` may be a list."""
    connected = []

    def make(fakes, *script, channel=(), connect=True, **options):
        fakes = fakes if isinstance(fakes, list) else [fakes]
        model = ScriptedModel(*script or [echo])
        channels = [channel_of(each.name, **each.settings | dict(channel)) for each in fakes]
        bot = Bot(make_agent(model=model, channels=channels, **options), model)
        for each in fakes:
            each.connect(bot if connect else None)
        connected.extend(fakes)
        bot.agent.start()
        return bot

    yield make
    for each in connected:
        each.recover()
