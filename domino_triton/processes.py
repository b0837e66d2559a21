"""What the processes that we start have in common."""

import multiprocessing
import os
import threading


def die_with_parent() -> None:
    """Even if the parent is killed outright."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
