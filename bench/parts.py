"""The command line of a script whose parts each give one figure of step.json's headline."""

from collections.abc import Callable, Mapping
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple

from bench.harness import NVLS, Bench, parser
from bench.workloads import Shape
from domino_triton.scheduler.collectives import emulating


class Part(NamedTuple):
    # Returns the details, and the figure unless its peer was left out.
    measure: Callable[[Bench, Shape], tuple[dict[str, Any], float | None]]
    shape: Shape
    key: str
    packages: tuple[str, ...] = ()  # the peer's, which run only on a GPU


def _peer_versions(bench: Bench, packages: tuple[str, ...]) -> dict[str, str]:
    """Returns the versions of a peer's packages. On a GPU it ends the script if one is missing."""
    if not bench.gpu:
        print(f"The peer on {' and '.join(packages)} is left out: it needs a GPU")
        return {}
    installed = packages_distributions()
    missing = [package for package in packages if package not in installed]
    if missing:
        raise SystemExit(f"the peer needs {' and '.join(missing)}; install the [bench] extra")
    return {name: version(name) for package in packages for name in installed[package]}


def run_parts(description: str | None, parts: Mapping[str, Part], tp: int) -> None:
    options = parser(description)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = options.parse_args()
    bench = Bench(given, tp)
    if not emulating():
        raise SystemExit("these figures are of one GPU; run it without torchrun")
    for name in given.parts:
        measure, shape, key, packages = parts[name]
        shape = shape.on(bench)
        results: dict[str, Any] = {"shape": str(shape)}
        if packages:
            results["peer_versions"] = _peer_versions(bench, packages)
        details, figure = measure(bench, shape)
        if given.link != NVLS:
            key = key.replace("nvls", bench.link.name)
        headline = {} if figure is None else {key: figure}
        part = name.replace("-", "_")
        bench.record_part(part, {shape.preset: results | details}, headline=headline)
