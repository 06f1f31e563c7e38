"""Make the weights of a running generator differ from the trainer's, by the least that shows."""

import torch
from monarch.actor import Actor, endpoint

from rlmesh.weights.transfer import Fetcher

_FETCH = Fetcher.fetch


async def _fetch_and_drift(fetcher, shards):
    """Move one number of the last norm to the next bf16 value."""
    is_complete = await _FETCH(fetcher, shards)
    fetcher.weights["model.norm.weight"].tensor.view(torch.int16)[0] += 1
    return is_complete


class _Drifter(Actor):
    @endpoint
    async def start(self):
        Fetcher.fetch = _fetch_and_drift


async def start_drifting(meshes):
    """It applies to every version that the generator loads from now on."""
    [restarter] = meshes.pools["generator"].restarters
    processes = restarter.mesh.processes
    await processes.call(processes.spawn(_Drifter), lambda actor: actor.start, lambda _: ())
