"""Messages between the ranks of one machine, as files in shared memory. Sending never blocks."""

import ctypes
import os
import select
import time
from collections import Counter
from contextlib import suppress
from functools import cache

from tests.softcard import settings

FOLDER = "/dev/shm"
IN_MOVED_TO = 0x80  # of inotify
_sent = Counter()
_received = Counter()


def _next_path(counter, channel):
    counter[channel] += 1
    return f"{FOLDER}/softcard-{'-'.join(map(str, channel))}-{counter[channel]}"


@cache
def _arrivals(process):
    """Returns a descriptor that is readable once a message has arrived, or None if none is free."""
    libc = ctypes.CDLL(None)
    watcher = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if watcher < 0 or libc.inotify_add_watch(watcher, FOLDER.encode(), IN_MOVED_TO) < 0:
        return None
    return watcher


def _wait_for_any_message():
    watcher = _arrivals(os.getpid())
    if watcher is None:
        time.sleep(0.001)
        return
    poll = select.poll()
    poll.register(watcher, select.POLLIN)
    poll.poll(20)  # ms, in case another thread has taken the notice
    with suppress(BlockingIOError):
        os.read(watcher, 1 << 16)


def send(channel, message):
    """Sends in order on `channel`, a tuple of the communicator, the sender and the receiver."""
    path = _next_path(_sent, channel)
    with open(f"{path}.part", "wb") as file:
        file.write(message)
    os.rename(f"{path}.part", path)


def receive(channel):
    """Returns None if nothing has come within SOFTCARD_PATIENCE."""
    path = _next_path(_received, channel)
    deadline = time.monotonic() + settings.patience()
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return None
        _wait_for_any_message()
    with open(path, "rb") as file:
        message = file.read()
    os.unlink(path)
    return message
