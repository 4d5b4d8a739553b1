import pytest

torch = pytest.importorskip("torch", reason='the baselines need: pip install ".[baselines]"')

from laa3d_baselines import train  # noqa: E402
from tests.baselines import toys  # noqa: E402


@pytest.fixture(autouse=True, scope="package")
def use_one_thread():
    """Use one thread: for networks this small, more threads only add overhead."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(autouse=True, scope="package")
def use_deterministic_cuda():
    """Disable nondeterministic kernels and TF32, as tests compare runs exactly."""
    if not torch.cuda.is_available():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    """A dataset with six training frames and five validation frames."""
    frames = toys.generate_frames(["train"] * 6 + ["val"] * 5)
    return toys.write_dataset(tmp_path_factory.mktemp("toy"), frames, frame_rate_hz=5)


@pytest.fixture(scope="package")
def run(toy, tmp_path_factory):
    """The directory of a finished run of four steps."""
    return train(toys.make_tiny_recipe(), toy, tmp_path_factory.mktemp("run")).folder
