"""A model behind a provider's API: one call, with its retries."""

import random
from dataclasses import replace
from urllib.parse import urlsplit

from bonnie.errors import ContextOverflow, ModelError, ModelUnavailable
from bonnie.models.errors import ProviderError
from bonnie.models.formats import reduce
from bonnie.models.formats.anthropic import Messages
from bonnie.models.formats.base import Adapter
from bonnie.models.formats.chat_completions import Chat
from bonnie.models.formats.responses import Responses
from bonnie.models.providers import Endpoint
from bonnie.models.transport import Transport
from bonnie.protocols import Progress, Prompt, Reply
from bonnie.threads import Stop

FIRST_WAIT_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_WAIT_SECONDS = 30  # a longer wait is left to the runner, which holds no thread for it
MAX_PAUSES = 8

_ADAPTERS: dict[str, type[Adapter]] = {"messages": Messages, "responses": Responses, "chat": Chat}


class RemoteModel:
    def __init__(self, endpoint: Endpoint) -> None:
        self.name, self.context_tokens = endpoint.name, endpoint.context_tokens
        self._endpoint = endpoint
        self._adapter = adapter = _ADAPTERS[endpoint.traits.api](endpoint)
        base = urlsplit(endpoint.base_url)
        url = base._replace(path=base.path + adapter.path).geturl()
        self._transport = Transport(url, endpoint.model.timeout)
        self._headers = {**adapter.headers(), **endpoint.model.headers}

    def complete(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        reduce.drop_oldest_media(self._adapter, prompt.messages)
        try:
            return self._reducing(prompt, progress, stop)
        except ProviderError as failure:
            remedy = f" Check {self._endpoint.traits.key_variable}." if failure.kind == "key" else ""
            message = f"{self.name}: {str(failure).rstrip('.')}.{remedy}"
            if failure.kind == "transient":
                raise ModelUnavailable(message, retry_after=failure.wait or 0) from None
            raise (ContextOverflow if failure.kind == "overflow" else ModelError)(message) from None

    def _reducing(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        """If the provider refuses the history, tries it without what may be at fault."""
        try:
            return self._retrying(prompt, progress, stop)
        except ProviderError as first:
            failure = first
        for stand_ins in filter(None, reduce.candidates(self._adapter, prompt.messages, failure.kind)):
            progress("retry", f"{self.name}: {failure}")
            reduced = replace(prompt, messages=[stand_ins.get(each, each) for each in prompt.messages])
            try:
                # A history may have both faults: stale reasoning, and a file.
                attempt = self._reducing if failure.kind == "opaque" else self._retrying
                reply = attempt(reduced, progress, stop)
            except ProviderError as again:
                if again.kind not in ("content", "size"):
                    raise
            else:
                reduce.keep(self._adapter, stand_ins)
                return reply
        raise failure

    def _retrying(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        retries, max_retries = 0, 0 if prompt.is_probe else self._endpoint.model.retries
        while True:
            try:
                return self._once(prompt, progress, stop)
            except ProviderError as failure:
                backoff = min(
                    FIRST_WAIT_SECONDS * 2 ** min(retries, 10), MAX_BACKOFF_SECONDS
                ) * random.uniform(0.75, 1)
                wait = backoff if failure.wait is None else failure.wait
                if failure.kind != "transient" or retries >= max_retries or wait > MAX_WAIT_SECONDS:
                    raise
                progress("retry", f"{self.name}: {failure}")
            stop.sleep(wait)
            retries += 1

    def _once(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        body, parser = self._adapter.begin(prompt, progress)
        for _pause in range(MAX_PAUSES):
            self._transport.post(body, self._headers, parser.take, stop)
            reply = parser.reply(self.name)
            if not parser.is_paused:
                return reply
            body, _ = self._adapter.begin(
                replace(prompt, messages=[*prompt.messages, reply.message]), progress
            )
            parser.has_ended = False
        raise ProviderError(f"the reply paused {MAX_PAUSES} times without ending", "final")
