/** The columns of the table of runs, and the order and the filter that they define. */

import { formatNumbers } from "../numbers";
import { formatValue } from "../panels/format";
import type { Direction, RunRow, TableUpdate } from "./types";

export interface Column {
  /** Identifies the column while others come and go. */
  key: string;
  kind: "name" | "status" | "started" | "best" | "last" | "param" | "error";
  title: string;
  /** Whether a metric is minimized or maximized. */
  direction?: Direction;
  /** Empty if the run has no value. */
  getValue(row: RunRow): number | string;
}

/** Further parameters follow the metrics, which they would push out of view. */
const LEADING_PARAM_COUNT = 3;
const ERROR_COLUMN: Omit<Column, "key"> = {
  kind: "error",
  title: "error",
  getValue: (row) => row.traceback.split("\n", 1)[0]?.replace(/^rank \d+ raised /, "") ?? "",
};
const OPERATOR_PATTERN = /^(.+?)(<=|>=|!=|==|=|<|>)(.*)$/;
const timeFormat = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});
const collator = new Intl.Collator("en", { numeric: true, sensitivity: "accent" });

export function createColumns({ params, metrics }: TableUpdate, hasErrors: boolean): Column[] {
  const paramColumns = params.map((title, index) => ({
    kind: "param" as const,
    title,
    getValue: (row: RunRow) => row.params[index] ?? "",
  }));
  const metricColumns = metrics.flatMap(({ name, direction }, index) =>
    (["best", "last"] as const).map((kind) => ({
      kind,
      title: name,
      direction,
      getValue: ({ metrics }: RunRow) =>
        metrics[index] ? Number(metrics[index][kind === "best" ? direction : kind]) : "",
    })),
  );
  const columns: Omit<Column, "key">[] = [
    { kind: "name", title: "run", getValue: (row) => row.name },
    { kind: "status", title: "status", getValue: (row) => row.status },
    ...paramColumns.slice(0, LEADING_PARAM_COUNT),
    ...metricColumns,
    ...paramColumns.slice(LEADING_PARAM_COUNT),
    ...(hasErrors ? [ERROR_COLUMN] : []),
    { kind: "started", title: "started", getValue: (row) => row.started },
  ];
  return columns.map((column) => ({ ...column, key: `${column.kind}:${column.title}` }));
}

/** NaN and missing values come last in either order. */
export function sortRows(rows: RunRow[], column: Column, isAscending: boolean): RunRow[] {
  const getClass = (value: number | string) => (value === "" ? 2 : Number(Number.isNaN(value)));
  return rows.toSorted((first, second) => {
    const [left, right] = [column.getValue(first), column.getValue(second)];
    const order = compareValues(left, right) * (isAscending ? 1 : -1);
    return getClass(left) - getClass(right) || order || second.number - first.number;
  });
}

/**
 * Keeps the rows that match each term of `query`: a part of the name or the status, or a
 * comparison such as `lr < 0.1`. A metric stands for its best value.
 */
export function filterRows(rows: RunRow[], columns: Column[], query: string): RunRow[] {
  const text = query.toLowerCase().replace(/\s*([<>!=]=|[<>=])\s*/g, "$1");
  // Spaces in a column's title do not separate terms.
  const titles = columns.map((column) => RegExp.escape(column.title.toLowerCase()));
  const termPattern = new RegExp(`(?:(?:${titles.join("|")})(?=[<>!=]))?(?:"[^"]*"|[^\\s,])+`, "g");
  const predicates = (text.match(termPattern) ?? []).map((term) =>
    parseTerm(term.replaceAll('"', ""), columns),
  );
  return rows.filter((row) => predicates.every((predicate) => predicate(row)));
}

function parseTerm(term: string, columns: Column[]): (row: RunRow) => boolean {
  const [, title, operator = "", operand = ""] = OPERATOR_PATTERN.exec(term) ?? [];
  const column = columns.find((column) => column.title.toLowerCase() === title);
  if (!column) {
    const pattern = new RegExp(term.split("*").map(RegExp.escape).join(".*"), "i");
    return (row) => pattern.test(`#${row.number} ${row.name}`) || row.status.startsWith(term);
  }
  return (row) => {
    const value = column.getValue(row);
    if (!operand) return true; // it is still being typed
    if (value === "" || Number.isNaN(value)) return operator === "!=";
    const order = compareValues(value, operand);
    if (operator === "!=") return order !== 0;
    return operator.includes(order < 0 ? "<" : order > 0 ? ">" : "=");
  };
}

/** Numbers, also as text, come before other text. */
function compareValues(left: number | string, right: number | string): number {
  const [leftNumber, rightNumber] = [Number(left), Number(right)];
  const textOrder = Number(Number.isNaN(leftNumber)) - Number(Number.isNaN(rightNumber));
  if (textOrder) return textOrder;
  if (Number.isNaN(leftNumber)) return collator.compare(String(left), String(right));
  return leftNumber === rightNumber ? 0 : leftNumber - rightNumber;
}

export function formatColumn({ kind, getValue }: Column, rows: RunRow[]): string[] {
  if (kind === "name") return rows.map(formatName);
  if (kind === "started") return rows.map((row) => timeFormat.format(row.started * 1000));
  const values = rows.map(getValue);
  if (kind === "param") return values.map(formatParam);
  if (kind !== "best" && kind !== "last") return values.map(String);
  return formatNumbers(values.map(Number)).map((text, index) => (values[index] === "" ? "" : text));
}

/** Rounds a float with many digits, such as a search's sample. The cell's tooltip has them all. */
export function formatParam(value: number | string): string {
  const isLongFloat = /^-?\d+\.\d{12,}(e[+-]\d+)?$/.test(String(value));
  return isLongFloat ? formatValue(Number(value), "", 5) : String(value);
}

function formatName({ number, name, isBest, members }: RunRow): string {
  if (members) return `${name} (${members.length} ${members.length > 1 ? "trials" : "trial"})`;
  return isBest === undefined ? `#${number} ${name}` : `${name}${isBest ? " ★" : ""}`;
}
