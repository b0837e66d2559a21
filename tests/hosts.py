"""Two hosts on this machine, each with a name, a cache and a temporary folder of its own.

Where namespaces are allowed, each also has its own network, and its name leads to its loopback, as
on Debian. Elsewhere they share the loopback, and only Python knows them by their names.
"""

import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.command import ROOT

NAMES = ("node01", "node02")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
OWN = ["--net", "--uts", "--mount"]
BOOT = 'hostname "$0" && mount --bind "$1" /etc/hosts && echo up && exec cat'
WIRE = """
import sys, pyroute2
with pyroute2.IPRoute() as ip:
    for other in sys.argv[2:]:
        peer = {"ifname": "eth0", "net_ns_pid": int(other)}
        ip.link("add", ifname="eth0", kind="veth", peer=peer)
    ip.addr("add", index=ip.link_lookup(ifname="eth0")[0], address=sys.argv[1], prefixlen=24)
    for name in "lo", "eth0":
        ip.link("set", index=ip.link_lookup(ifname=name)[0], state="up")
"""


class Cluster(NamedTuple):
    on: list  # for each host, the words that run a command there
    first: str  # how the others reach the first host


def _enter(holder, *kinds):
    return ["nsenter", "--target", str(holder.pid), "--user", "--preserve-credentials", *kinds]


def _in_namespaces(folder, stack):
    holders = []
    for name in NAMES:
        lines = [
            f"{'127.0.1.1' if each == name else at} {each}\n"
            for each, at in zip(NAMES, ADDRESSES, strict=True)
        ]
        names = folder / name / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(lines))
        start = [*_enter(holders[0]), "unshare"] if holders else ["unshare", "--map-root-user"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders.append(
            stack.enter_context(
                subprocess.Popen([*start, *OWN, "sh", "-c", BOOT, name, names], **pipes)
            )
        )
        if not holders[-1].stdout.readline():
            raise PermissionError("unshare failed")
    on = [_enter(holder, *OWN, f"--wd={ROOT}") for holder in holders]
    subprocess.run(
        [*on[0], sys.executable, "-c", WIRE, ADDRESSES[0], str(holders[1].pid)], check=True
    )
    subprocess.run([*on[1], sys.executable, "-c", WIRE, ADDRESSES[1]], check=True)
    return Cluster(on, NAMES[0])


def _by_name_alone(folder):
    for name in NAMES:
        (folder / name / "sitecustomize.py").write_text(
            f"import socket\nsocket.gethostname = lambda: {name!r}\n"
        )
    return Cluster([["env", f"PYTHONPATH={folder / name}"] for name in NAMES], "127.0.0.1")


@contextmanager
def two_hosts(folder):
    for name in NAMES:
        (folder / name).mkdir()
    with ExitStack() as stack:
        try:
            cluster = _in_namespaces(folder, stack)
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"the two hosts share one network: {error}", stacklevel=1)
            cluster = _by_name_alone(folder)
        for name, words in zip(NAMES, cluster.on, strict=True):
            words += [
                "env",
                *(
                    f"{each}={folder / name}"
                    for each in ("TMPDIR", "DOMINO_TRITON_CACHE", "TRITON_HOME")
                ),
            ]
        yield cluster
