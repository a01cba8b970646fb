import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from maskconv.config.compose import compose

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
gc.set_threshold(50_000)  # a full collection walks all of torch's objects, so make them rare

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Earlier tests would count towards the limit on recompilations."""
    torch.compiler.reset()


@pytest.fixture(autouse=True, scope="session")
def same_precision_everywhere():
    """Or `precision=auto` would make the tests' figures depend on the processor, also in runs that tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maskconv.machine.hardware.cpu_has_bfloat16", lambda: False)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


TINY = [
    *("model=resnet20", "data=synthetic", "data.train_limit=64", "data.test_limit=30", "data.resize=8"),
    *("batch_size=16", "epochs=2", "device=cpu", "twin_steps=0", "kernel=dense", "mask.score_batches=1"),
    "precision=float32",
]


@pytest.fixture
def tiny(tmp_path):
    """Arguments for a run of eight steps on generated images, in a folder of its own."""
    return [*TINY, f"output={tmp_path / 'runs'}"]


@pytest.fixture
def learning(tiny):
    """Arguments for a run that is just long enough to end well above chance."""
    return [*tiny, "data.train_limit=320", "data.test_limit=100", "optimizer.lr=0.02"]


@pytest.fixture
def configure(tiny):
    return lambda *overrides: compose([*tiny, *overrides])
