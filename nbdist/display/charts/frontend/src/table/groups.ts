/** Lists each sweep's runs together, below a row that expands and collapses them. */

import type { Direction, RunRow, TableUpdate } from "./types";

export class SweepGroups {
  /** The user's choices, by sweep id. */
  readonly #expandedById = new Map<string, boolean>();
  #isExpandedByDefault = false;

  isExpanded(id: string): boolean {
    return this.#expandedById.get(id) ?? this.#isExpandedByDefault;
  }

  toggleSweep(id: string): void {
    this.#expandedById.set(id, !this.isExpanded(id));
  }

  /** A sweep has the position of its first run. It is open at first if nothing else is listed. */
  groupRows(rows: RunRow[], metrics: TableUpdate["metrics"], isFiltered: boolean): RunRow[] {
    const groups = Map.groupBy(rows, (row) => row.sweep?.id ?? row.id);
    this.#isExpandedByDefault = isFiltered || groups.size === 1;
    return [...groups].flatMap(([id, members]) => {
      const [first] = members;
      if (!first?.sweep) return members;
      const heading = { ...summarizeRuns(first, members, metrics), ...first.sweep };
      return this.isExpanded(id) ? [heading, ...members] : [heading];
    });
  }
}

/** Has the parameters that the runs share, and each metric's best values. */
function summarizeRuns(first: RunRow, members: RunRow[], metrics: TableUpdate["metrics"]): RunRow {
  const findExtreme = (index: number, key: Direction | "last", direction: Direction) => {
    const values = members.map((row) => Number(row.metrics[index]?.[key]));
    const numbers = values.filter((value) => !Number.isNaN(value));
    return numbers.length ? Math[direction](...numbers) : NaN;
  };
  return {
    ...first,
    members,
    sweep: null,
    traceback: "",
    status: members.some((row) => row.status === "running") ? "running" : "",
    started: Math.min(...members.map((row) => row.started)),
    params: first.params.map((text, index) =>
      members.every((row) => row.params[index] === text) ? text : "",
    ),
    metrics: metrics.map(({ direction }, index) =>
      members.some((row) => row.metrics[index])
        ? {
            min: findExtreme(index, "min", "min"),
            max: findExtreme(index, "max", "max"),
            last: findExtreme(index, "last", direction),
          }
        : null,
    ),
  };
}
