"""Starts a job: the process groups, the mesh, and what each host must set for them."""
