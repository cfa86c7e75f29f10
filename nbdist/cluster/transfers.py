"""The methods of `Cluster` that copy variables between this process and the ranks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbdist.engine import tasks
from nbdist.errors import NbdistError
from nbdist.serialization import serialize_objects
from nbdist.serialization.rows import concatenate_rows, count_rows, split_rows
from nbdist.service.interface import ClusterService

from .pulled_objects import find_pulled_names
from .rank_pool import RankPool
from .reservations import Holder
from .submission import JobOptions, normalize_ranks, run_task
from .variables import pull_variables

type _Assignment = tuple[Sequence[int], Mapping[str, Any]]
"""Ranks, and the variables that they get."""


class VariableTransfers:
    """The base class of `Cluster`."""

    _ranks: RankPool
    _options = JobOptions()

    def push(self, /, **variables: Any) -> None:
        """Copies values to the ranks. They are assigned on all ranks or on none.

        Args:
            **variables: The values, by variable name.

        Example:
            >>> cluster.push(lr=0.1, model=model)
        """
        self._assign_variables([(self._select_ranks(), variables)], find_pulled_names(variables))

    def pull(self, name: str, *, rank: int | None = None) -> Any:
        """Copies a variable from the ranks.

        Args:
            name: The name of the variable.
            rank: The only rank to read it from.

        Returns:
            A list of its values in rank order, or its value on `rank`.

        Example:
            >>> cluster.pull("x"), cluster.pull("x", rank=1)
            ([0, 1], 1)
        """
        return self.pull_many([name], rank=rank)[name]

    def pull_many(self, names: Sequence[str], *, rank: int | None = None) -> dict[str, Any]:
        """Copies several variables from the ranks. Objects that they share stay shared.

        Args:
            names: The names of the variables.
            rank: The only rank to read them from.

        Returns:
            By name, what `pull` would return.

        Example:
            >>> cluster.pull_many(["model", "optimizer"], rank=0)
        """
        options = self._options
        if rank is not None:
            options = replace(options, ranks=normalize_ranks([rank], self._service.settings.size))
        results = pull_variables(self._service, self._ranks.reservations, options, names)
        if rank is not None:
            return results[0]
        return {name: [variables[name] for variables in results] for name in names}

    def scatter(self, /, **variables: Any) -> None:
        """Splits values along their first axis, and gives each rank one consecutive part.

        The first ranks get one more row if the division leaves a remainder. The parts are
        assigned on all ranks or on none.

        Args:
            **variables: Arrays, tensors, lists or DataFrames, by variable name.

        Example:
            >>> cluster.scatter(x=[1, 2, 3])
            >>> cluster.pull("x")
            [[1, 2], [3]]
        """
        for name, value in variables.items():
            count_rows(value, name)
        ranks = self._select_ranks()
        parts = {name: split_rows(value, len(ranks)) for name, value in variables.items()}
        assignments = (([rank], {name: next(parts[name]) for name in parts}) for rank in ranks)
        self._assign_variables(assignments, pulled_names=[], is_scatter=True)

    def gather(self, name: str) -> Any:
        """Joins the ranks' values of a variable along their first axis, in rank order.

        Args:
            name: The name of an array, a tensor, a list or a DataFrame on the ranks.

        Returns:
            One value of that type.

        Example:
            >>> cluster.scatter(x=[1, 2, 3])
            >>> cluster.gather("x")
            [1, 2, 3]
        """
        if not isinstance(name, str):
            raise TypeError(
                f'name must be the name of a variable, as in gather("x"), got {type(name).__name__}'
            )
        return concatenate_rows(dict(zip(self._select_ranks(), self.pull(name), strict=True)), name)

    @property
    def _service(self) -> ClusterService:
        return self._ranks.get_running_service()

    def _select_ranks(self) -> list[int]:
        return self._options.select_ranks(self._service.settings.size)

    def _assign_variables(
        self,
        assignments: Iterable[_Assignment],
        pulled_names: Sequence[str],
        is_scatter: bool = False,
    ) -> None:
        """A two-phase commit, so that all selected ranks get their variables or none does."""
        selected_ranks = self._select_ranks()
        with self._ranks.reservations.reserve_ranks(selected_ranks, Holder(lambda: "a push")):
            service, is_staged = self._service, False
            try:
                for ranks, variables in assignments:
                    with serialize_objects(variables, service.endpoint, is_push=True) as payload:
                        options = replace(self._options, ranks=ranks)
                        run_task(service, options, tasks.stage_variables, payload, ranks)
                is_staged = True
                run_task(service, self._options, tasks.finish_push, True, pulled_names, is_scatter)
            except BaseException:
                if idle_ranks := [r for r in service.get_idle_ranks() if r in selected_ranks]:
                    arguments = is_staged, pulled_names, is_scatter
                    with suppress(NbdistError):
                        run_task(service, JobOptions(idle_ranks), tasks.finish_push, *arguments)
                raise
