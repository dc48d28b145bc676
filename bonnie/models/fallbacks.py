"""Several models, each tried when the one before it has failed."""

from collections.abc import Sequence

from bonnie.errors import ContentFiltered, ContextOverflow, ModelError, ModelUnavailable
from bonnie.protocols import ChatModel, Progress, Prompt, Reply
from bonnie.threads import Stop


class Fallbacks:
    def __init__(self, models: Sequence[ChatModel]) -> None:
        self.models = models
        self.name = ", ".join(model.name for model in models)
        self.context_tokens = models[0].context_tokens

    def complete(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        failures: list[ModelError] = []
        for model in self.models:
            try:
                if failures:
                    progress("retry", str(failures[-1]))
                    _check_fit(model, prompt)
                return model.complete(prompt, progress, stop)
            except ModelError as error:
                if isinstance(error, ContextOverflow) and not failures:
                    raise  # a shorter history is the cure, not another model
                failures.append(error)
        message = " Then ".join(map(str, failures))
        if waits := [error.retry_after for error in failures if isinstance(error, ModelUnavailable)]:
            raise ModelUnavailable(message, retry_after=min(waits))  # one model that is back is enough
        for curable in (ContextOverflow, ContentFiltered):
            if any(isinstance(error, curable) for error in failures):
                raise curable(message)
        raise ModelError(message)


def _check_fit(model: ChatModel, prompt: Prompt) -> None:
    """The runner sizes the history for the first model, and a smaller one may cut it without a word."""
    characters = len(prompt.system) + sum(len(message.text) for message in prompt.messages)
    if model.context_tokens and characters // 4 > model.context_tokens:
        raise ContextOverflow(f"{model.name}: the conversation is longer than its context.")
