import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fake_providers import KEY, fake_for

from bonnie import Model
from bonnie.models import remote, resolve_model
from bonnie.protocols import Prompt
from bonnie.threads import Stop
from bonnie.values import Message


@pytest.fixture(scope="session")
def httpserver_listen_address():
    return "127.0.0.1", 0


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture
def provider(httpserver):
    """`provider(name, *script, **settings)`: a strict fake, whose `.model` is the `Model` that reaches it."""

    def make(name, *script, **settings):
        fake = fake_for(name)(httpserver, name, *script)
        fake.model = Model(name, **{"base_url": fake.base_url, "api_key": KEY} | settings)
        return fake

    return make


@pytest.fixture(params=["anthropic/claude", "openai/gpt", "compatible/local"])
def name(request):
    """A model of each wire format."""
    return request.param


@pytest.fixture
def certificate(tmp_path):
    key, now = Ed25519PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    day = datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.DNSName("model.invalid")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = tmp_path / "certificate.pem"
    path.write_bytes(builder.add_extension(hosts, False).sign(key, None).public_bytes(pem) + private)
    return path


class Ask:
    """`ask(model, *messages)` makes one model call, and keeps what it reported in `progress`."""

    resolve = staticmethod(resolve_model)

    def __init__(self):
        self.progress, self.stop = [], Stop()

    def __call__(self, model, *messages, tools=(), is_probe=False):
        prompt = Prompt("Be brief.", messages or [Message("user", "Hi")], tools, is_probe=is_probe)
        return resolve_model(model).complete(prompt, lambda *report: self.progress.append(report), self.stop)


@pytest.fixture
def ask():
    return Ask()
