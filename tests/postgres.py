"""A real PostgreSQL on loopback, which ends with its stack."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.harness import Process, eventually, free_port


def start_postgres(stack, host="127.0.0.1", prefix=()):
    """Give a running server with an empty database. It has `url`, `stop()` and `start()`.

    `prefix` goes before its command, to run it on another host.
    """
    server = _Postgres(stack, host, prefix)
    stack.processes.append(server)
    return server


def _program(name):
    """Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = debian[-1] if debian else shutil.which(name)
    assert found, f"Install PostgreSQL: {name} is not on PATH"
    return found


class _Postgres(Process):
    def __init__(self, stack, host, prefix):
        self.port = free_port()
        self.url = f"postgresql://celeriac@{host}:{self.port}/postgres"
        # PostgreSQL refuses to run as root, and no other user can enter root's test folders.
        self._data = tempfile.TemporaryDirectory(prefix="celeriac-postgres-")
        folder = self._data.name
        options = {"cwd": folder}
        if os.geteuid() == 0:
            options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        cluster = ["--username=celeriac", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        initdb = [_program("initdb"), "--no-sync", *cluster, folder]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        listen = ["-h", host, "-p", self.port, "-k", ""]
        command = [_program("postgres"), "-D", folder, *listen, "-c", "fsync=off"]
        if prefix:  # Only root may enter another host.
            command = [*prefix, "setpriv", f"--reuid={options.pop('user')}", *command]
            Path(folder, "pg_hba.conf").write_text("host all all samenet trust\n")
        super().__init__(command, stack.folder / f"postgres-{self.port}.log", **options)

    def start(self):
        super().start()
        eventually(self._is_ready)

    def stop(self, number=signal.SIGINT):
        """SIGINT cuts clients off, where SIGTERM would wait for them."""
        return super().stop(number)

    def kill_tree(self):
        # SIGKILL would leave the server's shared memory behind.
        self.stop(signal.SIGQUIT)
        self._data.cleanup()

    def _is_ready(self):
        assert self.popen.poll() is None, self.log()
        return subprocess.run([_program("pg_isready"), "-q", "-d", self.url]).returncode == 0
