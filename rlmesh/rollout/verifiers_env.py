"""Play the episodes of a `verifiers` environment against the run's endpoint.

The environment relays its harnesses' calls as they are, so it is the endpoint that writes prompts
in the run's chat format and keeps the sampled ids. Its own client for training would tokenise them
itself, without `chat`'s settings or escaping, and has tools only for the models that it knows.
"""

import asyncio
import copy
from collections.abc import Iterable
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from rlmesh.errors import ConfigError
from rlmesh.rollout.endpoint.server import MODEL, Server
from rlmesh.types import Episode, Row

if TYPE_CHECKING:
    from rlmesh.rollout.conversation import Conversation
    from rlmesh.rollout.endpoint.episode import EpisodeEndpoint


def rubric(episode: Episode) -> dict[str, float] | None:
    """Return the scores that the environment has given."""
    return episode.result


class VerifiersEnv:
    """An environment and its tasks. It runs on the server's thread, for as long as that does."""

    def __init__(self, env: Any) -> None:
        try:
            import verifiers.v1 as vf
        except ImportError as error:
            raise ConfigError(
                f"Task.from_verifiers needs `pip install 'rlmesh[verifiers]'`: {error}"
            ) from None
        if not isinstance(env, vf.Env):
            raise ConfigError(
                "Task.from_verifiers takes what verifiers.v1.load_environment returns, not "
                f"{env!r:.80}"
            )
        self._vf = vf
        self._env = env
        self._tasks: list[Any] = []
        self._serving: WeakKeyDictionary[Server, asyncio.Future[Any]] = WeakKeyDictionary()
        self._holders: set[asyncio.Task[None]] = set()

    def rows(self, tasks: Iterable[Any], name: str) -> list[Row]:
        """Return a row for each task, which `play` takes. `name` is the argument's, for errors."""
        if not getattr(tasks, "bounded", True):
            raise ConfigError(f"the taskset has no end; give {name}=env.taskset.take(1000)")
        rows = []
        for task in tasks if isinstance(tasks, Iterable) else [tasks]:
            if not isinstance(task, self._vf.Task):
                raise ConfigError(f"{name} must hold the environment's tasks, not {task!r:.80}")
            # The harness writes the real prompt. This one is for the checks and the plan.
            prompt = task.data.prompt_text.strip() or f"Task {task.data.idx}"
            rows.append({"prompt": prompt, "index": len(self._tasks), "hash": task.hash})
            self._tasks.append(task)
        return rows

    async def play(self, chat: "Conversation", row: Row) -> dict[str, float]:
        """Run one episode, and return its total as "score", with its rewards and metrics."""
        endpoint = chat._endpoint
        episode = self._run_episode(endpoint, self._tasks[row["index"]])
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(episode, endpoint.server.loop)
        )

    async def _run_episode(self, endpoint: "EpisodeEndpoint", task: Any) -> dict[str, float]:
        def admit(trace: Any) -> None:
            # A trace that is stopped is still scored, and one whose harness has failed is not.
            endpoint.accept(trace.id, trace.agent.trainable, partial(trace.stop, "max_turns"))

        # The environment keeps a client for each config, so all episodes have the same one. Each
        # call names its trace, whose random id stands in for a key.
        server = endpoint.server
        client = self._vf.EvalClientConfig(base_url=server.base_url, api_key_var="RLMESH_NO_KEY")
        env = await asyncio.shield(self._served_on(server))
        [slot] = env.slots(task)
        episode = await env.run_slot(slot, self._vf.ModelContext(MODEL, client), on_trace=admit)
        traces = [trace for trace in episode.traces if trace.agent.trainable]
        if not env.complete(episode):
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        if not traces:
            raise RuntimeError("the environment has run no trainable agent")
        return _scores(traces)

    def _served_on(self, server: Server) -> asyncio.Future[Any]:
        """Return the environment once it has started. Each run has a copy of its own."""
        if server not in self._serving:
            self._serving[server] = server.loop.create_future()
            holder = asyncio.create_task(_serve(copy.copy(self._env), self._serving[server]))
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
        return self._serving[server]


async def _serve(env: Any, started: asyncio.Future[Any]) -> None:
    """Hold the environment's servers until the end of the loop cancels this."""
    try:
        async with env.serving():
            started.set_result(env)
            await asyncio.Event().wait()
    except Exception as error:
        if started.done():
            raise
        started.set_exception(error)


def _scores(traces: list[Any]) -> dict[str, float]:
    """Return each score's mean over the traces that have it."""
    values: dict[str, list[float]] = {}
    for trace in traces:
        rewards = {name: r.score for name, r in trace.rewards.items() if r is not None}
        for name, value in (trace.metrics | rewards | {"score": trace.reward}).items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: fmean(values[name]) for name in sorted(values)}
