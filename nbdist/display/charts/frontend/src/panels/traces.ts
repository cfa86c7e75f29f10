/** A line as the current view shows it, and the ranges that fit it. */

import {
  type Axis,
  Flag,
  hasFlag,
  type Line,
  type Points,
  type Range,
  readNumber,
  type Zoom,
} from "./frames";

export interface Trace {
  line: Line;
  points: Points;
  x: Float64Array;
  /** By point, and NaN except at anchors. Null without smoothing. */
  smoothed: Float64Array | null;
}

export function createTrace(line: Line, points: Points, axis: Axis, smoothing: number): Trace {
  const averages = points.smoothed.get(smoothing);
  let anchorCount = 0;
  const smoothed =
    averages &&
    points.flags.map((flags) => (flags & Flag.anchor ? readNumber(averages, anchorCount++) : NaN));
  return { line, points, x: points[axis], smoothed: smoothed ?? null };
}

/** Whether a point is in `range`, or a line leads from it into or across `range`. */
function isVisible(points: Points, x: Float64Array, index: number, [min, max]: Range): boolean {
  const value = readNumber(x, index);
  if (value < min) {
    return readNumber(x, index + 1) > min && !hasFlag(points, index + 1, Flag.segmentStart);
  }
  return (
    value <= max || (readNumber(x, index - 1) < max && !hasFlag(points, index, Flag.segmentStart))
  );
}

/** Accumulates the least and greatest of some numbers, ignoring NaN. */
class Extent {
  min = Infinity;
  max = -Infinity;

  addValue(value: number): void {
    if (value < this.min) this.min = value;
    if (value > this.max) this.max = value;
  }

  getRange(): Range | null {
    return this.min <= this.max ? [this.min, this.max] : null;
  }
}

export function findColumnRange(columns: Float64Array[]): Range | null {
  const extent = new Extent();
  for (const column of columns) for (const value of column) extent.addValue(value);
  return extent.getRange();
}

/** Returns the range on `axis` that the lines cover within `zoom`, which is on the other axis. */
export function convertZoom(zoom: Zoom, axis: Axis, allPoints: Points[]): Range | null {
  const extent = new Extent();
  for (const points of allPoints) {
    const [source, target] = [points[zoom.axis], points[axis]];
    source.forEach((x, index) => {
      const [value, nextX] = [readNumber(target, index), readNumber(source, index + 1)];
      if (zoom.min <= x && x <= zoom.max) extent.addValue(value);
      const slope = (readNumber(target, index + 1) - value) / (nextX - x);
      if (x < zoom.min && zoom.min < nextX) extent.addValue(value + slope * (zoom.min - x));
      if (x < zoom.max && zoom.max < nextX) extent.addValue(value + slope * (zoom.max - x));
    });
  }
  return extent.getRange();
}

export function findValueRange(traces: Trace[], xRange: Range, logScale: boolean): Range | null {
  const extent = new Extent();
  for (const { points, x, smoothed } of traces) {
    for (const column of [points.values, ...points.band, ...(smoothed ? [smoothed] : [])]) {
      for (let index = 0; index < column.length; index++) {
        const value = readNumber(column, index);
        if ((!logScale || value > 0) && isVisible(points, x, index, xRange)) extent.addValue(value);
      }
    }
  }
  return extent.getRange();
}
