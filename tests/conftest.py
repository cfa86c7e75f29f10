"""Options, markers and the shared clusters and kernels."""

import os
import tempfile
from contextlib import contextmanager, nullcontext

import pytest
from hypothesis import HealthCheck, settings
from support import CliqueLayout, Kernel, simulate_accelerator, start_cluster_on_hosts
lazy from jupyterlab_support import JupyterLab, launch_browser

import nbdist
from nbdist.comet.switches import SWITCHES
from nbdist.daemon.lifecycle import list_clusters, stop_daemon
from nbdist.daemon.registry import DIRECTORY_VARIABLE

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No test may reach Comet, or anything else, whatever the developer has configured.
for name in [name for name in os.environ if name.startswith(("COMET_", "NBDIST_HOME"))]:
    del os.environ[name]
os.environ.update(SWITCHES, COMET_API_KEY="", COMET_CONFIG=os.devnull)

# torch.distributed's warnings are attributed to the decorator in c10d_logger, not to the caller.
_OWN_MODULES = r"(nbdist|benchmarks|test_|loops|programs|support|__main__|.*\.c10d_logger).*"
_DEPRECATIONS = ["DeprecationWarning", "PendingDeprecationWarning", "FutureWarning"]


def pytest_addoption(parser):
    parser.addoption("--packaging", action="store_true", help="also build and install the package")
    parser.addoption(
        "--device",
        choices=["cuda", "sim"],
        help="put the ranks' tensors on a GPU, or on the simulated accelerator",
    )
    parser.addoption("--spread", help="put the ranks on hosts: `cliques`, or names such as a,b")
    parser.addoption("--detached", action="store_true", help="detach the shared clusters")


