"""One generator replica from the driver's side: requests come and go while it runs."""

import asyncio
from itertools import count

from rlmesh.contracts import Request, Sample
from rlmesh.mesh.role_mesh import RoleMesh


class Replica:
    def __init__(self, mesh: RoleMesh) -> None:
        self.mesh = mesh
        self._names = map(str, count())
        self._new: dict[str, Request] = {}
        self._answers: dict[str, asyncio.Future[Sample]] = {}
        self._dropped: list[str] = []
        self._stepping: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Sample:
        name = next(self._names)
        self._new[name], self._answers[name] = request, asyncio.get_running_loop().create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            return await self._answers[name]
        except asyncio.CancelledError:
            if self._new.pop(name, None) is None:
                self._dropped.append(name)
            raise
        finally:
            del self._answers[name]

    async def _step_until_idle(self) -> None:
        """Each engine step takes in what has arrived since the last."""
        while self._dropped or not all(answer.done() for answer in self._answers.values()):
            new, dropped, self._new, self._dropped = self._new, self._dropped, {}, []
            try:
                samples = (await self.mesh.call("step", new, dropped))[0]
            except Exception as error:
                self._new.clear()
                for answer in self._answers.values():
                    if not answer.done():
                        answer.set_exception(error)
                return
            for name, sample in samples.items():
                if name in self._answers and not self._answers[name].done():
                    self._answers[name].set_result(sample)
