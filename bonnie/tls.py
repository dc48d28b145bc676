"""The certificate authorities that outgoing connections trust."""

import os
import ssl

import certifi

from bonnie.errors import ConfigError

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def named_authorities() -> tuple[str, ...]:
    """The files and folders of certificates that the environment names. Raises `ConfigError`."""
    paths = []
    if variable := next(filter(os.environ.get, _BUNDLE_VARIABLES), ""):
        if not os.path.exists(path := os.environ[variable]):
            raise ConfigError(f"{variable} names {path}, which does not exist. Correct it or unset it.")
        paths.append(path)
    return (*paths, *filter(os.path.isdir, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)))


def ssl_context(authorities: tuple[str, ...]) -> ssl.SSLContext:
    """Trusts the given authorities. Unless a file is among them, also the system's and certifi's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not any(map(os.path.isfile, authorities)):
        context.load_default_certs()
        authorities = (*authorities, certifi.where())
    for path in authorities:
        context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
    return context
