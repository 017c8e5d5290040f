"""Open the server's socket, and answer on it from a thread."""

import ipaddress
import os
import socket
import threading
from contextlib import contextmanager
from typing import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from podtune.console import warn
from podtune.errors import InputError
from podtune.settings.declared import KEY_VARIABLE

_TIME_TO_SEND = 10  # Seconds for which a server that has finished waits for slow clients.


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        is_unknown = isinstance(error, (socket.gaierror, UnicodeError))
        cause = "No such host" if is_unknown else os.strerror(getattr(error, "errno", 0))
        raise InputError(f"Cannot listen on --host {host} --port {port}: {cause}.") from None
    # Connections inherit this. Without it, a small chunk can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
        warn(
            f"--host {host} is open to a network, and there is no key, so anyone who reaches it "
            f"can use the model. Give --api_key, or set {KEY_VARIABLE}."
        )
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def answering(app: ASGIApp, listener: socket.socket, on_end: Callable[[], None]) -> Iterator[None]:
    """Run uvicorn in a thread, which leaves the signals to the main one.

    There is no access log, since an address may hold a prompt or a key.
    """
    config = uvicorn.Config(
        app, interface="asgi3", lifespan="off", ws="none", log_level="error", access_log=False
    )
    server = uvicorn.Server(config)

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            on_end()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_TIME_TO_SEND)
