"""The sharded optimizer, checkpoints, data, and the loop behind `domino-triton train`."""
