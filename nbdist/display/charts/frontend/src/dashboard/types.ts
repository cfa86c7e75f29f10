/** The messages of `dashboard/updates.py`. */

import type { MediaUpdate } from "../media/types";
import type { FrameHeader, View } from "../panels/frames";
import type { Direction, TableUpdate } from "../table/types";

/** `label` and `color` are those of the run's line, which it may share with its group. */
export interface SelectedRun {
  id: string;
  label: string;
  color: string;
}

/** A control is absent if its choices are. */
export interface Choices {
  selection: SelectedRun[];
  metrics?: { options: string[]; value: string[] };
  ranks?: { options: number[]; value: number[] };
  /** `value` is null if the runs are not grouped. */
  groupBy?: { options: string[]; value: string[] | null };
  view?: View;
}

export interface Charts {
  header: FrameHeader;
  message: string;
  activityHtml: string;
}

/** A part that is absent has not changed. */
export interface DashboardUpdate {
  choices?: Choices;
  table?: TableUpdate;
  charts?: Charts;
  media?: MediaUpdate | null;
}

/** What the user has changed. */
export interface Change {
  runs?: string[];
  metrics?: string[];
  ranks?: number[];
  /** True stands for the default parameters, and false for no groups. */
  groupBy?: string[] | boolean;
  best?: Record<string, Direction>;
  view?: View;
}
