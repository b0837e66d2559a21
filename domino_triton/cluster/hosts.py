"""What a rank sets for itself on a cluster: gloo's network interface, and Triton's cache."""

import ipaddress
import os
import socket
import zlib
from contextlib import suppress
from pathlib import Path

import psutil
from triton import knobs

from .rendezvous import Rendezvous

INTERFACE = "GLOO_SOCKET_IFNAME"
NETWORK_FILE_SYSTEMS = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "wekafs",
    "panfs",
    "fuse",
)


def _interfaces() -> dict[str, str]:
    """The names of this host's network interfaces, by address."""
    names = {}
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family != psutil.AF_LINK:
                names[each.address.partition("%")[0]] = name
    return names


def _address_towards(host: str) -> str:
    """This host's address on the route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0].partition("%")[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def host_identity() -> int:
    """A number that tells hosts apart, from the name and the addresses.

    Containers may share a name, and hosts the addresses of their bridges; both together are rare.
    """
    return zlib.crc32(repr((socket.gethostname(), sorted(_interfaces()))).encode())


def route_gloo(rendezvous: Rendezvous, timeout: float) -> None:
    """Points gloo at the interface that reaches the other hosts.

    gloo listens where this host's name leads, which on many systems is the loopback. NCCL finds its
    own way.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    facts = [own, host_identity(), os.environ.get(INTERFACE)]
    everyone = rendezvous.exchange("find each other", facts, timeout)
    addresses, hosts, chosen = zip(*everyone, strict=True)
    routable = [address for address in addresses if not _is_loopback(address)]
    if len(set(hosts)) == 1 or not routable:
        return
    if "lo" in chosen:
        raise ValueError(
            f"{INTERFACE}=lo on rank {chosen.index('lo')} cannot reach the other hosts; unset it"
        )
    if _is_loopback(own):
        own = _address_towards(routable[-1])
    with suppress(socket.gaierror):
        if socket.getaddrinfo(socket.gethostname(), None)[0][4][0] == own:
            return
    os.environ.setdefault(INTERFACE, _interfaces()[own])


def on_the_network(path: Path) -> bool:
    """Whether the path is on a network file system."""
    resolved = path.resolve()
    all_mounts = psutil.disk_partitions(all=True)
    mounts = [mount for mount in all_mounts if resolved.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(NETWORK_FILE_SYSTEMS)


def separate_triton_cache() -> None:
    """Gives this host a Triton cache of its own, if the cache is on a network file system.

    There, a host that replaces a cached kernel takes the file away from another that is reading it.
    """
    folder = Path(knobs.cache.dir)
    host = socket.gethostname()
    if folder.name != host and on_the_network(folder):
        knobs.cache.dir = str(folder / host)
