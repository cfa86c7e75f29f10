"""Reports nbdist's rank and world size to Lightning, ignoring schedulers' variables."""

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment

from nbdist import collectives
from nbdist.collectives.world import get_world
from nbdist.system.environment import get_launcher_rank
from nbdist.tracking.context import is_cluster_rank


def is_rank() -> bool:
    """Whether a cluster or mpiexec started this process."""
    return is_cluster_rank() or get_launcher_rank() is not None


class NbdistEnvironment(ClusterEnvironment):
    """Lightning's view of the ranks. A process that is not a rank has a world of size 1."""

    creates_processes_externally = True
    main_address, main_port = "127.0.0.1", 0  # unused by nbdist's backend

    @staticmethod
    def detect() -> bool:
        return is_rank()

    def world_size(self) -> int:
        return collectives.size() if is_rank() else 1

    def global_rank(self) -> int:
        return collectives.rank() if is_rank() else 0

    def local_rank(self) -> int:
        return collectives.local_rank() if is_rank() else 0

    def node_rank(self) -> int:
        if not is_rank():
            return 0
        host = get_world().host
        return host.ranks_by_host.index(host.local_ranks)

    def set_world_size(self, size: int) -> None:
        """Does nothing, since MPI determines the world size."""

    def set_global_rank(self, rank: int) -> None:
        """Does nothing, since MPI determines the rank."""