def pytest_configure(config):
    # A deprecation that our code causes is an error: here, and in every kernel, rank and script.
    os.environ["PYTHONWARNINGS"] = ",".join(f"error::{c}:/{_OWN_MODULES}/" for c in _DEPRECATIONS)
    for category in _DEPRECATIONS:
        config.addinivalue_line("filterwarnings", f"error::{category}:{_OWN_MODULES}")
    config.addinivalue_line("markers", "slow: left out of `make test`; `make test-slow` runs it")
    config.addinivalue_line("markers", "gpu: needs a real GPU, and --device=cuda")
    config.addinivalue_line("markers", "device: `make test-simulated` runs it even if it is slow")
    config.addinivalue_line("markers", "cpu: is about CPU tensors, so --device skips it")
    config.addinivalue_line("markers", "not_simulated(what): needs what --device=sim lacks")
    config.addinivalue_line("markers", "hosts: needs the hosts of scripts/testbed.sh")
    config.addinivalue_line("markers", "one_host: is about ranks on the kernel's own host")
    if config.getoption("--device") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all of ranks/, to share its clusters and to run its 2 GiB tests in turn.

    Lightning's tests share a cluster too.
    """
    for item in items:
        if item.path.parent.name == "devices":
            item.add_marker(pytest.mark.device)
        group = "ranks" if item.path.parent.name == "ranks" else item.path.stem
        group = "lightning" if group.startswith("test_lightning_") else group
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("--device") != "cuda":
        pytest.skip("needs a GPU; run `make test-gpu`")
    if item.get_closest_marker("cpu") and item.config.getoption("--device"):
        pytest.skip("is about CPU tensors")
    marker = item.get_closest_marker("not_simulated")
    if marker and item.config.getoption("--device") == "sim":
        pytest.skip(f"the simulated accelerator lacks {marker.args[0]}")
    if item.get_closest_marker("hosts") and "TESTBED" not in os.environ:
        pytest.skip("needs several hosts; run `make test-hosts`")
    if item.get_closest_marker("one_host") and item.config.getoption("--spread"):
        pytest.skip("is about one host")


@pytest.fixture(scope="session", autouse=True)
def _use_requested_device(pytestconfig):
    with simulate_accelerator() if pytestconfig.getoption("--device") == "sim" else nullcontext():
        yield


@pytest.fixture(scope="session")
def device_type(pytestconfig):
    """For the tests that always need an accelerator."""
    return pytestconfig.getoption("--device") or "sim"


@pytest.fixture(scope="session")
def start_device_cluster(device_type):
    """Its ranks have the variables `device` and `r`. A real host may have fewer devices."""

    @contextmanager
    def start_new_cluster(size, device_count=4):
        with (
            simulate_accelerator(device_count) if device_type == "sim" else nullcontext(),
            nbdist.Cluster(size) as cluster,
        ):
            cluster.execute(f"""
                import os, time, torch, torch.distributed as dist
                r, device = nbdist.rank(), {device_type!r}
                os.environ["DEVICE"] = device
                os.environ["NCCL_HOSTID"] = f"host-{{r}}"  # or NCCL refuses ranks on one GPU
            """)
            yield cluster

    return start_new_cluster


@pytest.fixture(scope="session")
def start_cluster(pytestconfig):
    def start_new_cluster(size, **options):
        spread = "cliques" if isinstance(size, CliqueLayout) else pytestconfig.getoption("--spread")
        cluster = start_cluster_on_hosts(int(size), spread, **options)
        if pytestconfig.getoption("--device"):
            cluster.execute("import on_gpu; on_gpu.enable_mode()")
        return cluster

    return start_new_cluster


@pytest.fixture(scope="session")
def shared_clusters():
    clusters = {}
    yield clusters
    stop_clusters(clusters)


def stop_clusters(clusters):
    while clusters:
        clusters.popitem()[1].stop()


@pytest.fixture
def stop_shared_clusters(shared_clusters):
    """Stops the shared clusters, which together hold gigabytes. Later tests start new ones."""
    stop_clusters(shared_clusters)


@pytest.fixture(scope="session")
def get_shared_cluster(shared_clusters, start_cluster, pytestconfig):
    """Clusters by size, shared by the tests that do not break them."""

    def get_cluster(size):
        if (key := (type(size), size)) not in shared_clusters:
            options = {"name": f"shared-{size}", "detached": True}
            is_detached = pytestconfig.getoption("--detached")
            shared_clusters[key] = start_cluster(size, **options if is_detached else {})
        return shared_clusters[key]

    return get_cluster


@pytest.fixture
def layout():
    """A module may replace it with `support.create_layout_fixture`."""
    return int


@pytest.fixture
def two_rank_cluster(get_shared_cluster, layout):
    return get_shared_cluster(layout(2))


@pytest.fixture
def three_rank_cluster(get_shared_cluster, layout):
    return get_shared_cluster(layout(3))


@pytest.fixture(scope="session")
def lightning_cluster(pytestconfig):
    """Two ranks that import Lightning once for all its tests."""
    with start_cluster_on_hosts(2, pytestconfig.getoption("--spread")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def module_cluster(start_cluster):
    with start_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def private_cluster(start_cluster):
    with start_cluster(2) as cluster:
        yield cluster


@contextmanager
def use_private_registry():
    """Hides all other detached clusters, and stops those that the block leaves."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,  # short enough for a socket
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv(DIRECTORY_VARIABLE, directory)
        try:
            yield
        finally:
            patch.setenv(DIRECTORY_VARIABLE, directory)  # a test may have changed it
            for entry in list_clusters():
                stop_daemon(entry)


@pytest.fixture(scope="session", autouse=True)
def _use_session_registry():
    with use_private_registry():
        yield


@pytest.fixture
def cluster_registry():
    """Request it before `private_kernel`, which inherits it."""
    with use_private_registry():
        yield


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    nbdist.end_run()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def private_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def jupyterlab(tmp_path_factory):
    """Its kernels see only the detached clusters of this module."""
    state_directory = tmp_path_factory.mktemp("jupyter")
    with use_private_registry(), JupyterLab(state_directory.parent, state_directory) as server:
        yield server


@pytest.fixture
def open_notebook(jupyterlab, browser):
    """A function that opens a notebook of the test's directory, and returns the page."""
    with jupyterlab.open_page(browser) as open_notebook:
        yield open_notebook


@pytest.fixture
def process_group(monkeypatch):
    """A default Gloo group of one rank, in the test's process."""
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
