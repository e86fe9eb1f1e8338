"""An engine's statistics, for Prometheus."""

import dataclasses
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from jaxgen.decode import EngineStats

_GAUGES = ("running", "waiting", "used_tokens", "kept_tokens", "cache_tokens")


@dataclasses.dataclass
class _Statistics(Collector):
    stats: EngineStats

    def collect(self) -> Iterator[Metric]:
        for name, value in dataclasses.asdict(self.stats).items():
            family = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            yield family(f"jaxgen_{name}", f"EngineStats.{name}", value)


def metrics_response(stats: EngineStats) -> Response:
    text = prometheus_client.generate_latest(_Statistics(stats))
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
