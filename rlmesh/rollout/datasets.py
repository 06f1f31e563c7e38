"""Make the dataset that a run's recipe needs of a split: prompts, or prompts with answers."""

from dataclasses import dataclass

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import Config
from rlmesh.rollout.demonstrations import DemonstrationDataset
from rlmesh.rollout.images import ImageLoader
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split


@dataclass(frozen=True)
class DatasetBuilder:
    """Holds what all of a run's datasets are rendered with."""

    config: Config
    chat: ChatFormat
    image_loader: ImageLoader | None
    text_side_of: str | None  # the type of a vision model of which only the text side runs

    def build(self, split: Split, task_index: int, held_out: bool) -> PromptDataset:
        """Check every row of a split, and return its dataset, or raise ConfigError."""
        config = self.config
        max_context = config.rollout.max_context
        assert max_context is not None
        max_tokens = (config.eval.max_tokens if held_out else None) or config.rollout.max_tokens
        is_sft = config.algorithm.name == "sft"
        is_sampled = not is_sft or bool(split.rewards)
        max_length = max_context - max_tokens if is_sampled else max_context
        arguments = (split, task_index, self.chat, max_length, self.image_loader, self.text_side_of)
        if is_sft:
            return DemonstrationDataset(*arguments, max_context=max_context)
        return PromptDataset(*arguments)
