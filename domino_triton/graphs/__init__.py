"""CUDA graphs of two kinds, which both capture through capture.py.

A whole step, under `dt.graphed`: step.py, with host_state.py and deadline.py.

A model's own two passes, in any other loop: replays.py decides from history.py and room.py which
calls get a recording.py, which is made of segments.py and lives in a pool.py.

replay_checks.py compares the first replay of either kind with a launched pass, by trial.py.
"""
