"""Which environment variables a launcher gets."""

from nbdist.supervisor.launchers.variables import select_launcher_variables, split_environment


def test_remote_launcher_gets_only_what_the_start_needs():
    needed = {"PATH": "/bin", "LD_LIBRARY_PATH": "/lib", "PYTHONPATH": "/a", "NAMED": "1"}
    needed |= {"SSH_AUTH_SOCK": "/run/agent", "OPAL_PREFIX": "/opt", "SALLOC_ACCOUNT": "lab"}
    others = {"DATABASE_URL": "db://a:b@c", "HOMEBREW_X": "1", "HF_TOKEN": "a", "MPI_SECRET": "b"}
    arguments = ["-genvlist", "NAMED,HF_TOKEN"]
    assert select_launcher_variables(needed | others, arguments) == needed


def test_secrets_are_not_written_to_a_file_for_a_local_launcher():
    environment = {f"V{index}": "1" for index in range(500)} | {"HF_TOKEN": "long value" * 9}
    forwarded, deferred = split_environment(environment, "mpiexec.gforker")
    assert "HF_TOKEN" not in deferred
    assert forwarded | deferred == environment
