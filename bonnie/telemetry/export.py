"""Sets up OpenTelemetry's SDK from the standard variables, for an application that has set up none."""

import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

from bonnie import telemetry
from bonnie.redaction import describe

log = logging.getLogger("bonnie")

_ASKING = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # each protocol's entry point
_lock = threading.Lock()


def start_exporting() -> None:
    """Called in each worker, after the fork. A mistake is logged, since the agent can serve without spans."""
    if not any(map(_variable, _ASKING)) or _variable("OTEL_TRACES_EXPORTER") == "none":
        return
    with _lock:
        if telemetry.is_on() or _variable("OTEL_SDK_DISABLED") == "true":
            return
        try:
            _set_provider()
        except ImportError:
            log.warning(
                "OTEL_* asks for traces, and none are sent."
                " Run: pip install opentelemetry-sdk opentelemetry-exporter-otlp"
            )
        except Exception as error:
            log.warning("OTEL_* asks for traces, and none are sent: %s", describe(error))


def _set_provider() -> None:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if telemetry.is_on():  # OTEL_PYTHON_TRACER_PROVIDER names one
        return
    exporters = list(_exporters())
    provider = TracerProvider()  # it reads the resource and the sampler itself, and flushes at exit
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def _exporters() -> Iterator[Any]:
    from importlib.metadata import entry_points

    installed = {each.name: each for each in entry_points(group="opentelemetry_traces_exporter")}
    for name in map(str.strip, (_variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        if name == "otlp":
            protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable(
                "OTEL_EXPORTER_OTLP_PROTOCOL"
            )
            if protocol and protocol not in _OTLP:
                raise ValueError(f"the OTLP protocol {protocol!r} is unknown. Use {' or '.join(_OTLP)}.")
            usable = [_OTLP[protocol]] if protocol else list(_OTLP.values())
            if not (name := next((each for each in usable if each in installed), "")):
                raise ImportError
        if name not in installed:
            raise ValueError(f"no exporter named {name!r} is installed.")
        yield installed[name].load()()


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
