"""Several hosts on one machine: network namespaces on a bridge, with no route to anywhere else.

It needs Linux, root and iproute2.
"""

import os
import subprocess
import sys
from contextlib import suppress
from itertools import permutations
from pathlib import Path

_INSIDE = "CELERIAC_BENCH_IN_NAMESPACE"
_NOBODY = "02:00:00:00:00:ff"


def enter_own_namespaces():
    """Start this program again with a network and mounts of its own, which end when it does."""
    if not os.environ.get(_INSIDE):
        command = ["unshare", "--net", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})


def _run(*words, **options):
    subprocess.run(list(map(str, words)), check=True, **options)


class Network:
    """The first host is this process's own."""

    def __init__(self, names):
        self.names = list(names)
        self._numbers = {name: number for number, name in enumerate(names, 1)}
        self._cuts = []
        Path("/run/netns").mkdir(exist_ok=True)
        _run("mount", "-t", "tmpfs", "tmpfs", "/run/netns")
        _run("ip", "link", "add", "switch", "type", "bridge")
        _run("ip", "link", "set", "switch", "up")
        for name, number in self._numbers.items():
            port = f"port{number}"
            if number > 1:
                _run("ip", "netns", "add", name)
            there = ["netns", name] if number > 1 else []
            _run("ip", "link", "add", port, "type", "veth", "peer", "name", "wire", *there)
            _run("ip", "link", "set", port, "master", "switch", "up")
            self._configure(
                name,
                f"link set wire address {self._mac(name)} up",
                f"address add {self.address(name)}/24 dev wire",
                "link set lo up",
            )
        self._apply()

    def address(self, name):
        return f"192.0.2.{self._numbers[name]}"

    def on(self, name):
        """What goes before a command to run it on that host."""
        return ["nsenter", f"--net=/run/netns/{name}"] if self._numbers[name] > 1 else []

    def cut(self, some, others=None):
        """Drop all packets between two sets of hosts, in silence. Gives what heals that."""
        others = set(others or self.names) - set(some)
        self._cuts.append(cut := {frozenset((a, b)) for a in some for b in others})
        self._apply()

        def heal():
            self._cuts.remove(cut)
            self._apply()

        return heal

    def _apply(self):
        """A host that is cut off is given a hardware address that no host has."""
        cut, lines = set().union(*self._cuts), {name: [] for name in self.names}
        for name, peer in permutations(self.names, 2):
            mac = _NOBODY if frozenset((name, peer)) in cut else self._mac(peer)
            lines[name].append(
                f"neighbour replace {self.address(peer)} lladdr {mac} dev wire nud permanent"
            )
        for name, commands in lines.items():
            self._configure(name, *commands)

    def _mac(self, name):
        return f"02:00:00:00:00:{self._numbers[name]:02x}"

    def _configure(self, name, *commands):
        _run(*self.on(name), "ip", "-batch", "-", input="\n".join(commands), text=True)


class Disk:
    """A small file system in memory, on a folder."""

    def __init__(self, folder, mebibytes):
        self._folder = folder
        folder.mkdir()
        _run("mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", folder)

    def fill(self):
        """Gives what frees the space again."""
        filler = self._folder / "filler"
        with filler.open("wb", buffering=0) as file:
            for size in (2**24, 2**12):
                with suppress(OSError):
                    while True:
                        file.write(bytes(size))
        return filler.unlink

    def close(self):
        _run("umount", "--lazy", self._folder)
