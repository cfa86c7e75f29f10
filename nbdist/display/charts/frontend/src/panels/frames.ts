/** Decodes the frames of data/frames.py. */

export type Axis = "step" | "time";
export type Range = readonly [min: number, max: number];

export interface Zoom {
  axis: Axis;
  min: number;
  max: number;
}

export interface View {
  /** The window in points. 1 is no smoothing. */
  smoothing: number;
  logScale: boolean;
  axis: Axis;
}

/** As in data/lines.py. */
export const Flag = {
  nan: 1,
  positiveInfinity: 2,
  negativeInfinity: 4,
  segmentStart: 8,
  anchor: 16,
} as const;

interface LineHeader {
  label: string;
  color: string;
  latest: string;
  pointCount: number;
  smoothedCount: number;
  hasBand: boolean;
}

export interface FrameHeader {
  kind: "overview" | "detail" | "tail";
  zoom: Zoom | null;
  windows: number[];
  panels: { title: string; unit: string; isSystem: boolean; lines: LineHeader[] }[];
}

export interface Points {
  step: Float64Array;
  time: Float64Array;
  flags: Float64Array;
  values: Float64Array;
  /** The minima and maxima of a mean. Otherwise empty. */
  band: Float64Array[];
  /** By window, a value for each anchor. A tail's anchors have none until the next overview. */
  smoothed: Map<number, Float64Array>;
}

export interface Line {
  label: string;
  color: string;
  latest: string;
  points: Points;
}

export interface PanelData {
  key: string;
  title: string;
  unit: string;
  isSystem: boolean;
  lines: Line[];
}

export function decodeFrame(header: FrameHeader, data: DataView): PanelData[] {
  // A copy, since a Float64Array must be aligned and a message's buffer need not be.
  const numbers = new Float64Array(
    data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength),
  );
  let offset = 0;
  const readColumn = (length: number) => {
    offset += length;
    return numbers.subarray(offset - length, offset);
  };
  const readLine = ({ pointCount, smoothedCount, hasBand, ...line }: LineHeader): Line => ({
    ...line,
    points: {
      step: readColumn(pointCount),
      time: readColumn(pointCount),
      flags: readColumn(pointCount),
      values: readColumn(pointCount),
      band: hasBand ? [readColumn(pointCount), readColumn(pointCount)] : [],
      smoothed: new Map(header.windows.map((window) => [window, readColumn(smoothedCount)])),
    },
  });
  return header.panels.map((panel) => ({
    ...panel,
    key: `${panel.isSystem} ${panel.title}`,
    lines: panel.lines.map(readLine),
  }));
}

/** A tail begins with the last point that was sent before it, which is skipped. */
export function appendTail(points: Points, tail: Points): Points {
  const joinColumns = (column: Float64Array, added: Float64Array = new Float64Array(1)) => {
    const joined = new Float64Array(column.length + added.length - 1);
    joined.set(column);
    joined.set(added.subarray(1), column.length);
    return joined;
  };
  return {
    step: joinColumns(points.step, tail.step),
    time: joinColumns(points.time, tail.time),
    flags: joinColumns(points.flags, tail.flags),
    values: joinColumns(points.values, tail.values),
    band: points.band.map((column, index) => joinColumns(column, tail.band[index])),
    smoothed: points.smoothed,
  };
}

/** An index outside `column` gives NaN, like a missing value. */
export function readNumber(column: Float64Array | undefined, index: number): number {
  return column?.[index] ?? NaN;
}

export function hasFlag(points: Points, index: number, flag: number): boolean {
  return (readNumber(points.flags, index) & flag) !== 0;
}
