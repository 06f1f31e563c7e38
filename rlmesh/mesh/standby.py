"""The meshes that keep running while a run's trainer is replaced."""

import asyncio
from collections.abc import Callable

from rlmesh.mesh.processes import Cluster
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.roles import Role


class Standby:
    """Holds meshes that are up and idle, until the next set of meshes takes them or they stop."""

    def __init__(self) -> None:
        self._meshes: dict[Role, RoleMesh] = {}
        self._leaving: set[RoleMesh] = set()  # a cancelled `stop` leaves them to the next

    def add(self, mesh: RoleMesh) -> None:
        self._meshes[mesh.role] = mesh

    def roles_of(self, pool: str) -> list[Role]:
        return [role for role in self._meshes if role.pool == pool]

    def take(self, role: Role, cluster: Cluster) -> RoleMesh:
        """Return the role's mesh, or else spawn one."""
        return self._meshes.pop(role, None) or RoleMesh(role, cluster)

    async def stop(self, unless: Callable[[Role], bool] = lambda role: False) -> None:
        """Stop the meshes, except for the sound ones whose role `unless` is true of."""
        for role, mesh in list(self._meshes.items()):
            if not (mesh.is_up and unless(role)):
                self._leaving.add(self._meshes.pop(role))
        await asyncio.gather(*(mesh.stop() for mesh in self._leaving))
        self._leaving.clear()
