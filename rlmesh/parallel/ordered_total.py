"""Add every rank's part of a sharded sum to its owner's total, in the ranks' order."""

from collections.abc import Sequence

from torch import Tensor

from rlmesh.parallel.collectives import RankGroup


def add_in_rank_order_(
    total: Tensor, parts: Tensor, group: RankGroup, hosts: Sequence[int]
) -> None:
    """Add to `total` [n] each rank's row for this one of its `parts` [ranks, n], one by one.

    `hosts` has each rank's host. Within one, an all-to-all takes the parts to their owners. Between
    hosts that would move several times a ring's bytes, so the running totals travel instead.
    """
    per_host = hosts.count(hosts[0]) if hosts else group.size
    is_regular = list(hosts) == [host for host in dict.fromkeys(hosts) for _ in range(per_host)]
    if is_regular and 1 < per_host < group.size:
        _add_along_hosts_(total, parts, group, per_host)
        return
    for part in group.all_to_all(parts, [1] * group.size, [1] * group.size):
        total += part


def _add_along_hosts_(total: Tensor, parts: Tensor, group: RankGroup, per_host: int) -> None:
    """The ranks at one place of their hosts make a chain, which sums all those ranks' shards."""
    num_hosts = group.size // per_host
    host, place = divmod(group.rank, per_host)
    chain = range(place, group.size, per_host)

    def exchange(x: Tensor, sent: dict[int, int], received: dict[int, int]) -> Tensor:
        """Send and receive so many rows, by rank. All ranks call this together."""
        send_counts, recv_counts = (
            [c.get(r, 0) for r in range(group.size)] for c in (sent, received)
        )
        return group.all_to_all(x[: sum(send_counts)], send_counts, recv_counts)

    neighbours = dict.fromkeys(range(host * per_host, (host + 1) * per_host), num_hosts)
    by_place = parts.unflatten(0, (num_hosts, per_host)).transpose(0, 1).flatten(0, 1)
    own_hosts_parts = exchange(by_place, neighbours, neighbours).unflatten(0, (per_host, -1))

    everyone = dict.fromkeys(chain, 1)
    totals = exchange(total[None], {chain[0]: 1}, everyone if host == 0 else {})
    for turn in range(num_hosts):
        if turn == host:
            for part in own_hosts_parts:
                totals += part
        if turn + 1 < num_hosts:
            sent = {chain[turn + 1]: num_hosts} if host == turn else {}
            totals = exchange(totals, sent, {chain[turn]: num_hosts} if host == turn + 1 else {})
    total.copy_(exchange(totals, everyone if host == num_hosts - 1 else {}, {chain[-1]: 1})[0])
