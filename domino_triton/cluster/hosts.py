"""What a rank sets for itself on a cluster: gloo's network interface, and a Triton cache of its own."""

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
    """Their names, by address."""
    found = (
        (name, each) for name, addresses in psutil.net_if_addrs().items() for each in addresses
    )
    return {
        each.address.partition("%")[0]: name
        for name, each in found
        if each.family != psutil.AF_LINK
    }


def _address_towards(host: str) -> str:
    """This host's, on the route there. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0].partition("%")[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def host_identity() -> int:
    """Containers may share a name, and hosts the addresses of their bridges; both together are rare."""
    return zlib.crc32(repr((socket.gethostname(), sorted(_interfaces()))).encode())


def route_gloo(rendezvous: Rendezvous, timeout: float) -> None:
    """gloo listens where this host's name leads, which on many systems is the loopback. NCCL finds its own way."""
    own = _address_towards(os.environ["MASTER_ADDR"])
    everyone = rendezvous.exchange(
        "find each other", [own, host_identity(), os.environ.get(INTERFACE)], timeout
    )
    addresses, hosts, chosen = zip(*everyone, strict=True)
    routable = [address for address in addresses if not _is_loopback(address)]
    if len(set(hosts)) == 1 or not routable:
        return
    if "lo" in chosen:
        raise ValueError(
            f"{INTERFACE}=lo on rank {chosen.index('lo')} cannot reach the other hosts; unset it"
        )
    own = _address_towards(routable[-1]) if _is_loopback(own) else own
    with suppress(socket.gaierror):
        if socket.getaddrinfo(socket.gethostname(), None)[0][4][0] == own:
            return
    os.environ.setdefault(INTERFACE, _interfaces()[own])


def on_the_network(path: Path) -> bool:
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if path.resolve().is_relative_to(mount.mountpoint)
    ]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(NETWORK_FILE_SYSTEMS)


def part_triton_cache() -> None:
    """Over a network, a host that replaces a cached kernel takes the file away from another that is reading it."""
    folder, own = Path(knobs.cache.dir), socket.gethostname()
    if folder.name != own and on_the_network(folder):
        knobs.cache.dir = str(folder / own)
