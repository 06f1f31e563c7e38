"""What the driver tells a rank when it starts, and how the rank builds its model from that."""

import os
from dataclasses import dataclass
from functools import partial

import torch

from rlmesh.kernels import devices
from rlmesh.kernels.registry import get_kernels
from rlmesh.mesh.rendezvous import Rendezvous
from rlmesh.mesh.spinning import spin_only_on_free_cores
from rlmesh.models.decoder import Decoder
from rlmesh.parallel.sharding import Ranks
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import Role
from rlmesh.weights.transfer import TransferConfig


@dataclass(frozen=True)
class RankAssignment:
    """Tells a process which rank of which role it is."""

    placement: Placement
    role: Role
    rank: int
    rendezvous: Rendezvous | None  # None for a role of one rank
    transfer: TransferConfig

    def build_decoder(self) -> Decoder:
        """Claim the device, join the role's other ranks, and allocate this rank's shard."""
        placement = self.placement
        role = self.role
        slot = role.device_slots[self.rank]
        self._share_cores(slot.host)
        if slot.gpu is None:
            spin_only_on_free_cores()
        device = torch.device("cpu") if slot.gpu is None else devices.claim(slot.gpu)
        os.environ.update(role.nccl_variables(self.rank))
        if self.rendezvous is not None:
            self.rendezvous.join(self.rank, role.sharding.size)
        choose_backend = partial(role.backend, placement.hardware.device)
        hosts = [slot.host for slot in role.device_slots]
        ranks = Ranks.connect(role.sharding, placement.spec, choose_backend, hosts)
        spec = placement.spec.before_training() if role.kind == "reference" else placement.spec
        kernels = get_kernels(placement.kernels, placement.attention_of(role), spec.fp8)
        is_trainable = role.kind == "trainer"
        decoder = Decoder(spec, kernels, ranks)
        return decoder.allocate(device, placement.limits.max_positions, is_trainable)

    def _share_cores(self, host: int) -> None:
        """Divide the host's cores among its ranks of this kind of role.

        Other kinds are not counted, because they are seldom busy at the same time.
        """
        peers = self.placement.roles_of(self.role.kind)
        num_ranks = sum(slot.host == host for role in peers for slot in role.device_slots)
        torch.set_num_threads(max(torch.get_num_threads() // max(num_ranks, 1), 1))
