"""Scoring of one list of recordings by all ranks of a `torchrun` or `accelerate launch` job.

Rank r scores the recordings r, r + world size, and so on. It sends each result to rank 0 through the launcher's
key-value store. Unlike a collective operation, that blocks no sender and has no timeout for a long recording.
"""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from rf_prompt_peft.audio.inputs import InvalidDirectory
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.detection.result import Result, Segment
from rf_prompt_peft.errors import InvalidArgumentError

Recordings = Sequence[Recording | InvalidDirectory]

_POLL_INTERVAL_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Shard:
    """One rank's part of a job."""

    store: "torch.distributed.Store"
    rank: int
    world_size: int

    def send_results(self, recordings: Recordings, score: Callable[[Recordings], Iterator[Result]]) -> None:
        """Score this rank's part of `recordings` for rank 0, which calls `gather_results`."""
        index = self.rank
        for result in score(recordings[self.rank :: self.world_size]):
            self.store.set(_get_key(index), json.dumps([len(recordings), dataclasses.asdict(result)]))
            index += self.world_size
        # Rank 0 reads this only if it listed more recordings.
        self.store.set(_get_key(index), json.dumps([len(recordings), None]))

    def gather_results(
        self, recordings: Recordings, score: Callable[[Recordings], Iterator[Result]]
    ) -> Iterator[Result]:
        """Score rank 0's part of `recordings`, and yield the results of all ranks in the order of `recordings`."""
        local_results = score(recordings[:: self.world_size])
        for index in range(len(recordings)):
            yield self._receive_result(recordings, index) if index % self.world_size else next(local_results)

    def _receive_result(self, recordings: Recordings, index: int) -> Result:
        # Polled, because a blocking `get` cannot be interrupted. If a rank fails, the launcher terminates this one.
        while not self.store.check([key := _get_key(index)]):
            time.sleep(_POLL_INTERVAL_SECONDS)
        recording_count, fields = json.loads(self.store.get(key))
        self.store.delete_key(key)
        if recording_count != len(recordings) or fields["path"] != recordings[index].name:
            raise InvalidArgumentError(
                f"Ranks 0 and {index % self.world_size} listed different recordings. Give every machine the same "
                "files under the same paths, and do not change them while the job starts."
            )
        segments = {name: tuple(Segment(*values) for values in fields[name]) for name in ("suspect", "windows")}
        return Result(**fields | segments)


def join_job(device: str | None) -> Shard | None:
    """Return this rank's shard, or `None` without a launcher. If `device` names no GPU index, select the rank's."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    if device in (None, "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return Shard(*next(torch.distributed.rendezvous("env://")))


def _get_key(index: int) -> str:
    return f"rf-prompt/result/{index}"
