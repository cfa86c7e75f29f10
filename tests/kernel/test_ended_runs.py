"""A run that ends within an ordinary cell, as that of `Trainer.train` does."""

import pytest

from nbdist.tracking.store import load_run


@pytest.mark.slow
def test_ended_run_has_its_source_and_image(private_kernel):
    source = "nbdist.start_run('short'); nbdist.log(loss=1); nbdist.end_run()"
    reply = private_kernel.run_checked(source)
    [path] = private_kernel.directory.glob(".nbdist/runs/*.sqlite")
    assert (load_run(path).source, load_run(path).status) == (source, "finished")
    assert "image/png" in str(reply.get_contents("display_data", "update_display_data"))
