/** Finds the point under the pointer, and reads every line there. */

import { formatValue } from "./format";
import { Flag, hasFlag, readNumber } from "./frames";
import type { Scale } from "./scales";
import type { Trace } from "./traces";

const SNAP_PIXELS = 6;
const MIN_SPIKE_PIXELS = 20;

/** One point of a trace. */
export interface Reading {
  trace: Trace;
  index: number;
}

/** The pointer and the plotting area, in CSS pixels. */
export interface Pointer {
  x: number;
  y: number;
  width: number;
  height: number;
}

export function readX({ trace, index }: Reading): number {
  return readNumber(trace.x, index);
}

/** Returns the smoothed value where there is one. */
export function readValue({ trace, index }: Reading): number {
  const smoothed = readNumber(trace.smoothed ?? undefined, index);
  return Number.isNaN(smoothed) ? readNumber(trace.points.values, index) : smoothed;
}

export function formatReading(reading: Reading, unit: string, digitCount: number): string {
  const value = readValue(reading);
  if (!Number.isNaN(value)) return formatValue(value, unit, digitCount);
  if (hasFlag(reading.trace.points, reading.index, Flag.positiveInfinity)) return "inf";
  return hasFlag(reading.trace.points, reading.index, Flag.negativeInfinity) ? "-inf" : "nan";
}

/** Of equally near points it takes the last, which is that of the latest segment. */
function findNearestPoint(trace: Trace, x: number, anchorsOnly: boolean): Reading {
  let [nearestIndex, minDistance] = [0, Infinity];
  for (let index = 0; index < trace.x.length; index++) {
    const distance = Math.abs(readNumber(trace.x, index) - x);
    if (distance <= minDistance && (!anchorsOnly || hasFlag(trace.points, index, Flag.anchor))) {
      [nearestIndex, minDistance] = [index, distance];
    }
  }
  return { trace, index: nearestIndex };
}

/** Reads each trace at `x` or, if it has no point there, at its nearest anchor. */
export function readTraces(traces: Trace[], x: number): Reading[] {
  return traces.map((trace) => {
    const nearest = findNearestPoint(trace, x, false);
    return readX(nearest) === x ? nearest : findNearestPoint(trace, x, true);
  });
}

export class PointPicker {
  constructor(
    private readonly pointer: Pointer,
    private readonly xScale: Scale,
    private readonly yScale: Scale,
  ) {}

  /** Returns a spike under the pointer, or else an anchor that as many lines as possible share. */
  pickPoint(traces: Trace[]): Reading | undefined {
    const x = this.xScale.toValue(this.pointer.x / this.pointer.width);
    const anchors = traces
      .map((trace) => findNearestPoint(trace, x, true))
      .sort((first, second) => this.#measureX(first) - this.#measureX(second));
    // The farthest belongs to the coarsest line, whose anchors the finer lines have too.
    const anchor = anchors.findLast((item) => this.#measureX(item) <= SNAP_PIXELS) ?? anchors[0];
    const isNearAnchor = anchors.some((item) => this.#measureY(readValue(item)) < MIN_SPIKE_PIXELS);
    return (!isNearAnchor && this.#findSpike(traces)) || anchor;
  }

  findNearestReading(readings: Reading[]): Reading | undefined {
    const measureDistance = (reading: Reading) =>
      Math.hypot(this.#measureX(reading), this.#measureY(readValue(reading)));
    return readings.toSorted(
      (first, second) => measureDistance(first) - measureDistance(second),
    )[0];
  }

  #findSpike(traces: Trace[]): Reading | undefined {
    let [spike, minDistance]: [Reading | undefined, number] = [undefined, 2 * SNAP_PIXELS];
    for (const trace of traces) {
      for (let index = 0; index < trace.x.length; index++) {
        const xDistance = this.#measureX({ trace, index });
        if (xDistance > SNAP_PIXELS) continue;
        const distance = xDistance + this.#measureY(readNumber(trace.points.values, index));
        if (distance < minDistance) [spike, minDistance] = [{ trace, index }, distance];
      }
    }
    return spike;
  }

  #measureX(reading: Reading): number {
    return Math.abs(this.xScale.toFraction(readX(reading)) * this.pointer.width - this.pointer.x);
  }

  /** A value without a coordinate counts as at the top edge, where most markers are. */
  #measureY(value: number): number {
    const fraction = this.yScale.toFraction(value);
    const y = Number.isFinite(fraction) ? (1 - fraction) * this.pointer.height : 0;
    return Math.abs(y - this.pointer.y);
  }
}
