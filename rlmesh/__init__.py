"""Reinforcement learning for language models, with trainer and generator in bitwise agreement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlmesh import rewards
from rlmesh.config.judge import Judge
from rlmesh.config.registry import register
from rlmesh.config.schema import Config
from rlmesh.console import install_log_handler as _install_log_handler
from rlmesh.errors import ConfigError, RunError
from rlmesh.samples import Sample
from rlmesh.task import Task
from rlmesh.types import Episode, Evaluation, Group, Training
from rlmesh.workers.sandbox import Sandbox, SandboxResult

if TYPE_CHECKING:
    from rlmesh.algorithms.losses import SampledTokens
    from rlmesh.experiment import Experiment
    from rlmesh.rollout.conversation import Conversation
    from rlmesh.rollout.mcp_tools import MCPTools
    from rlmesh.rollout.python_tool import PythonTool
    from rlmesh.session import Session

__all__ = [
    "Config",
    "ConfigError",
    "Conversation",
    "Episode",
    "Evaluation",
    "Experiment",
    "Group",
    "Judge",
    "MCPTools",
    "PythonTool",
    "RunError",
    "Sample",
    "SampledTokens",
    "Sandbox",
    "SandboxResult",
    "Session",
    "Task",
    "Training",
    "register",
    "rewards",
]
# These bring torch, Monarch, renderers or pydantic, which writing a config does not need.
_LATE = {
    "Conversation": "rollout.conversation",
    "Experiment": "experiment",
    "MCPTools": "rollout.mcp_tools",
    "PythonTool": "rollout.python_tool",
    "SampledTokens": "algorithms.losses",
    "Session": "session",
}

_install_log_handler()


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'rlmesh' has no attribute {name!r}")
    return getattr(import_module(f"rlmesh.{_LATE[name]}"), name)
