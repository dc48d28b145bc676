"""A preview shows a reply while it is written. Each platform that has them subclasses `Previews`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bonnie.platforms.splitting import split
from bonnie.values import Destination, Json, drop_empty

if TYPE_CHECKING:
    from bonnie.platforms.base import Part, Platform

# A new message holds only this until its ID is saved, where a crash in between would leave it behind.
PLACEHOLDER = "…"
MAX_TOOLS_NAMED = 3


@dataclass(kw_only=True)
class Preview:
    id: str
    destination: Destination
    answering: Sequence[Json] = ()
    began_at: float = 0
    receipt: Json | None = None  # None until the platform has confirmed the message
    is_reliable: bool = False  # every call has had its answer, so none can land after the reply
    state: Json = field(default_factory=dict)  # the platform's own notes, which are not saved

    @property
    def target(self) -> str:
        return self.destination.target

    def to_json(self) -> Json:
        saved = {"id": self.id, "to": self.destination.to_json(), "began_at": self.began_at}
        return saved | drop_empty(
            answering=self.answering, receipt=self.receipt, is_reliable=self.is_reliable
        )

    @classmethod
    def from_json(cls, saved: Json) -> "Preview":
        fields = {name: value for name, value in saved.items() if name != "to"}
        return cls(destination=Destination(**saved["to"]), **fields)


@dataclass(frozen=True)
class Progress:
    """What a preview shows: the Markdown so far, and the names of the running tools by call ID."""

    text: str
    tools: dict[str, str]

    def rendered(self, platform: "Platform") -> str:
        """One message in the platform's markup. Of a long text it holds the end."""
        names = [f"`{name}`" for name in dict.fromkeys(self.tools.values())][:MAX_TOOLS_NAMED]
        status = platform.render(f"Running {', '.join(names)}…") if names else ""
        room = platform.max_length - platform.measure(status) - 10
        pieces = split(
            self.text[-4 * room :], platform.render, lambda text: platform.measure(text) / room, room
        )
        shown = [PLACEHOLDER] * (len(pieces) > 1) + pieces[-1:]
        return "\n\n".join(filter(None, [*shown, status])) or PLACEHOLDER


class Previews:
    """Calls raise `Refused` or `TryLater`, as a platform's do."""

    channel_seconds = 0.1  # between calls, over all conversations
    refresh_seconds = float("inf")  # after which an unchanged preview is shown again

    def seconds(self, preview: Preview) -> float:
        """The pause between two updates of one preview."""
        return 1.5

    def begin(self, preview: Preview, progress: Progress) -> Json:
        """Make the message and return its receipt. `update` follows once that is saved."""
        raise NotImplementedError

    def update(self, preview: Preview, progress: Progress) -> None:
        raise NotImplementedError

    def replace(self, preview: Preview, part: "Part") -> Json | None:
        """Turn the preview into the reply's first part, and return the receipt. None if it cannot be."""
        raise NotImplementedError

    def remove(self, preview: Preview, part: "Part") -> None:
        """Take the preview away before `part` is sent. It may have no receipt, or be gone already."""
        raise NotImplementedError
