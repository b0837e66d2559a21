import json
import os
import subprocess
import sys

import pytest

from tests.command import ROOT

SHARED_MEMORY = {
    80: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
}  # sm_80's kernels also serve the smaller sm_86 and sm_89.
STACK = 64  # bytes: a few spilled words


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.build", str(architecture)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    assert len({build["kernel"] for build in builds}) == 17
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[architecture] and build["stack"] <= STACK, build
        assert not build["wgmma"] or build["waits"] < build["wgmma"], build  # As many waits: ptxas serialised them.
    on_wgmma = {build["kernel"] for build in builds if build["wgmma"]}
    matmuls = {"_matmul", "_grouped_matmul", "_grouped_gradient", "_forward", "_query_gradient", "_key_gradient"}
    assert on_wgmma == (matmuls if architecture == 90 else set())
