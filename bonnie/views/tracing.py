"""Has any input that a request admits saved with the request's trace."""

from flask import Blueprint, Flask, request

from bonnie import telemetry


def continue_traces(served: Blueprint | Flask) -> None:
    served.before_request(_enter)
    served.teardown_request(_leave)


def _enter() -> None:
    telemetry.request_context.set(telemetry.carrier_of(request.headers))


def _leave(error: BaseException | None) -> None:
    telemetry.request_context.set(None)
