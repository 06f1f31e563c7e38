"""A loss that a user passes to one call, on its way to the trainer's processes."""

from collections.abc import Callable

import cloudpickle
from torch import Tensor

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.losses import SampledTokens
from rlmesh.errors import ConfigError, RunError, describe_user_error


class PickledLoss:
    """Holds a loss function as bytes, so that no failure of the function can stop a trainer.

    A rank that raised would leave the others waiting in a collective. So a failure is kept in
    `error`, and the rank goes on with a loss of 0. Whoever calls this must then look at `error`.
    """

    def __init__(self, loss: Callable[[SampledTokens], Tensor]) -> None:
        """Pickle the function as it is now, or raise ConfigError."""
        try:
            self._pickled = cloudpickle.dumps(loss)
        except Exception as error:
            raise ConfigError(
                f"the loss cannot be sent to the trainer's processes: {error}. It must not refer "
                "to the session, or to an object that holds one"
            ) from None
        self.error: RunError | None = None
        self._algorithm: Algorithm | None = None  # whose loss is the function, once it is loaded

    def __call__(self, tokens: SampledTokens) -> Tensor:
        if self.error is None:
            try:
                return self._loaded().token_losses(tokens)
            except RunError as error:
                self.error = error
        return tokens.trainer_logprobs * 0

    def _loaded(self) -> Algorithm:
        if self._algorithm is None:
            try:
                self._algorithm = Algorithm(loss=cloudpickle.loads(self._pickled))
            except Exception as error:
                cause = describe_user_error(error)
                raise RunError(f"the trainer cannot load the loss: {cause}") from None
        return self._algorithm
