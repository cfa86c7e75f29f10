/** One metric: its title, plot and legend. */

import { createElement, setText } from "../dom";
import { formatDuration, formatStep } from "./format";
import {
  type Axis,
  appendTail,
  type Line,
  type PanelData,
  type Points,
  type Range,
  readNumber,
  type View,
  type Zoom,
} from "./frames";
import { Legend, type LegendHandlers } from "./legend";
import { Plot } from "./plot";
import { formatReading, PointPicker, type Reading, readTraces, readValue, readX } from "./readings";
import { Scale } from "./scales";
import type { TooltipContent } from "./tooltip";
import { createTrace, findColumnRange, findValueRange } from "./traces";

const MAX_DOTTED_LINES = 12;

/** The hovered point's coordinates, at which all panels are read. */
type Cursor = Record<Axis, number>;

/** What all panels share. */
export interface GridState {
  view: View;
  zoom: Zoom | null;
  hiddenLabels: ReadonlySet<string>;
  highlightedLabel: string | null;
  cursor: Cursor | null;
  hoveredPanel: Panel | null;
  /** The line nearest to the pointer. */
  nearestLabel: string | null;
}

export interface PanelHandlers extends LegendHandlers {
  setZoom(zoom: Zoom | null): void;
  getZoomRange(axis: Axis): Range | null;
  movePointer(panel: Panel, event: PointerEvent | null): void;
}

export class Panel {
  readonly element = createElement("section", "nbdist-panel");
  readonly #position = createElement("span");
  readonly #plot: Plot;
  readonly #legend: Legend;
  readonly #visibilityObserver: IntersectionObserver;
  #detail: { zoom: Zoom; pointsByLabel: Map<string, Points> } | undefined;
  #isVisible = true;
  #isStale = false;

  constructor(
    public data: PanelData,
    private readonly state: GridState,
    private readonly handlers: PanelHandlers,
  ) {
    this.#legend = new Legend(handlers);
    this.#plot = new Plot({
      onZoom: (range) =>
        handlers.setZoom(range && { axis: this.#axis, min: range[0], max: range[1] }),
      onPointer: (event) => handlers.movePointer(this, event),
      onDraw: () => this.#dispatchDrawEvent(),
    });
    const header = createElement("header");
    const title = createElement("span", "nbdist-panel-title", data.title);
    title.title = this.element.dataset.title = data.title;
    header.append(title, this.#position);
    this.element.append(header, this.#plot.element, this.#legend.element);
    this.#visibilityObserver = new IntersectionObserver((entries) => {
      this.#isVisible = entries.at(-1)?.isIntersecting ?? true;
      if (this.#isStale) this.render();
    });
    this.#visibilityObserver.observe(this.element);
  }

  get #axis(): Axis {
    return this.data.isSystem ? "time" : this.state.view.axis;
  }

  appendTails(tails: Line[]): void {
    for (const tail of tails) {
      const line = this.data.lines.find(({ label }) => label === tail.label);
      if (line) Object.assign(line, tail, { points: appendTail(line.points, tail.points) });
    }
  }

  setDetail(zoom: Zoom, lines: Line[]): void {
    this.#detail = { zoom, pointsByLabel: new Map(lines.map((line) => [line.label, line.points])) };
  }

