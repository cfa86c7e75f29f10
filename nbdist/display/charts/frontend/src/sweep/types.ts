/** The messages of `sweep/updates.py`. */

import type { FrameHeader } from "../panels/frames";
import type { RunRow, TableUpdate } from "../table/types";

export interface TrialRow extends RunRow {
  color: string;
}

/** As in `data/scatter.py`. */
export interface ScatterAxis {
  title: string;
  values: (number | null)[];
  isLog: boolean;
  categories: string[] | null;
}

export interface ScatterSpec {
  numbers: number[];
  kinds: string[];
  result: ScatterAxis;
  params: ScatterAxis[];
}

/** Unless it is a snapshot, it has only the rows and lines that differ from the latest snapshot. */
export interface SweepUpdate {
  table: TableUpdate & { rows: TrialRow[] };
  header: FrameHeader;
  drawnNumbers: number[];
  scatter: ScatterSpec;
}

export interface Message {
  json: string;
  data: DataView;
}
