"""Check a call of `Experiment.change`, and then make it."""

from dataclasses import dataclass, field, replace

from rlmesh.config.task import Data, Reward
from rlmesh.config.validation import check_group_size
from rlmesh.errors import ConfigError, RunError
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.run.identity import reward_names, rows_identity
from rlmesh.run.plan import Plan
from rlmesh.store.resuming import Record
from rlmesh.types import Progress


@dataclass
class Change:
    """Another learning rate, and other rows or rewards for one task, that are not yet in use."""

    plan: Plan
    lr: float | None
    task: int = 0
    reward: list[str] | None = None  # the new rewards' names
    rows: Record | None = None  # the new rows' identity
    train: PromptDataset | None = None  # the new rows
    splits: dict[PromptDataset, Split] = field(default_factory=dict)  # with the new rewards

    def prepare_task(self, train: PromptDataset, reward: Reward | None, data: Data | None) -> None:
        """Open what is to replace the reward or the rows of `train`, or raise ConfigError.

        The held-out rows get the reward too, unless the task has an `eval_reward`.
        """
        is_sft = self.plan.config.algorithm.name == "sft"
        if is_sft and reward is not None:
            raise ConfigError(
                "SFT trains on no reward; to score its held-out rows by another, change the "
                "config's task, and resume the run"
            )
        self.task = train.task_index
        if data is None:
            assert reward is not None
            split = train.split.with_reward(reward)
            self.splits[train] = split
        else:
            name = f"task[{self.task}]" if len(self.plan.train) > 1 else "task"
            task = replace(train.split.task, data=data)
            if reward is not None:
                task.reward = reward
            split = Split.open(task, name, held_out=False, with_answers=is_sft)
            self.train = train.with_split(split)
            self.rows = rows_identity(self.train)
        if reward is not None:
            check_group_size(self.plan.config)
            self.reward = reward_names(split)
            for dataset in self.plan.held_out:
                if dataset.task_index == self.task and split.task.eval_reward is None:
                    self.splits[dataset] = dataset.split.with_reward(reward)
        self.plan.judges.check([split, *self.splits.values()])

    def apply(self, recorder: Recorder, progress: Progress) -> None:
        """Record the change in the run folder, and make it, between two steps."""
        folder = recorder.folder
        position = progress.position[self.task]
        try:
            folder.write_change(progress.step, self.lr, self.task, self.reward, self.rows, position)
        except OSError as error:
            raise RunError(f"nothing was changed, as it cannot be recorded: {error}") from None
        for dataset, split in self.splits.items():
            dataset.split = split
        if self.train is not None:
            self.train.order.start = folder.start_of_rows(self.task)
            self.plan.train[self.task] = self.train
        if self.reward is not None:
            recorder.forget_rewards(self.plan.train[self.task].task_name)
        if self.lr is not None:
            self.plan.config.trainer.lr = self.lr
