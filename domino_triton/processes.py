"""What the processes that we start have in common."""

import multiprocessing
import os
import signal
import threading

# A run saves and stops on these. Schedulers warn of a job's end with the last two.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def die_with_parent() -> None:
    """Ends this process when its parent ends, even if the parent is killed outright."""

    def follow() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
