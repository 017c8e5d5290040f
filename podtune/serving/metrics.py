"""The figures that `/metrics` gives to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from podtune.generation.engine import Occupancy

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)


class Metrics:
    def __init__(self, occupancy: Occupancy) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"podtune_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"podtune_{name}", meaning, registry=registry)

        self.responses = counter("responses", "Responses begun, by HTTP status.", "status")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, for each sequence.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that the cache supplied.")
        self._waiting = gauge("waiting_sequences", "Sequences that wait for a slot.")
        self._running = gauge("running_sequences", "Sequences in the batch.")
        self._free_slots = gauge("free_slots", "Slots that hold no sequence.")
        self._first_token = Histogram(
            "podtune_time_to_first_token_seconds",
            "From a request's arrival to the first token of each of its sequences.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.show(occupancy)

    def count_start(self, prompt_tokens: int, cached_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(cached_tokens)
        self._first_token.observe(seconds)

    def show(self, occupancy: Occupancy) -> None:
        self._waiting.set(occupancy.waiting)
        self._running.set(occupancy.running)
        self._free_slots.set(occupancy.free_slots)
