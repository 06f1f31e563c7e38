import os
import signal
from functools import cache

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # tests run side by side: no thread may spin

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it comes before any import of rlmesh's kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from scripts.driver import share_fork_server
from scripts.random_models import save_model
from tests import distributed, family_shapes, tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """One rank has no layout to compare, so the parity guard must not pass there."""
    if distributed.SIZE == 1:
        guard = [item for item in items if item.path.name == "test_bitwise_parity.py"]
        config.hook.pytest_deselected(items=guard)
        items[:] = [item for item in items if item not in guard]


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and distributed.SIZE == 1:
        terminalreporter.write_line("The parity tests run only under torchrun, on 2 or more ranks.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _ranks():
    distributed.join()
    yield
    distributed.leave()


@pytest.fixture
def always_sharing(monkeypatch):
    """Decoding reads shared prefixes once, however few and short they are."""
    monkeypatch.setattr("rlmesh.generator.runner.is_worth_sharing", lambda *_: True)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a small random model, by its name in `tiny` or in `family_shapes`."""

    @cache
    def saved(name, num_token_ids):
        shape = (tiny.MODELS | family_shapes.SHAPES)[name] | (
            {"vocab_size": num_token_ids + 100} if num_token_ids else {}
        )
        file_size = "100KB" if name == "qwen2" else "5GB"  # so that one is sharded
        folder = save_model(tmp_path_factory.mktemp(name), shape, num_token_ids, file_size)
        return distributed.WORLD.broadcast_object(
            folder
        )  # transformers writes on the first rank only

    return lambda name="qwen3", num_token_ids=0: saved(name, num_token_ids)


@pytest.fixture(scope="module")
def whole_runs(model_folder):
    """What `tests.runs` needs."""
    # A shell's background job ignores Ctrl-C, and so would every process that it starts.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    share_fork_server()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_MODEL", str(model_folder("llama")))
        patch.setenv("TEST_TEACHER", str(model_folder("qwen3")))
        yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def own_fork_server(whole_runs, monkeypatch):
    """The test's drivers start a fork server each, as a user's does, and so own all their ranks."""
    for name in list(os.environ):
        if name.startswith("RLMESH_FORK_SERVER"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
