/** The messages of `data/run_table.py`. */

export type Direction = "min" | "max";

/** JSON has no NaN and no infinity, so those are the strings that `Number` parses. */
type EncodedNumber = number | string;

export interface RunRow {
  id: string;
  number: number;
  name: string;
  status: string;
  started: number;
  sweep: { id: string; name: string } | null;
  /** Empty unless a trial has failed. Its first line is the error. */
  traceback: string;
  /** Only in a sweep's own table, whose names are unique without their numbers. */
  isBest?: boolean;
  /** Only in the row that heads a sweep's runs. */
  members?: RunRow[];
  /** By column. Empty if the run lacks the parameter. */
  params: string[];
  /** By column. Null if the run lacks the metric. */
  metrics: (Record<Direction | "last", EncodedNumber> | null)[];
}

export interface TableUpdate {
  params: string[];
  metrics: { name: string; direction: Direction }[];
  /** Those that are new or have changed. */
  rows: RunRow[];
  /** The ids of all rows, if that list has changed. */
  ids?: string[];
}
