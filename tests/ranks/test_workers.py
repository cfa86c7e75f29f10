"""`multiprocessing` workers of a rank, over functions and classes that they cannot import."""

import collections
import os
import textwrap

import psutil
import pytest
from support import filter_alive

import nbdist

START_METHODS = ["forkserver", "fork", pytest.param("spawn", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with start_cluster(1) as cluster:
        yield cluster


@pytest.fixture(params=START_METHODS)
def execute(cluster, request):
    cluster.execute("%reset -f")
    cluster.execute(
        "import multiprocessing, nbdist, os, pickle, sys, threading, warnings\n"
        "from concurrent.futures import ProcessPoolExecutor\n"
        "warnings.filterwarnings('ignore', '.*multi-threaded')\n"
        f"context = multiprocessing.get_context({request.param!r})"
    )
    return lambda code: cluster.execute(textwrap.dedent(code))


def test_results_have_the_classes_of_the_rank(cluster, execute):
    cluster.push(pushed=collections.namedtuple("Pushed", "x")(1))
    execute("""
        import dataclasses, enum
        class Color(enum.Enum): RED = 1
        class Failure(Exception): pass
        @dataclasses.dataclass
        class Point: x: int
        offset = 10
        def shift(point): return Point(point.x + offset), Color.RED
        def fail(): raise Failure("expected")
        def copy_value(value): return value
        with context.Pool(1) as pool:
            assert pool.map(shift, [Point(1)]) == [(Point(11), Color.RED)]
            assert type(pool.apply(copy_value, [pushed])) is type(pushed)
            assert pool.map(lambda x: x + offset, [1]) == [11]
        with ProcessPoolExecutor(1, context) as executor:
            assert type(executor.submit(fail).exception()) is Failure
            def main(): return nbdist.rank(), "mpi4py.MPI" in sys.modules
            assert executor.submit(main).result() == (0, context.get_start_method() == "fork")
    """)


def test_worker_state_persists_and_shared_objects_stay_shared(execute):
    execute("""
        log, lock, total, queue = None, threading.Lock(), context.Value("i"), context.Queue()
        def initialize(argument):
            global log, lock, queue
            log, lock, queue = ["start"], threading.Lock(), argument
        def append(item):
            with lock: log.append(item)
            total.value += item
            queue.put(item)
        def get_log(): return log
        with context.Pool(1, initialize, [queue]) as pool:
            pool.map(append, [1, 2], chunksize=1)
            assert pool.apply(get_log) == ["start", 1, 2]
            assert [queue.get(), queue.get(), total.value, log] == [1, 2, 3, None]
    """)


def test_global_is_sent_once_and_not_with_each_task(execute):
    execute("""
        class Table:
            pickle_count = 0
            def __reduce__(self):
                Table.pickle_count += 1
                return list, ([5],)
        table = Table()
        def has_table(_): return table is not None
        with ProcessPoolExecutor(1, context) as executor:
            assert all(executor.map(has_table, range(20)))
        assert Table.pickle_count <= 1
    """)


def test_worker_has_current_directory_environment_and_path(execute):
    execute("""
        import contextlib, pathlib, tempfile
        def get_state():
            import worker_module
            return os.getcwd(), os.environ.get("WORKER_VALUE"), worker_module.value
        sys.path.append("")
        for value in ["first", None]:
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                pathlib.Path("worker_module.py").write_text(f"value = {value!r}")
                os.environ.update(WORKER_VALUE=value) if value else os.environ.pop("WORKER_VALUE")
                with context.Pool(1) as pool:
                    assert pool.apply(get_state) == (directory, value, value)
        sys.path.pop()
    """)


def test_unpicklable_variable_is_named_and_pool_survives(cluster):
    cluster.execute(
        textwrap.dedent("""
        import multiprocessing, pickle, pytest, threading
        guard = threading.Lock()
        def acquire(should_lock): return should_lock and guard.acquire()
        class Guarded: lock = guard
        def read_lock(guarded): return guarded.name
        with multiprocessing.Pool(1) as pool:
            with pytest.raises(pickle.PicklingError, match="guard cannot be sent.*_thread.lock"):
                pool.apply(acquire, [True])
            with pytest.raises(pickle.PicklingError, match="Guarded cannot be sent"):
                pool.apply(read_lock, [Guarded()])
            assert pool.apply(acquire, [False]) is False
    """)
    )


def test_function_of_run_uses_pool(cluster):
    factor = 3

    def multiply(x):
        return x * factor

    def map_in_pool():
        import multiprocessing

        with multiprocessing.Pool(1) as pool:
            return pool.map(multiply, [1, 2])

    assert cluster.run(map_in_pool) == [[3, 6]]


@pytest.mark.slow
def test_data_loader_reads_pushed_dataset(cluster, execute):
    class Squares:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index**2

    cluster.push(dataset=Squares())
    execute("""
        import collections, torch
        Batch = collections.namedtuple("Batch", "values")
        private, shared = torch.ones(1), torch.zeros(1).share_memory_()
        def collate(items):
            private.add_(1), shared.add_(1)
            return Batch(torch.tensor(items) * private)
        [batch] = torch.utils.data.DataLoader(
            dataset, 4, num_workers=1, collate_fn=collate, multiprocessing_context=context
        )
        assert type(batch) is Batch and batch.values.tolist() == [0, 2, 8, 18]
        assert (private.item(), shared.item()) == (1, 1)
    """)


BUS_ERROR = """
import mmap, resource, tempfile
def write_unbacked_page(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    __import__("faulthandler").disable()
    with tempfile.TemporaryFile() as file:
        file.truncate(1)
        memory = mmap.mmap(file.fileno(), 1)
        file.truncate(0)
        memory[0] = 1
"""


@pytest.mark.parametrize(
    "statement",
    [
        "with context.Pool(1) as pool: pool.map(write_unbacked_page, [0, 1])",
        "with context.Pool(1) as pool: list(pool.imap(write_unbacked_page, [0]))",
        "with ProcessPoolExecutor(1, context) as pool: list(pool.map(write_unbacked_page, [0]))",
    ],
)
def test_bus_error_names_shared_memory(execute, statement):
    with pytest.raises(nbdist.CellError, match="/dev/shm is full"):
        execute(BUS_ERROR + statement)
    execute("pass")


@pytest.mark.slow
def test_data_loader_fails_if_batch_does_not_fit_in_shared_memory(execute):
    with pytest.raises(nbdist.CellError, match="/dev/shm is full"):
        execute("""
            import shutil, torch
            class Oversized:
                def __reduce__(self):
                    torch.UntypedStorage._new_shared(shutil.disk_usage("/dev/shm").total + 4096)
            list(torch.utils.data.DataLoader(
                range(1), num_workers=1, multiprocessing_context=context,
                collate_fn=lambda _: Oversized(),
            ))
        """)


@pytest.mark.one_host
@pytest.mark.parametrize("is_killed", [False, True])
def test_stop_leaves_no_process_or_file(start_cluster, is_killed):
    with start_cluster(1) as cluster:
        cluster.execute(
            "import multiprocessing.util, os\n"
            "pool, lock = multiprocessing.Pool(1), multiprocessing.Lock()\n"
            "pool.apply(int)\n"
            "paths = [multiprocessing.util.get_temp_dir(), "
            "'/dev/shm/sem.' + lock._semlock.name[1:]]\n"
            "pid = os.getpid()"
        )
        [paths], [pid] = cluster.pull("paths"), cluster.pull("pid")
        processes = psutil.Process(pid).children(recursive=True)
        assert all(map(os.path.exists, paths))
        if is_killed:
            psutil.Process(pid).kill()
    assert not filter_alive(processes)
    assert not any(map(os.path.exists, paths))
