"""The policy's fp32 master weights, and their update."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.losses import SampledTokens, kl_divergence
from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.kernels.metadata import on_device
from rlmesh.models.cost import forward_flops
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import as_bf16, requantize
from rlmesh.models.pieces import Piece, changing, pieces
from rlmesh.trainer.optimizer import Optimizer
from rlmesh.trainer.packing import added_positions, deal
from rlmesh.trainer.scoring import by_trajectory, score
from rlmesh.types import BatchSize, Gradient, Sampling, Trajectory

_FILLER = Trajectory(np.zeros(2, np.int32), np.ones(1, np.int64), np.zeros(1, np.float32))


class _Share(NamedTuple):
    """What one micro-batch adds to the result."""

    logprobs: Tensor
    loss: Tensor
    kl: Tensor
    entropy: Tensor
    num_clipped: Tensor


class Trainer:
    """An update has two halves, so that a gradient can be inspected before it changes anything.

    Every rank is given the whole batch, works on its share, and returns the result for all of it.
    """

    def __init__(self, decoder: Decoder, config: TrainerConfig, algorithm: AlgorithmConfig) -> None:
        self.decoder, self.config = decoder, config
        self.algorithm, self.kl_weight = Algorithm.of(algorithm), algorithm.kl
        decoder.recompute = bool(config.recompute)
        self.optimizer = Optimizer(decoder, config.offload_optimizer)
        requantize(decoder, frozen_too=True)

    def backward(
        self,
        trajectories: Sequence[Trajectory],
        reference_logprobs: Sequence[np.ndarray] | None,
        sampling: Sampling,
        size: BatchSize | None = None,
    ) -> Gradient:
        """Replace the stored gradient with this batch's, clipped.

        Without a `size`, each trajectory counts as an episode.
        """
        assert self.config.microbatch_tokens is not None
        ranks, counts = self.decoder.ranks, [len(t.sampled) for t in trajectories]
        size = size or BatchSize(len(counts), sum(counts), max(counts))
        self.decoder.zero_grad()
        dealt = deal(trajectories, self.config.microbatch_tokens, ranks.dp.size)
        mine = [
            self._accumulate(
                trajectories[part], reference_logprobs and reference_logprobs[part], size, sampling
            )
            for part in dealt[ranks.dp.rank]
        ]
        # FSDP and the experts' exchange need every rank in every pass.
        for _ in range(max(map(len, dealt)) - len(mine)):
            (score(self.decoder, [_FILLER], sampling).logprobs * 0).sum().backward()
        norm = self.optimizer.finish_gradient(self.config.max_grad_norm)

        by_rank = ranks.world.all_gather_object(
            [_Share(*(value.cpu() for value in share)) for share in mine]
        )
        shares = list(
            chain(*by_rank[:: ranks.tp.size])
        )  # the others have the same, but for entropy
        return Gradient(
            trainer_logprobs=by_trajectory([share.logprobs for share in shares], trajectories),
            loss=_total([share.loss for share in shares]),
            kl=_total([share.kl for share in shares]) if reference_logprobs else None,
            norm=norm,
            entropy=_total([share.entropy for share in chain(*by_rank)]) / sum(counts),
            clipped=_total([share.num_clipped for share in shares]) / sum(counts),
            flops=(2 if self.decoder.spec.lora_rank else 3)
            * sum(
                forward_flops(self.decoder.spec, added_positions(trajectories, n), count)
                for n, count in enumerate(counts)
            ),
        )

    def apply(self, lr: float | None = None) -> None:
        """Take an optimizer step along the stored gradient, by default at the config's rate."""
        self.optimizer.step(self.config.lr if lr is None else lr)
        self.decoder.zero_grad()
        requantize(self.decoder)

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory], sampling: Sampling) -> list[np.ndarray]:
        """Those that `backward` would find."""
        assert self.config.microbatch_tokens is not None
        decoder, ranks = self.decoder, self.decoder.ranks
        dealt = deal(trajectories, self.config.microbatch_tokens, ranks.dp.size)
        mine = [trajectories[part] for part in dealt[ranks.dp.rank]]
        fillers = [[_FILLER]] * (max(map(len, dealt)) - len(mine))
        try:
            found = [score(decoder, part, sampling).logprobs.cpu() for part in mine + fillers]
        finally:
            if hasattr(decoder, "reshard"):  # FSDP leaves the root gathered for a backward pass
                decoder.reshard()  # type: ignore[operator]
        by_rank = ranks.world.all_gather_object(found[: len(mine)])
        return by_trajectory(list(chain(*by_rank[:: ranks.tp.size])), trajectories)

    @torch.no_grad()
    def rescore(
        self, trajectories: Sequence[Trajectory], sampling: Sampling, weights: dict[str, Piece]
    ) -> list[np.ndarray]:
        """Log-probs under earlier `weights`, of which each rank has the pieces that it owns.

        They stand in for the masters, which meanwhile wait in the room of the gradient.
        """
        decoder = self.decoder
        decoder.zero_grad()
        masters = changing(pieces(decoder), decoder.spec)
        kept = {name: piece.tensor.clone() for name, piece in masters.items()}
        try:
            for name, piece in masters.items():
                piece.tensor[:] = as_bf16(weights, name) if name in weights else 0
                piece.tensor.copy_(piece.copies.all_reduce(piece.tensor))
            requantize(decoder)
            return self.logprobs(trajectories, sampling)
        finally:
            for name, piece in changing(pieces(decoder), decoder.spec).items():
                piece.tensor.copy_(kept[name])
            requantize(decoder)

    def _accumulate(
        self, microbatch: Sequence[Trajectory], reference_logprobs: Sequence[np.ndarray] | None,
        size: BatchSize, sampling: Sampling,
    ) -> _Share:  # fmt: skip
        """Add a micro-batch's gradient."""
        algorithm, wide = self.algorithm, self.decoder.kernels.wide
        counts = [len(trajectory.sampled) for trajectory in microbatch]

        def tensor(arrays: Sequence[np.ndarray]) -> Tensor:
            return on_device(np.concatenate(arrays), self.decoder.device).to(wide)

        scores = score(self.decoder, microbatch, sampling)
        proximal = scores.logprobs.detach().to(wide) if microbatch[0].is_off_policy else None
        if kept := [t.proximal_logprobs for t in microbatch if t.proximal_logprobs is not None]:
            proximal = tensor(kept)
        tokens = SampledTokens(
            trainer_logprobs=scores.logprobs.to(wide),
            generator_logprobs=tensor([trajectory.generator_logprobs for trajectory in microbatch]),
            untruncated_logprobs=scores.untruncated_logprobs.to(wide),
            reference_logprobs=tensor(reference_logprobs) if reference_logprobs else None,
            advantages=tensor([np.repeat([t.advantage for t in microbatch], counts)]),
            sequence_lengths=counts,
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            proximal_logprobs=proximal,
        )
        loss = algorithm.aggregate_loss(algorithm.token_losses(tokens), microbatch, size)
        kl = torch.zeros_like(loss)
        if reference_logprobs:
            kl = algorithm.aggregate_loss(kl_divergence(tokens), microbatch, size)
        loss = loss + self.kl_weight * kl
        loss.backward()
        with torch.no_grad():
            ratios = algorithm.step_ratios(tokens)
            outside = (ratios < 1 - algorithm.clip_low) | (ratios > 1 + algorithm.clip_high)
        return _Share(
            scores.logprobs.detach(), loss.detach(), kl.detach(), scores.entropy, outside.sum()
        )


def _total(shares: Sequence[Tensor]) -> float:
    """Added in order, and rounded to fp32."""
    return float(sum(shares[1:], shares[0]).float())
