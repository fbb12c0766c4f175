"""The TLS certificates, which a process loads once."""

import functools
import importlib
import os
import ssl
import sys
import threading
from contextlib import suppress

import certifi
import httpx

from ..errors import InputError


def tls_context() -> ssl.SSLContext:
    settings = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if "httpcore" not in sys.modules:
        _load_while_importing_httpcore(*settings)
    return _load(*settings)


def _load_while_importing_httpcore(file: str | None, folder: str | None) -> None:
    """Do the two slowest steps of a first request at once. OpenSSL loads without the GIL."""

    def load() -> None:
        with suppress(InputError):  # the caller loads again, and gets the error
            _load(file, folder)

    certifi.where()  # it imports modules, and two threads that import at once can deadlock
    loader = threading.Thread(target=load, name="sume-tls")
    try:
        loader.start()
    except RuntimeError:  # no thread can start while Python exits
        return
    importlib.import_module("httpcore")
    loader.join()


@functools.cache
def _load(file: str | None, folder: str | None) -> ssl.SSLContext:
    """httpx reads the two variables itself. Here they are the cache key."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise InputError(
            f"The TLS settings cannot be loaded ({error}), so nothing was sent. Correct or unset "
            f"SSL_CERT_FILE ({file or 'not set'}), SSL_CERT_DIR ({folder or 'not set'}) and "
            "SSLKEYLOGFILE."
        ) from error
