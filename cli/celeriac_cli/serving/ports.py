"""Listening sockets, with errors that name the port."""

import errno
import socket

from celeriac.errors import ConfigError


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} is already in use. Choose another with {flag}."
            ) from None
        raise ConfigError(f"Can't listen on {host} port {port}: {error.strerror}.") from None


def free_port(preferred: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()
