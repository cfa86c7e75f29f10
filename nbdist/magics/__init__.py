"""The `%distributed` and `%%distributed` magics.

- `cell_options`: the options of `%%distributed`. Add a new one there.
- `sweep_options`: those of `%%distributed --sweep`.
- `line_options`: the subcommands of `%distributed`, and their options.
- `distributed`: executes both magics, through `Cluster`.
- `parser`: quoting, comments and lists of variable names.
- `routing`: `%distributed auto` and `%%local`.
- `completion`: Tab and Shift-Tab with the ranks' variables, and Tab in the magics' arguments.
- `debugging`: `%debug` and `%pdb on` after a rank's error.
- `detached`: lists the names of detached clusters.
- `hints`: suggests `push` or `pull` after a NameError.
"""

from contextlib import suppress

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

import nbdist
from nbdist.collectives.world import forbid_joining
from nbdist.display import create_observer
from nbdist.display.reload.recorder import get_recorder
from nbdist.errors import NbdistError
from nbdist.system import background_write
from nbdist.tracking.context import context, is_cluster_rank
from nbdist.tracking.lifecycle import finish_run, get_running_source
from nbdist.tracking.run import get_status_for_error

from .completion import register_completion
from .debugging import register_debugger
from .distributed import DistributedMagics
from .routing import CellRouter


def load_ipython_extension(shell: InteractiveShell) -> None:
    """The entry point of `%load_ext nbdist`."""
    if is_cluster_rank():
        return  # a rank was sent the line along with the rest of a cell
    forbid_joining(
        "this is the notebook's kernel, which is not a rank. Put %%distributed on the first "
        "line of the cell to run it on the ranks."
    )
    shell.user_ns.setdefault("nbdist", nbdist)
    if "DistributedMagics" in shell.magics_manager.registry:  # as after %reload_ext
        return
    router = CellRouter(shell)
    shell.register_magics(DistributedMagics(shell, router))
    register_completion(shell, router)
    register_debugger(shell)
    get_recorder()  # so that a record includes what its cell prints before its job begins
    shell.events.register("post_run_cell", _finish_cell_run)


def _finish_cell_run(result: ExecutionResult | None) -> None:
    """An ordinary cell that logs makes its own run too."""
    status = get_status_for_error(result.error_in_exec if result else None)
    run, context.logged_run = context.logged_run, None
    if run and run.status == "running":
        run.add_source(get_running_source())
        run.final_status = status
    if run:
        observer = create_observer(plot=True, ranks=[])
        observer.on_run_updated(run)
        observer.close()
    finish_run(context.default_run, status)
    with suppress(NbdistError):  # which the writing thread has printed
        background_write.finish_write()
