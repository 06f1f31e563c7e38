"""A `verifiers` taskset with a tool, which runs as an MCP server."""

import verifiers.v1 as vf

__all__ = ["VaultTaskset"]


class VaultTools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "vault"

    @vf.tool
    def open(self, door: int) -> str:
        """Open."""
        return f"gold {door * 7}"


class VaultTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return sum("gold 21" in str(message.content) for message in trace.tool_messages)

    @vf.reward(weight=0.5)
    async def code_points(self, trace: vf.Trace) -> float:
        return sum(map(ord, trace.last_reply)) % 101 / 101


class VaultTaskset(vf.Taskset[VaultTask, vf.TasksetConfig]):
    def load(self):
        return [VaultTask(vf.TaskData(prompt="Find the gold"))]

    @classmethod
    def toolsets(cls, config):
        return [VaultTools(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    VaultTools.run()
