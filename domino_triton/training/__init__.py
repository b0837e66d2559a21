"""The sharded optimizer, and checkpoints."""
