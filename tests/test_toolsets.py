"""Tools that keep state for an episode: the Python tool, and those of a real MCP server."""

import os
import socket
import sys
import tempfile
import threading
from contextlib import contextmanager

import psutil
import pytest
import uvicorn

from rlmesh import ConfigError, MCPTools, PythonTool, Task
from rlmesh.config.record import as_json
from rlmesh.rewards import unit_tests
from rlmesh.rollout.tools import Tools
from tests import notes_server
from tests.scripted import chat_format, rollout
from tests.test_environments import call, results
from tests.test_sandbox import ADD, ASSERTIONS, block


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_format(tmp_path_factory.mktemp("tokenizer"))


def test_the_python_tool_has_a_folder_for_each_episode_and_leaves_none(chat, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    read = call("python", code="import os; print(os.listdir()); 1 / 0")
    answers = [[call("python", code=f"open('{name}', 'w')"), read, block(ADD)] for name in "abc"]
    task = Task([{"prompt": "Hi", "tests": ASSERTIONS}], unit_tests, tools=[PythonTool()])
    for name, episode in zip("abc", rollout(chat, task, answers, max_tokens=200), strict=True):
        first, second = results(episode)
        assert first == "The program printed nothing."
        assert second.startswith(f"['{name}']\nTraceback")
        assert episode.reward == 1
    assert not os.listdir(tmp_path / "temporary")  # noqa: PTH208


def test_each_episode_has_an_mcp_server_of_its_own_which_ends_with_it(chat):
    tools = MCPTools([sys.executable, notes_server.__file__], names=["note", "pid"])
    answers = [
        [call("note", text=text), call("note", text="z") + call("note") + call("pid"), "Done"]
        for text in "ab"
    ]
    task = Task([{"prompt": "Hi"}], lambda: 1, tools=[tools])
    episodes = rollout(chat, task, answers, max_tokens=300, reward_timeout_s=120)
    for text, episode in zip("ab", episodes, strict=True):
        first, second, error, pid = results(episode)
        assert (first, second) == (text, f"{text} z")
        assert error.startswith("Error: ")
        assert not psutil.pid_exists(int(pid))
    [note, _] = [schema["function"] for schema in Tools([tools]).schemas]
    assert (note["description"], note["parameters"]["required"]) == ("Add a note.", ["text"])
    with pytest.raises(ConfigError, match="did not list its tools: FileNotFoundError"):
        Tools([MCPTools(["/no/such/server"])])
    assert as_json(task)["tools"] == ["MCPTools"]  # and no token of its command or URL


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


def test_an_mcp_server_at_a_url_can_be_shared(chat):
    with served(notes_server.server.streamable_http_app()) as url:
        task = Task([{"prompt": "Hi"}], lambda: 1, tools=[MCPTools(url, shared=True)])
        answers = [[call("pid"), call("picture"), "Done"]] * 4
        episodes = rollout(chat, task, answers, max_tokens=300, reward_timeout_s=120)
    assert [results(episode) for episode in episodes] == [[str(os.getpid()), "[image]"]] * 4