  /** Returns the detail if it covers the zoom, and otherwise the overview. */
  getPoints(line: Line): Points {
    const [zoom, covered] = [this.state.zoom, this.#detail?.zoom];
    const isCovered =
      zoom && zoom.axis === covered?.axis && covered.min <= zoom.min && zoom.max <= covered.max;
    return (isCovered && this.#detail?.pointsByLabel.get(line.label)) || line.points;
  }

  /** A panel that is scrolled out of view is drawn when it returns. */
  render(): void {
    const { view, hiddenLabels } = this.state;
    const { lines, unit } = this.data;
    this.#legend.setLines(lines, hiddenLabels);
    this.#isStale = !this.#isVisible;
    if (this.#isStale) return;
    const axis = this.#axis;
    const { smoothing, logScale } = this.data.isSystem ? { smoothing: 1, logScale: false } : view;
    const traces = lines
      .filter(({ label }) => !hiddenLabels.has(label))
      .map((line) => createTrace(line, this.getPoints(line), axis, smoothing))
      .filter(({ x }) => x.length);
    const zoomRange = this.handlers.getZoomRange(axis);
    const xRange = zoomRange ?? findColumnRange(traces.map(({ x }) => x));
    const xScale = new Scale(xRange, zoomRange ? 0 : 0.012);
    const yRange = xRange && findValueRange(traces, xRange, logScale);
    const yScale = new Scale(yRange && unit === "%" ? [0, yRange[1] || 1] : yRange, 0.07, logScale);
    this.#plot.scene = { traces, axis, unit, xScale, yScale };
    this.#plot.redraw();
    this.renderCursor();
  }

  /** Shows the values at the cursor in the legend, or the latest ones if there is no cursor. */
  renderCursor(): void {
    this.#isStale ||= !this.#isVisible;
    if (this.#isStale) return;
    const { cursor, highlightedLabel, nearestLabel } = this.state;
    const { traces, yScale, unit } = this.#plot.scene;
    const readings = cursor ? readTraces(traces, cursor[this.#axis]) : [];
    const formatEntry = (reading: Reading) =>
      [reading.trace.line.label, formatReading(reading, unit, yScale.countDigits())] as const;
    const hasManyLines = traces.length > MAX_DOTTED_LINES;
    // A long legend is slow to lay out, so it leaves the hovered panel's values to the tooltip.
    const listed = hasManyLines && this.state.hoveredPanel === this ? [] : readings;
    if (cursor) this.#legend.showValues(new Map(listed.map(formatEntry)));
    else this.#legend.showLatestValues(this.data.lines);
    setText(this.#position, this.#describePosition(readings));

    const label = highlightedLabel ?? (hasManyLines ? nearestLabel : null);
    const emphasized = traces.filter(({ line }) => line.label === label && traces.length > 1);
    this.#plot.element.classList.toggle("nbdist-dimmed", emphasized.length > 0);
    if (!cursor && !emphasized.length) {
      this.#plot.drawOverlay(null);
      return;
    }
    this.#plot.drawOverlay((painter) => {
      painter.drawTraces(emphasized);
      if (cursor) painter.drawCursor(cursor[this.#axis], "#888a");
      for (const reading of readings) {
        if (hasManyLines && !emphasized.includes(reading.trace)) continue;
        painter.drawDot(readX(reading), readValue(reading), reading.trace.line.color);
      }
    });
  }

  readPointer(event: PointerEvent): { cursor: Cursor; content: TooltipContent } | undefined {
    const { traces, xScale, yScale, unit } = this.#plot.scene;
    const picker = new PointPicker(this.#plot.locatePointer(event), xScale, yScale);
    const picked = picker.pickPoint(traces);
    if (!picked) return undefined;
    const readings = readTraces(traces, readX(picked));
    const nearest = picker.findNearestReading(readings) ?? picked;
    const time = readNumber(picked.trace.points.time, picked.index);
    const step = this.data.isSystem ? null : readNumber(picked.trace.points.step, picked.index);
    const heading = `${step === null ? "" : `step ${formatStep(step)} · `}${formatDuration(time, 3)}`;
    const content = { heading, step, readings, nearest, unit, digitCount: yScale.countDigits() };
    return { cursor: { step: step ?? NaN, time }, content };
  }

  applyTheme(): void {
    this.#plot.applyTheme();
  }

  destroy(): void {
    this.#visibilityObserver.disconnect();
    this.#plot.destroy();
    this.element.remove();
  }

  /** Names the axis, or where the legend's values lie, since a line may lack the cursor's step. */
  #describePosition(readings: Reading[]): string {
    const range = findColumnRange([Float64Array.from(readings, readX)]);
    if (!range) return this.#axis;
    const isTime = this.#axis === "time";
    const texts = new Set(range.map((x) => (isTime ? formatDuration(x, 1) : formatStep(x))));
    return `${isTime ? "" : "step "}${[...texts].join(" to ")}`;
  }

  /** For tests and benchmarks, which cannot read a canvas. */
  #dispatchDrawEvent(): void {
    const { traces, xScale } = this.#plot.scene;
    Object.assign(this.element.dataset, {
      lastStep: findColumnRange(traces.map(({ points }) => points.step))?.[1] ?? "",
      lineCount: traces.length,
      pointCount: traces.reduce((count, { x }) => count + x.length, 0),
      xMin: xScale.min,
      xMax: xScale.max,
    });
    this.element.dispatchEvent(new Event("nbdist-draw", { bubbles: true }));
  }
}
