"""Host lists, rank placement, and the validation of launch options."""

import socket
from pathlib import Path

import pytest

from nbdist.magics.line_options import LINE_PARSER
from nbdist.supervisor.launchers.hostfile import assign_ranks_to_hosts, parse_hosts
from nbdist.supervisor.launchers.settings import Settings

EXPECTED_HOSTS = {"a": 2, "b.example": 1}
ADDRESS_BY_NAME = {"a": "192.0.2.1", "a.example": "192.0.2.1", "loop": "127.0.1.1"}


@pytest.fixture(autouse=True)
def _replace_resolver(monkeypatch):
    original_getaddrinfo = socket.getaddrinfo

    def getaddrinfo(name, port):
        address = ADDRESS_BY_NAME.get(name, name)
        return original_getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.parametrize(
    "text",
    [
        "a:2,b.example:1",
        " a : 2 , b.example:1 ,",
        "a:2 b.example:1",
        "a:2;b.example:1",
        "a:2 binding=user:0,1\nb.example:1\n",
        "# Open MPI\na slots=2 max_slots=8\n\nb.example  SLOTS = 1  # last\n",
        "\ufeffa\tslots=2\r\nb.example max-slots=1\r\n",
        "a 2\nb.example 1",
        "a\nb.example:1\nA\n",
        "a,2\nb.example;1;\n,,",
        "a,slots=2,\nb.example:1",
        "a:1\nb.example:1\na.example:1",
        "a:1\nb.example:1\n192.0.2.1",
    ],
)
def test_mpich_and_open_mpi_syntax_is_parsed(text):
    Path("hostfile").write_text(text, newline="")
    assert parse_hosts("hostfile") == parse_hosts(Path("hostfile")) == EXPECTED_HOSTS
    assert parse_hosts(text.lstrip("\ufeff")) == parse_hosts(EXPECTED_HOSTS) == EXPECTED_HOSTS


def test_c_style_comments_are_ignored():
    Path("hostfile").write_text("/* two\nhosts */ a slots=2 // first\nb.example slots=1")
    assert parse_hosts("hostfile") == EXPECTED_HOSTS


@pytest.mark.parametrize(
    "text", ["a 2 all.q@a UNDEFINED\nb.example 1 all.q@b.example 0,1\n", '"a","2"\n"b.example",1']
)
def test_grid_engine_and_csv_tables_are_parsed(text):
    Path("hostfile").write_text(text)
    assert parse_hosts("hostfile") == EXPECTED_HOSTS


@pytest.mark.parametrize(
    "text", ["a 4 gpu", "a:4 gpu", "a 4 gpu 2", "a gpu\nb gpu", "host,slots\na,4", "a,4,8", "a gpu"]
)
def test_extra_column_is_rejected(text):
    Path("hostfile").write_text(text)
    with pytest.raises(ValueError, match=r"'(gpu|slots|8)'.* in the line"):
        parse_hosts("hostfile")


def test_repeated_hosts_option_adds_files_and_lists():
    Path("first").write_text("a:2")
    options = LINE_PARSER.parse_line("start --hosts first --hosts b.example:1")
    assert parse_hosts(options.hosts) == EXPECTED_HOSTS


def test_summary_row_is_rejected():
    Path("hostfile").write_text("a,6\nb,8\nTotal,14\n")
    with pytest.raises(ValueError, match=r"'Total,14' .* is a sum"):
        parse_hosts("hostfile")


def test_single_line_of_resolvable_names_is_a_host_list():
    Path("hostfile").write_text("b a\n")
    assert parse_hosts("hostfile") == {"b": None, "a": None}


def test_local_aliases_are_one_host():
    assert parse_hosts("loop,127.0.0.1,LOCALHOST:2") == {socket.gethostname(): 4}


def test_magic_accepts_host_list_with_spaces():
    options = LINE_PARSER.parse_line("start --hosts a:2, b.example:1 --threads 1")
    assert (parse_hosts(options.hosts), options.threads) == (EXPECTED_HOSTS, 1)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("a;$(reboot)", "is not a host"),
        ("a:two", "is not a host"),
        ("a slots=many", "cannot have 'many' slots"),
        ("a:0", "no slots"),
        ("# nothing", "no host is named"),
        ("./missing", "no hostfile"),
        ("hosts.txt", "no hostfile"),
        ("machinefile", "no hostfile"),
        ("my hosts", "no hostfile"),
        ("4", "'4' is not a host"),
        ("a 4.0", "'4.0' is not a host"),
        ("a slot=4", "unsupported setting slot=4"),
        ("a:2 user=ann", "user=ann.*ssh/config"),
        ("a port=2222", "port=2222.*ssh/config"),
        ("a:2 ifhn=a-ib", "ifhn=a-ib.*-iface"),
        ("a:2 slots=4", "slot counts 2 and 4"),
        ("ann@a,bob@a.example", "are one host"),
    ],
)
def test_invalid_host_list_is_rejected(text, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_hosts(text)


@pytest.mark.parametrize(
    ("hosts", "size", "expected_counts"),
    [("a,b", 5, "a:3,b:2"), ("a:1,b:4", 4, "a:1,b:3"), ("a:4,b:4,c:4", 2, "a:1,b:1")],
)
def test_ranks_are_assigned_evenly(hosts, size, expected_counts):
    assert assign_ranks_to_hosts(parse_hosts(hosts), size) == parse_hosts(expected_counts)


def test_only_local_hosts_give_local_cluster():
    settings = Settings.from_options(hosts=f"localhost:2,{socket.gethostname()}")
    assert (settings.size, settings.hosts) == (3, None)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"n": 3, "hosts": "a:2"}, "2 slots, too few for 3"),
        ({"nodes": 2}, "for the launcher slurm"),
        ({"launcher": "pbs"}, "mpi or slurm"),
        ({"launcher": "slurm", "hosts": "a"}, "Slurm chooses"),
    ],
)
def test_conflicting_options_are_rejected(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Settings.from_options(**options)


@pytest.mark.parametrize(("nodes", "size"), [(None, 7), (2, 4)])
def test_default_size_is_slurm_task_count(monkeypatch, nodes, size):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "2(x3),1")
    assert Settings.from_options(launcher="slurm", nodes=nodes).size == size
