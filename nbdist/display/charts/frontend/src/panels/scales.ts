/** Maps values to fractions of an axis, and chooses its ticks. */

import { formatDuration, formatStep, formatTick } from "./format";
import type { Axis, Range } from "./frames";

const CHARACTERS_PER_TICK = 7;
const DURATION_INTERVALS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

export interface Tick {
  fraction: number;
  text: string;
}

export class Scale {
  readonly min: number;
  readonly max: number;
  readonly isLog: boolean;
  readonly #isEmpty: boolean;

  /** `margin` is a fraction of `range`, which may be empty or a single value. */
  constructor(range: Range | null, margin: number, isLog = false) {
    const [low, high] = range ? (isLog ? range.map(Math.log10) : range) : [];
    const [min, max] = [low ?? 0, high ?? 1];
    const isFlat = max - min <= 1e-14 * Math.abs(max) + 1e-300;
    const padding = isFlat ? (!isLog && Math.abs(max) * 0.1) || 1 : (max - min) * margin;
    this.min = min - padding;
    this.max = max + padding;
    this.isLog = isLog;
    this.#isEmpty = !range;
  }

  /** Not finite for a value that has no coordinate. */
  toFraction(value: number): number {
    return ((this.isLog ? Math.log10(value) : value) - this.min) / (this.max - this.min);
  }

  toValue(fraction: number): number {
    const value = this.min + fraction * (this.max - this.min);
    return this.isLog ? 10 ** value : value;
  }

  /** Enough significant digits to tell apart values that are drawn apart. */
  countDigits(): number {
    const [low, high] = [this.toValue(0), this.toValue(1)];
    const extraCount = Math.floor(Math.log10(Math.max(high, -low) / (high - low)));
    return Math.min(15, 4 + Math.max(0, extraCount));
  }

  createValueTicks(maxCount: number, unit: string): Tick[] {
    const [low, high] = [this.toValue(0), this.toValue(1)];
    const decadeCount = this.isLog ? this.max - this.min : 0;
    let values = listMultiples(low, high, roundInterval((high - low) / maxCount));
    if (decadeCount >= 1) {
      const stride = Math.ceil(decadeCount / maxCount);
      const mantissas = decadeCount < 2 ? [1, 2, 5] : decadeCount < 3 ? [1, 3] : [1];
      values = listMultiples(this.min - 1, this.max, stride)
        .flatMap((exponent) => mantissas.map((mantissa) => Number(`${mantissa}e${exponent}`)))
        .filter((value) => low <= value && value <= high);
    }
    return this.#createTicks(values, (value) => formatTick(value, unit));
  }

  createAxisTicks(maxCount: number, axis: Axis): Tick[] {
    const minInterval = (this.max - this.min) / maxCount;
    if (axis === "step") {
      const isNarrow = this.max > 20 * (this.max - this.min);
      // The labels of a narrow range are whole numbers, which need more room.
      const labelLength = isNarrow ? formatStep(Math.ceil(this.max)).length : 0;
      const spacing = Math.max(1, labelLength / CHARACTERS_PER_TICK);
      const interval = roundInterval(Math.max(1, minInterval * spacing));
      const steps = listMultiples(this.min, this.max, interval);
      return this.#createTicks(steps, (step) =>
        isNarrow ? formatStep(step) : formatTick(step, ""),
      );
    }
    const interval =
      (minInterval > 10 && DURATION_INTERVALS.find((seconds) => seconds >= minInterval)) ||
      roundInterval(minInterval);
    const times = listMultiples(this.min, this.max, interval);
    return this.#createTicks(times, (seconds) => formatDuration(seconds, 6));
  }

  #createTicks(values: number[], format: (value: number) => string): Tick[] {
    if (this.#isEmpty) return [];
    return values.map((value) => ({ fraction: this.toFraction(value), text: format(value) }));
  }
}

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundInterval(interval: number): number {
  const power = 10 ** Math.floor(Math.log10(interval));
  return power * ([1, 2, 5].find((factor) => factor * power >= interval) ?? 10);
}

function listMultiples(min: number, max: number, interval: number): number[] {
  const first = Math.ceil(min / interval);
  const length = Math.floor(max / interval) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * interval).toPrecision(15)));
}
