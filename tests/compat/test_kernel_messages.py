"""ipykernel's outgoing messages and incoming connections can be observed."""

from support import wait_until

SETUP_CODE = """
from nbdist.compat.kernel_messages import monitor_connections, observe_sent_messages
messages, connections, kernel = [], [], get_ipython().kernel
observe_sent_messages(kernel, {"stream", "display_data", "error"}, messages.append)
monitor_connections(kernel, [0], lambda: connections.append(None))"""


def test_messages_and_connections_are_observed(private_kernel):
    kernel = private_kernel
    kernel.run_checked(SETUP_CODE)
    kernel.run("print(1, flush=True); display(2); 1 / 0")
    message_types = kernel.evaluate_expression("[item['msg_type'] for item in messages]")
    assert message_types == "['stream', 'display_data', 'error']"

    assert kernel.evaluate_expression("len(connections)") == "0"
    with kernel.manager.connect_iopub():
        wait_until(lambda: kernel.evaluate_expression("len(connections)") == "1")

    kernel.client.shutdown()  # the monitor's socket must not block the exit
    assert kernel.manager.provisioner.process.wait(20) == 0
