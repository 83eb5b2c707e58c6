from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Segment(NamedTuple):
    """An interval of a recording, in seconds, and its score."""

    start: float
    end: float
    score: float


@dataclass(frozen=True)
class Result:
    """The result for one recording.

    Attributes:
        path: The path as given, or `<recording N>` for an array.
        verdict: `real`, `fake`, or why there is neither: `no speech`, `silent`, `too short`, `too long`,
            `not finite` or `unreadable`.
        score: The log-odds that the recording is real, at equal priors.
        seconds: The duration that was read. Without a score, it is set only for `no speech` and `silent`.
        suspect: The runs of windows that score as fake, in time order.
        reason: Without a score, a message with the cause and the remedy.
        windows: Every window of the deciding channel. One may span non-speech that was removed.
        channel: The channel that decided, counted from 1. `None` for a mono recording or a mix of channels.
        lost_seconds: The duration of corrupt packets that were skipped.
        closest_generator: For a fake, the learned generator that fits best. `None` if none fits, or without a memory.
    """

    path: str
    verdict: str
    score: float | None = None
    seconds: float | None = None
    suspect: tuple[Segment, ...] = ()
    reason: str | None = None
    windows: tuple[Segment, ...] = field(default=(), repr=False)
    channel: int | None = None
    lost_seconds: float = 0.0
    closest_generator: str | None = None

    @property
    def fake_probability(self) -> float | None:
        """The probability that the recording is fake, at equal priors."""
        return None if self.score is None else float(np.exp(-np.logaddexp(0, self.score)))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `rf-prompt score --json`, in its order."""
        fields = {name: getattr(self, name) for name in ("path", "verdict", "fake_probability", "score", "seconds")}
        fields["suspect"] = [segment._asdict() for segment in self.suspect]
        return fields | {
            name: getattr(self, name) for name in ("reason", "channel", "lost_seconds", "closest_generator")
        }
