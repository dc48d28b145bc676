"""The providers by prefix, and how a `Model` is settled into an endpoint."""

import json
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from bonnie import settings
from bonnie.errors import ConfigError
from bonnie.redaction import register_secret

Api = Literal["messages", "responses", "chat"]
IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
PDF = "application/pdf"
CONTEXT_VARIABLE = "BONNIE_CONTEXT_TOKENS"


class Provider(NamedTuple):
    api: Api
    base_url: str
    url_variable: str
    key_variable: str
    needs_key: bool = True
    media: frozenset[str] = IMAGE_TYPES
    context_tokens: int | None = None


_ALL_MEDIA = IMAGE_TYPES | {PDF}
_GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"


def _provider(prefix: str, api: Api, base_url: str, **traits: Any) -> Provider:
    return Provider(api, base_url, f"{prefix}_BASE_URL", f"{prefix}_API_KEY", **traits)


PROVIDERS = {
    "anthropic": _provider("ANTHROPIC", "messages", "https://api.anthropic.com", media=_ALL_MEDIA),
    "openai": _provider("OPENAI", "responses", "https://api.openai.com/v1", media=_ALL_MEDIA),
    "azure": Provider("responses", "", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", media=_ALL_MEDIA),
    "gemini": _provider("GEMINI", "chat", _GEMINI, media=_ALL_MEDIA),
    "openrouter": _provider("OPENROUTER", "chat", "https://openrouter.ai/api/v1", media=_ALL_MEDIA),
    "groq": _provider("GROQ", "chat", "https://api.groq.com/openai/v1"),
    "deepseek": _provider("DEEPSEEK", "chat", "https://api.deepseek.com"),
    # Ollama drops what does not fit without a word, so its smallest default is assumed.
    "ollama": _provider("OLLAMA", "chat", "http://localhost:11434/v1", needs_key=False, context_tokens=4096),
    "llamacpp": _provider("LLAMACPP", "chat", "http://localhost:8080/v1", needs_key=False),
    "vllm": _provider("VLLM", "chat", "http://localhost:8000/v1", needs_key=False),
    "compatible": _provider("OPENAI", "chat", "", needs_key=False, media=_ALL_MEDIA),
}


@dataclass(frozen=True, eq=False)
class Model:
    """A model as `"provider/name"`, with settings. What is left out comes from the environment.

    `options` are added to each request's body as they are, and `headers` to its headers.
    `timeout` is the longest silence, in seconds, that a reply may have.
    """

    name: str
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    max_tokens: int | None = None
    context_tokens: int | None = None
    retries: int = 2
    timeout: float = 300
    options: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A `Model` with nothing left open."""

    model: Model
    provider: str
    model_id: str
    base_url: str
    api_key: str = field(repr=False)
    context_tokens: int | None

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.model_id}"

    @property
    def traits(self) -> Provider:
        return PROVIDERS[self.provider]


def settle(model: Model) -> Endpoint:
    prefix, _, model_id = (part.strip() for part in str(model.name).partition("/"))
    if (provider := PROVIDERS.get(prefix := prefix.lower())) is None or not model_id:
        raise ConfigError(
            f'The model {model.name!r} is unknown. Give "demo", or "provider/name" with one of these'
            f" providers: {', '.join(PROVIDERS)}."
        )
    _check_settings(model)
    api_key = settings.secret(model.api_key, provider.key_variable)
    if prefix == "compatible" and model.base_url and not model.api_key:
        # OpenAI's key goes only to the address that is set beside it.
        is_paired = model.base_url.rstrip("/") == settings.setting(None, provider.url_variable).rstrip("/")
        api_key = api_key if is_paired else ""
    if provider.needs_key and not api_key:
        raise ConfigError(f"The model {model.name} has no key. Set {provider.key_variable}.")
    if not re.fullmatch(r"[!-~]*", api_key):
        raise ConfigError(f"The key for {model.name} has a space or a stray character in it. Copy it again.")
    base_url = _base_url(model, prefix, provider)
    return Endpoint(model, prefix, model_id, base_url, api_key, _context_tokens(model, provider))


def _base_url(model: Model, prefix: str, provider: Provider) -> str:
    url = settings.setting(model.base_url, provider.url_variable, provider.base_url).rstrip("/")
    remedy = f"Set {provider.url_variable}, or give Model(..., base_url=)"
    if not url:
        raise ConfigError(f"The model {model.name} has no address. {remedy}.")
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        parts.netloc.encode("idna")
    except ValueError:
        is_usable = False
    if not is_usable or re.search(r"[\s#]", url) or "@" in parts.netloc:
        raise ConfigError(
            f"The address of {model.name} is not usable. {remedy}, as http(s)://host/path with no password."
        )
    path = parts.path.rstrip("/")
    if prefix == "azure":
        path = path.removesuffix("/v1").removesuffix("/openai") + "/openai/v1"
    elif prefix == "anthropic":
        path = path.removesuffix("/v1")
    elif prefix == "ollama":
        path = path or "/v1"
    return parts._replace(path=path).geturl()


def _context_tokens(model: Model, provider: Provider) -> int | None:
    if model.context_tokens or not (text := settings.setting(None, CONTEXT_VARIABLE)):
        return model.context_tokens or provider.context_tokens
    if not re.fullmatch(r"[1-9][0-9]{0,9}", text):
        raise ConfigError(f"{CONTEXT_VARIABLE}={text} is not usable. Give a whole number, such as 32768.")
    return int(text)


def _check_settings(model: Model) -> None:
    for name, kind, least in (
        ("max_tokens", int, 1),
        ("context_tokens", int, 1),
        ("retries", int, 0),
        ("timeout", int | float, 0.001),
    ):
        value = getattr(model, name)
        if not (value is None and name.endswith("_tokens")) and not (
            isinstance(value, kind) and least <= value < 1e9
        ):
            raise ConfigError(f"Model({name}={value!r}) is not usable. Give a number from {least} up.")
    try:
        json.dumps({**model.options}, allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError(
            f"The options of {model.name} are not usable. Give a dict of JSON values."
        ) from None
    for name, value in model.headers.items():
        if not isinstance(value, str) or not re.fullmatch(r"[\w-]+:[ -~]*", f"{name}:{value}", re.ASCII):
            raise ConfigError(f"The header {name!r} of {model.name} is not usable. Give one line of ASCII.")
        if re.search("key|token|auth|secret", name, re.IGNORECASE):
            register_secret(value.removeprefix("Bearer "))
