"""What `compat.ipyparallel_engine` assumes of ipykernel's publishing thread."""


def test_publishing_opens_no_socket_per_thread(two_rank_cluster):
    def count_thread_sockets():
        from IPython import get_ipython
        from IPython.display import display

        display("published")
        return len(get_ipython().kernel.iopub_socket._event_pipes)

    assert two_rank_cluster.run(count_thread_sockets) == [0, 0]
