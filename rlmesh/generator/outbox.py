"""Finished outputs on their way to the driver."""

from collections.abc import Iterable

from rlmesh.types import RequestOutput

_REPLY_TOKENS = 1 << 17


class Outbox:
    """Hands outputs over about a megabyte at a time.

    A whole batch can reach `max_tokens` in one engine step. In a single reply it would stall the
    driver, which also holds several copies of a reply while it reads it.
    """

    def __init__(self) -> None:
        self.outputs: dict[str, RequestOutput] = {}  # by request id, oldest first

    def take(self) -> dict[str, RequestOutput]:
        """Remove and return the oldest outputs: at least one, if there is any."""
        taken = {}
        num_tokens = 0
        while self.outputs and num_tokens < _REPLY_TOKENS:
            request_id = next(iter(self.outputs))
            taken[request_id] = self.outputs.pop(request_id)
            num_tokens += len(taken[request_id].tokens)
        return taken

    def discard(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.outputs.pop(request_id, None)
