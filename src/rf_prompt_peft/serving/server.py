"""The listening socket and the uvicorn server."""

import ipaddress
import logging
import os
import signal
import socket

import uvicorn
from fastapi import FastAPI

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.serving.settings import TOKEN_REMEDY

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 25


def bind_socket(host: str, port: int, has_token: bool) -> socket.socket:
    """Return a socket that is bound but does not listen yet. Port 0 selects a free port.

    Raises:
        InvalidArgumentError: The address is unavailable, or is not a loopback address and `has_token` is false.
    """
    if not 0 <= port <= 65_535:
        raise InvalidArgumentError(f"`port` is {port}; it must be from 0 to 65535.")
    try:
        # An IPv4 address is preferred, because every client tries it for a name such as localhost.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"`host` {host!r} cannot be resolved ({error}). Pass an IP address.") from error
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidArgumentError(
            f"`host` {host} is reachable from other machines, so it needs a token. {TOKEN_REMEDY}"
        )
    listener = socket.socket(family, kind, protocol)
    # On Windows, this option would allow two servers on one port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InvalidArgumentError(
            f"Port {port} of {host} cannot be used ({error.strerror}). Choose another `port` or `host`."
        ) from error
    return listener


def get_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server that logs only warnings and errors, and finishes its requests before it stops."""
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS)
    return uvicorn.Server(config)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, and return normally."""
    server = create_server(app)
    # uvicorn raises the signal again after its shutdown, for the handler that was installed before it started.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener.listen()
    logger.info("Serving on %s. The API is documented at /docs. Press Ctrl+C to stop.", get_url(listener))
    server.run([listener])
