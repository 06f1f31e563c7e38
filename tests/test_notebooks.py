"""The shipped notebooks, in a real Jupyter kernel."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

# As Jupyter's stop button does, a second into a training that would not end.
INTERRUPTED = """
import signal, threading
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
run.train(steps=100_000)
"""
AFTERWARDS = """
steps = [line["step"] for line in run.train(steps=2).metrics]
assert [line["step"] for line in run.metrics] == list(range(steps[-1] + 1))
assert {line["logprob_gap"] for line in run.metrics[1:]} == {0.0}
assert (run.metrics[3]["lr"], run.metrics[4]["lr"]) == (5e-5, 2e-5)
assert ["reward/exact_match" in line for line in run.metrics[3:5]] == [False, True]
"""
# By then the first experiment has been shown, and is in the frames of an interrupt.
NOTE_PROCESSES = """
from scripts.driver import ranks
first_out, first_step, processes = run.out, run.step, ranks(run.out, "")
"""
SET_UP_AGAIN = """
from tests.runs import assert_gone
assert len(processes) >= 2
assert_gone(processes)
assert (first_out / f"checkpoints/step-{first_step}").is_dir() and run.out != first_out
"""


@pytest.mark.processes
def test_the_first_notebook_runs_outlives_an_interrupt_and_can_be_set_up_again(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODEL", str(model_folder("llama")))
    notebook = nbformat.read(Path(__file__).parents[1] / "scripts/first_run.ipynb", 4)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    set_up = next(
        cell.source
        for cell in notebook.cells
        if "rlmesh.Experiment(" in cell.source and cell.cell_type == "code"
    )
    added = (INTERRUPTED, AFTERWARDS, NOTE_PROCESSES, set_up, SET_UP_AGAIN)
    notebook.cells[-1:-1] = map(nbformat.v4.new_code_cell, added)
    NotebookClient(
        notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    ).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [o.ename for o in outputs if o.output_type == "error"] == ["KeyboardInterrupt"], outputs
    table, curves = (o.data["text/html"] for o in outputs if "text/html" in o.get("data", ()))
    assert table.count("<tr>") == 7
    assert 'aria-label="reward/exact_match"' in curves


def test_the_session_notebook_trains_without_a_gap(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(model_folder("llama")))
    notebook = nbformat.read(Path(__file__).parents[1] / "scripts/session.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.findall(r"version (\d): logprob_gap 0\.0,", printed) == list("12345")
    before, after = re.search(r"went from (\S+) to (\S+)\.\n", printed).groups()
    assert float(before) < float(after)
    assert (tmp_path / "outputs/session/model/model.safetensors").is_file()
