"""`rlmesh.Task`: a task's settings, with the methods that need the layers above them."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from rlmesh.config import task
from rlmesh.config.schema import ChatConfig, RolloutConfig
from rlmesh.errors import ConfigError, RunError

if TYPE_CHECKING:
    from rlmesh.chat.format import ChatFormat
    from rlmesh.rollout.split import Split

logger = logging.getLogger(__name__)


class Task(task.Task):
    __doc__ = task.Task.__doc__
    __slots__ = ()

    @classmethod
    def from_verifiers(
        cls,
        env: Any,
        *,
        tasks: Iterable[Any] | None = None,
        eval_tasks: Iterable[Any] | None = None,
    ) -> "Task":
        """Return a task whose episodes a `verifiers` environment plays and scores.

        Args:
            env: What `verifiers.v1.load_environment` returns.
            tasks: Those to train on, such as `env.taskset.skip(100)`. By default, all of them.
            eval_tasks: Those to hold out, such as `env.taskset.take(100)`.
        """
        from rlmesh.rollout.verifiers_env import VerifiersEnv, rubric

        player = VerifiersEnv(env)
        rows = player.rows(env.taskset if tasks is None else tasks, "tasks")
        held_out = None if eval_tasks is None else player.rows(eval_tasks, "eval_tasks")
        return cls(rows, rubric, eval_data=held_out, episode=player.play)

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: str, row: int = 0, *, model: str | Path | None = None
    ) -> float | None: ...

    @overload
    def score(
        self, text: Sequence[str], row: int = 0, *, model: str | Path | None = None
    ) -> list[float | None]: ...

    def score(
        self, text: str | Sequence[str], row: int = 0, *, model: str | Path | None = None
    ) -> float | list[float | None] | None:
        """Return the total reward that `text` would earn as the answer to a row of `data`.

        A task without `data` or `reward` scores a row of its first held-out set instead. A list of
        texts is scored as one group, and gives a list. The rewards run in a worker process, as in
        a run, and no model is started. Where the total has several parts, they are logged. `model`
        supplies a tokenizer and a chat format, for rewards that read tokens. Each text gets a new
        instance of any `environment`, on which the text's tool calls are run first.

        Raises:
            ConfigError: The task, the row or the text is wrong.
            RunError: A reward has failed. The message has its traceback.
        """
        # Reading rows needs pyarrow, which writing a config does not.
        from rlmesh.rollout.trial import Trial, describe_scores
        from rlmesh.workers.pool import Pool

        texts = [text] if isinstance(text, str) else text
        if not (isinstance(texts, Sequence) and all(isinstance(one, str) for one in texts)):
            raise ConfigError(f"task.score takes a text or a list of texts, not {text!r:.80}")
        split = self._scored_split()
        num_rows = len(split.table.rows)
        if not (isinstance(row, Integral) and 0 <= row < num_rows):
            raise ConfigError(f"row={row!r:.80} must be a row's index, from 0 to {num_rows - 1}")
        trial = Trial.of_row(split, int(row), None if model is None else _chat_format(model))
        with closing(Pool(RolloutConfig().reward_timeout_s, num_workers=1)) as pool:
            episodes, errors = trial.score(pool, split.rewards, texts)
        if errors:
            raise RunError("\n".join(errors))
        for episode in episodes:
            if len(parts := describe_scores(episode)) > 1:
                logger.info(", ".join(parts))
        rewards = [episode.reward for episode in episodes]
        return rewards[0] if isinstance(text, str) else rewards

    def _scored_split(self) -> "Split":
        from rlmesh.rollout.split import Split, open_held_out

        if self.data is not None and self.reward is not None:
            return Split.open(self, "task", held_out=False)
        if self.eval_data is None or (self.reward is None and self.eval_reward is None):
            raise ConfigError("task.score needs task.reward and rows, or else held-out ones")
        return open_held_out(self, "task", False, "task.eval_data")[0]


def _chat_format(model: str | Path) -> "ChatFormat":
    """Return a model's own chat format, or plain text if it has none."""
    from rlmesh.chat.format import ChatFormat
    from rlmesh.models.hf.tokenizer import open_model

    tokenizer, spec = open_model(model)
    config = ChatConfig(template="auto" if tokenizer.chat_template else None)
    return ChatFormat(tokenizer, config, spec.folder, bool(spec.vision))
