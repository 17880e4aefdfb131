"""Counts of what the server has done. Labels never name a tenant, user or notebook."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping


class Metrics:
    """A server's counters. They are plain numbers, so Prometheus loads only when scraped."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, str]] = Counter()
        self.request_seconds: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        self.frames: Counter[str] = Counter()
        self.cells: Counter[str] = Counter()
        self.sessions_closed: Counter[str] = Counter()
        self.sockets_dropped = 0

    def record_request(self, method: str, route: str, status: int, seconds: float) -> None:
        labels = (method, route, str(status))
        self.requests[labels] += 1
        self.request_seconds[labels] += seconds

    def exposition(self, gauges: Mapping[str, tuple[str, int]]) -> bytes:
        """Prometheus's text format. `gauges` maps a name to its help text and value."""
        from prometheus_client import CollectorRegistry, ProcessCollector, core, generate_latest
        from prometheus_client.registry import Collector

        requests = core.SummaryMetricFamily(
            "strata_request_seconds", "HTTP requests", labels=("method", "route", "status")
        )
        for labels, count in self.requests.items():
            requests.add_metric(labels, count, self.request_seconds[labels])
        families: list[core.Metric] = [
            requests,
            core.CounterMetricFamily(
                "strata_sockets_dropped", "Sockets dropped for not reading", self.sockets_dropped
            ),
            *(core.GaugeMetricFamily(name, text, value) for name, (text, value) in gauges.items()),
        ]
        for name, text, label, counts in (
            ("strata_frames_received", "WebSocket frames received", "type", self.frames),
            ("strata_cells_finished", "Cells run or reused", "outcome", self.cells),
            ("strata_sessions_closed", "Sessions closed", "reason", self.sessions_closed),
        ):
            families.append(family := core.CounterMetricFamily(name, text, labels=[label]))
            for value, count in counts.items():
                family.add_metric([value], count)

        class FamilyCollector(Collector):
            """A collector of the families above."""

            def collect(self) -> list[core.Metric]:
                return families

        registry = CollectorRegistry()
        registry.register(FamilyCollector())
        ProcessCollector(registry=registry)
        return generate_latest(registry)
