"""Files reach the model in its provider's form, or as a note. None stops a turn."""

import base64

import pytest
from fake_providers import KEY, PDF, PNG, Say, error

from bonnie import File
from bonnie.models.formats import media

IMAGE = File("dot.png", "image/png", PNG)
DOCUMENT = File("bill.pdf", "application/pdf", PDF)
BROKEN = File("torn.png", "image/png", PNG[:30])  # only a decoder can tell


def encoded(file):
    return base64.b64encode(file.data).decode()


@pytest.mark.parametrize("name", ["anthropic/a", "openai/b", "compatible/c", "gemini/d"])
def test_files_in_a_message_and_in_results(name, provider, make_agent):
    def scan(page: int) -> File:
        """Scan a page."""
        return [IMAGE, DOCUMENT][page]

    fake = provider(name, Say(calls=[("scan", '{"page": 0}'), ("scan", '{"page": 1}')]))
    mislabelled = File("photo.jpg", "image/jpeg", PNG)
    make_agent(model=fake.model, tools=[scan]).at("desk").send("Look", files=[mislabelled, DOCUMENT])
    assert (fake.last.count(encoded(IMAGE)), fake.last.count(encoded(DOCUMENT))) == (2, 2)
    assert fake.refusals == []


def test_an_image_joins_the_context_lines_for_a_local_template(provider, make_agent):
    fake = provider("llamacpp/a")
    make_agent(model=fake.model).at("desk").send("Look", files=[IMAGE])
    assert [part["type"] for part in fake.bodies[0]["messages"][0]["content"]] == [
        "text",
        "text",
        "image_url",
    ]


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        *(
            (File("a.csv", "application/vnd.ms-excel", "thé,2\r\nend".encode(encoding)), '":\\nthé,2\\nend')
            for encoding in ("utf-8", "utf-8-sig", "utf-16")
        ),
        (File("a.env", "text/plain", f"KEY={KEY}".encode()), "KEY=[redacted]"),
        (File("a.txt", "text/plain", "thé.".encode("cp1252")), "it is not UTF-8 text"),
        (File("a.txt", "text/plain", b"x" * (media.MAX_TEXT_BYTES + 1)), "it is too large"),
        (File("a.txt", "text/plain", b""), "it is empty"),
        (File("a.png", "image/png", b"<html>Sign in</html>"), "its bytes are not image/png"),
        (File("a.zip", "application/zip", b"PK\3\4\0\0\xff"), "cannot take application/zip"),
        (DOCUMENT, "cannot take application/pdf"),
    ],
)
def test_text_files_and_notes(file, shown, provider, make_agent):
    fake = provider("groq/a")
    assert make_agent(model=fake.model).at("desk").send("Look", files=[file]).response == "Done."
    assert shown in fake.last
    assert fake.refusals == []


def test_a_file_that_the_provider_refuses_spoils_no_turn_and_no_other_file(name, provider, make_agent):
    fake = provider(name)
    agent = make_agent(model=fake.model)
    agent.at("desk").send("One", files=[DOCUMENT])
    assert agent.at("desk").send("Two", files=[BROKEN]).response == "Done."
    assert 'torn.png\\" is not shown: the model could not read it' in fake.last
    assert encoded(DOCUMENT) in fake.last
    agent.stop()
    assert make_agent(model=fake.model).at("desk").send("Three", files=[IMAGE]).response == "Done."
    assert encoded(IMAGE) in fake.last


def test_a_model_without_sight_gets_a_note(provider, make_agent):
    fake = provider("llamacpp/a", error(500, "image input is not supported"))
    assert make_agent(model=fake.model).at("desk").send("Look", files=[IMAGE]).response == "Done."
    assert "could not read it" in fake.last


def test_a_file_that_overflows_the_context_becomes_a_note(name, provider, make_agent):
    fake = provider(name)
    fake.context_bytes = 5000
    book = File("book.txt", "text/plain", b"word " * 2000)
    assert make_agent(model=fake.model).at("desk").send("Read", files=[book]).response == "Done."
    assert "too large for the model's context" in fake.last


def test_the_oldest_media_make_room_and_an_outsize_file_is_a_note(provider, make_agent, monkeypatch):
    monkeypatch.setattr(media, "MAX_MEDIA_BYTES", 100)
    monkeypatch.setattr(media, "MAX_REQUEST_MEDIA_BYTES", 100)
    fake = provider("anthropic/a")
    desk = make_agent(model=fake.model).at("desk")
    desk.send("One", files=[DOCUMENT])
    desk.send("Two", files=[IMAGE, File("huge.png", "image/png", PNG * 2)])
    assert fake.last.count('"base64"') == 1
    assert encoded(IMAGE) in fake.last
    assert all(note in fake.last for note in ("too large in all", "the limit is 100"))
