"""Geodesics.

A projection goes from two anchors and a matrix to the `t` of the nearest point in the natural distance. pyRiemann's
geodesic and squared distance are passed to SciPy's Brent minimiser, with a tolerance of 1e-6. The fit makes 8 starts.
"""

from benchmarks import implementations, problems
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import require_speedup
from benchmarks.versions import compare_versions


def generate_benchmarks(executables: Executables) -> SuiteItems:
    ours, peer = {OURS: implementations.prepare_projection}, {"pyRiemann": implementations.prepare_pyriemann}
    for d in (20, 200, 1000):
        name, warm_up = f"Projection, d = {d:,}", problems.simulate_geodesic(5)
        yield Benchmark(name, problems.simulate_geodesic(d), ours, peer, warm_up, is_extended=d > 200)
        yield require_speedup(name, 5, *peer)
    name, versions = (
        "Fit, three anchors, d = 300",
        compare_versions("cg.fit(data, cg.GeodesicFamily(anchors))", executables),
    )
    yield Benchmark(name, problems.simulate_anchors(300), versions, warm_up=problems.simulate_anchors(30), is_slow=True)
    yield require_speedup(name, 3, PREVIOUS)
