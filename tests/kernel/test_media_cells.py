"""Media in a notebook: cells that log nothing else, and values that display themselves."""

import pytest

pytestmark = pytest.mark.slow


def test_cells_with_only_media_make_runs(kernel):
    kernel.run_checked("%distributed start -n 2")
    code = "open('a.txt', 'w').close(); nbdist.log_artifact('a.txt')"
    for prefix in "", "%%distributed\n":
        reply = kernel.run_checked(f"{prefix}nbdist.log(samples=nbdist.Image([[1]]))")
        assert "samples: step 0" in reply.text + "".join(reply.displays)
        reply = kernel.run_checked(prefix + code)
        assert "artifacts: a.txt" in reply.text + "".join(reply.displays)
    kernel.run_checked(f"""
        summaries = [(r.status, r.media_names, list(r.artifact_paths)) for r in nbdist.runs()]
        assert summaries == [("finished", ["samples"], []), ("finished", [], ["a.txt"])] * 2
        assert nbdist.runs()[1].source == {code!r}
    """)
    reply = kernel.run_checked("display(nbdist.Image([[1]]), nbdist.Histogram([1]))")
    image, histogram = (content["data"] for content in reply.get_contents("display_data"))
    assert "image/png" in image
    assert "image/svg+xml" in histogram
