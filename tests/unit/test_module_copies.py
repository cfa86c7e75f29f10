"""The comparison of a host's modules with the kernel's files."""

from pathlib import Path

from nbdist.protocol.kernel_state import ModuleCopy, compute_checksum
from nbdist.supervisor.module_copies import ModuleCopyChecker


def test_user_module_is_named_in_each_job_and_torch_once():
    Path("helpers.py").write_bytes(b"version = 2\n")
    checker = ModuleCopyChecker()
    checker.compare_copies(
        "b",
        [
            ModuleCopy("helpers", "helpers.py", compute_checksum(b"version = 1\n")),
            ModuleCopy("torch.version", "/elsewhere/torch/version.py", 0),
            ModuleCopy("only_on_host", "/elsewhere/only_on_host.py", 0),
        ],
    )
    module_notice, torch_notice = checker.pop_notices()
    assert "Host b runs a different copy of the module helpers" in module_notice
    assert "Host b has a different torch" in torch_notice
    assert checker.pop_notices() == []
    checker.begin_job()
    assert checker.pop_notices() == [module_notice]

    copy = ModuleCopy("helpers", "helpers.py", compute_checksum(b"version = 2\r\n"))
    checker.compare_copies("b", [copy])
    checker.begin_job()
    assert checker.pop_notices() == []


def test_earlier_difference_waits_for_the_jobs_reloads(tmp_path):
    path = tmp_path / "helper.py"
    path.write_text("version = 2")
    checker = ModuleCopyChecker()
    checker.compare_copies("b", [ModuleCopy("helper", str(path), compute_checksum(b"version = 1"))])
    checker.begin_job(may_reload=True)
    assert checker.pop_notices(is_job_finished=False) == []
    assert len(checker.pop_notices(is_job_finished=True)) == 1
