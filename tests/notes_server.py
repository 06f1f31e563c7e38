"""An MCP server that keeps state."""

import os

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("notes", log_level="CRITICAL")
notes = []


@server.tool()
def note(text: str) -> str:
    """Add a note."""
    notes.append(text)
    return " ".join(notes)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def picture() -> Image:
    return Image(data=b"bytes", format="png")


if __name__ == "__main__":
    server.run()
