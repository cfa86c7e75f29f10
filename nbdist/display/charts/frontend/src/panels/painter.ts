/** Draws traces on a canvas. uPlot's own series need sorted x, which segments do not have. */

import { Flag, hasFlag, readNumber } from "./frames";
import type { Scale } from "./scales";
import type { Trace } from "./traces";

const MIN_PIXELS_BETWEEN_DOTS = 12;
const MAX_THICK_LINE_COUNT = 16;
const MAX_THICK_VERTICAL_LENGTH = 12; // in heights of the plotting area

/** The plotting area, in canvas pixels. */
interface Box {
  left: number;
  top: number;
  width: number;
  height: number;
}

type Vertex = [x: number, y: number];

export class Painter {
  readonly #ratio = devicePixelRatio;

  constructor(
    private readonly context: CanvasRenderingContext2D,
    private readonly box: Box,
    private readonly xScale: Scale,
    private readonly yScale: Scale,
  ) {}

  drawTraces(traces: Trace[]): void {
    const { context, box } = this;
    const allowsThick = traces.length <= MAX_THICK_LINE_COUNT;
    context.save();
    context.beginPath();
    context.rect(box.left, box.top, box.width, box.height);
    context.clip();
    context.lineJoin = "bevel";
    for (const trace of traces) this.#drawBand(trace);
    for (const trace of traces) {
      context.globalAlpha = trace.smoothed
        ? 0.22 / Math.max(1, traces.length / 8)
        : traces.length > 1
          ? 0.8
          : 1;
      this.#drawLine(trace, trace.points.values, allowsThick && !trace.smoothed);
    }
    context.globalAlpha = 1;
    for (const trace of traces) {
      if (trace.smoothed) this.#drawLine(trace, trace.smoothed, allowsThick);
      this.#drawMarkers(trace);
    }
    context.restore();
  }

  drawCursor(x: number, color: string): void {
    if (x < this.xScale.min || x > this.xScale.max) return;
    this.context.fillStyle = color;
    this.context.fillRect(Math.round(this.#toPixelX(x)), this.box.top, 1, this.box.height);
  }

  drawDot(x: number, value: number, color: string): void {
    if (x < this.xScale.min || x > this.xScale.max) return;
    this.context.fillStyle = color;
    this.#fillCircle([this.#toPixelX(x), this.#toPixelY(value)], 3.5);
  }

  #toPixelX(x: number): number {
    return this.box.left + this.xScale.toFraction(x) * this.box.width;
  }

  #toPixelY(value: number): number {
    return this.box.top + (1 - this.yScale.toFraction(value)) * this.box.height;
  }

  #fillCircle([x, y]: Vertex, radius: number): void {
    this.context.beginPath();
    this.context.arc(x, y, radius * this.#ratio, 0, 2 * Math.PI);
    this.context.fill();
  }

  /** Splits `column` at segments and missing values. A smoothed one has values only at anchors. */
  #listPolylines(trace: Trace, column: Float64Array, minY = NaN): Vertex[][] {
    const polylines: Vertex[][] = [];
    let polyline: Vertex[] | null = null;
    for (let index = 0; index < column.length; index++) {
      if (hasFlag(trace.points, index, Flag.segmentStart)) polyline = null;
      if (column === trace.smoothed && !hasFlag(trace.points, index, Flag.anchor)) continue;
      const value = readNumber(column, index);
      const y = this.yScale.isLog && value <= 0 ? minY : this.#toPixelY(value);
      if (Number.isNaN(y)) {
        polyline = null;
        continue;
      }
      if (!polyline) {
        polyline = [];
        polylines.push(polyline);
      }
      polyline.push([this.#toPixelX(readNumber(trace.x, index)), y]);
    }
    return polylines;
  }

  #drawLine(trace: Trace, column: Float64Array, allowsThick: boolean): void {
    const { context, box } = this;
    const polylines = this.#listPolylines(trace, column);
    let [visibleCount, verticalLength] = [0, 0];
    context.beginPath();
    for (const polyline of polylines) {
      polyline.forEach(([x, y], index) => {
        if (index) context.lineTo(x, y);
        else context.moveTo(x, y);
        if (x < box.left || x > box.left + box.width) return;
        visibleCount++;
        verticalLength += Math.abs(y - (polyline[index - 1]?.[1] ?? y));
      });
    }
    const spacing = box.width / this.#ratio / visibleCount;
    // A line of one device pixel is rasterised many times as fast as a wider, jagged one.
    const isThick = allowsThick && verticalLength < MAX_THICK_VERTICAL_LENGTH * box.height;
    context.lineWidth = isThick ? 1.6 * this.#ratio : 1;
    context.strokeStyle = context.fillStyle = trace.line.color;
    context.stroke();
    for (const polyline of polylines) {
      const hasDots = polyline.length === 1 || spacing > MIN_PIXELS_BETWEEN_DOTS;
      if (hasDots) for (const vertex of polyline) this.#fillCircle(vertex, 2.2);
    }
    const lastVertex = polylines.at(-1)?.at(-1);
    if (lastVertex) this.#fillCircle(lastVertex, 2.6);
  }

  #drawBand(trace: Trace): void {
    const { context, box } = this;
    const [lower, upper] = trace.points.band.map((column) =>
      this.#listPolylines(trace, column, box.top + box.height),
    );
    context.globalAlpha = trace.smoothed ? 0.12 : 0.2;
    context.fillStyle = trace.line.color;
    lower?.forEach((polyline, index) => {
      context.beginPath();
      for (const [x, y] of [...polyline, ...(upper?.[index]?.reverse() ?? [])])
        context.lineTo(x, y);
      context.fill();
    });
  }

  /** Marks the points that have no y coordinate, at the top or bottom edge. */
  #drawMarkers({ points, x, line }: Trace): void {
    const { context, box } = this;
    const size = 3.5 * this.#ratio;
    const [top, bottom] = [box.top + 1.5 * size, box.top + box.height - 1.5 * size];
    const lowest = points.band[0] ?? points.values;
    context.strokeStyle = context.fillStyle = line.color;
    context.lineWidth = 1.5 * this.#ratio;
    const drawTriangle = (centerX: number, centerY: number, direction: number) => {
      context.beginPath();
      context.lineTo(centerX, centerY + direction * size);
      context.lineTo(centerX - size, centerY - direction * size);
      context.lineTo(centerX + size, centerY - direction * size);
      context.fill();
    };
    for (let index = 0; index < x.length; index++) {
      const centerX = this.#toPixelX(readNumber(x, index));
      const isBelow = this.yScale.isLog && readNumber(lowest, index) <= 0;
      if (isBelow || hasFlag(points, index, Flag.negativeInfinity))
        drawTriangle(centerX, bottom, 1);
      if (hasFlag(points, index, Flag.positiveInfinity)) drawTriangle(centerX, top, -1);
      if (hasFlag(points, index, Flag.nan)) {
        context.beginPath();
        for (const slope of [size, -size]) {
          context.moveTo(centerX - size, top - slope);
          context.lineTo(centerX + size, top + slope);
        }
        context.stroke();
      }
    }
  }
}
