"""Addresses and credentials for Bedrock, Vertex and Azure.

Each cloud's own library finds the credentials and renews them. It is imported at the first request.
"""

import os
import re
import threading
from functools import cache
from typing import Any

from bonnie import settings
from bonnie.errors import ConfigError
from bonnie.redaction import register_passing_secret

LIBRARIES = {
    "bedrock": ("botocore", "your AWS credentials"),
    "vertex": ("google.auth", "your Google credentials"),
    "azure": ("azure.identity", "your Entra credentials"),
}

_google_lock = threading.Lock()  # so that turns which find an expired token fetch only one new one


def bedrock_url() -> str:
    return f"https://bedrock-mantle.{aws_region('')}.api.aws"


def aws_region(url: str) -> str:
    if in_url := re.search(r"bedrock-[a-z-]+\.([a-z]+(?:-[a-z]+)+-\d+)\.", url):
        return in_url[1]
    return _name("AWS_REGION", "a region, such as us-east-1", settings.setting(None, "AWS_DEFAULT_REGION"))


def vertex_url() -> str:
    project = _name("GOOGLE_CLOUD_PROJECT", "your project's ID")
    location = _name("GOOGLE_CLOUD_LOCATION", "a location, such as global", "global")
    host = {
        "global": "aiplatform.googleapis.com",
        "us": "aiplatform.us.rep.googleapis.com",
        "eu": "aiplatform.eu.rep.googleapis.com",
    }.get(location, f"{location}-aiplatform.googleapis.com")
    return f"https://{host}/v1/projects/{project}/locations/{location}"


def _name(variable: str, wanted: str, default: str = "") -> str:
    """A setting that becomes part of an address."""
    name = settings.setting(None, variable, default)
    if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z0-9-]+" if "PROJECT" in variable else "[a-z0-9-]+", name):
        raise ConfigError(f"{variable} is {'not usable' if name else 'not set'}. Set it to {wanted}.")
    return name


def aws_signature(region: str, url: str, body: bytes) -> dict[str, str]:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    keys = _aws_credentials().get_frozen_credentials()
    for secret in filter(None, (keys.secret_key, keys.token)):
        register_passing_secret(secret)
    request = AWSRequest("POST", url, data=body)
    SigV4Auth(keys, "bedrock" if "bedrock-runtime" in url else "bedrock-mantle", region).add_auth(request)
    return dict(request.headers.items())


def google_headers() -> dict[str, str]:
    from google.auth.transport.requests import Request

    with _google_lock:
        credentials = _google_credentials()
        if not credentials.valid:
            credentials.refresh(Request())
    headers = {"authorization": f"Bearer {register_passing_secret(credentials.token)}"}
    if credentials.quota_project_id:
        headers["x-goog-user-project"] = credentials.quota_project_id
    return headers


def entra_token(is_for_claude: bool) -> str:
    resource = "ai.azure.com" if is_for_claude else "cognitiveservices.azure.com"
    token: str = _entra_tokens(f"https://{resource}/.default")()
    return token


@cache
def _aws_credentials() -> Any:
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    if (credentials := Session().get_credentials()) is None:
        raise NoCredentialsError
    return credentials


@cache
def _google_credentials() -> Any:
    import google.auth

    return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]


@cache
def _entra_tokens(scope: str) -> Any:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    return get_bearer_token_provider(DefaultAzureCredential(), scope)


def forget_credentials() -> None:
    for found in (_aws_credentials, _google_credentials, _entra_tokens):
        found.cache_clear()


os.register_at_fork(after_in_child=forget_credentials)  # their connections and locks are the parent's
