/** A uPlot that follows its element's size, under an overlay for the cursor. */

import uPlot from "uplot";
import { createElement } from "../dom";
import type { Axis, Range } from "./frames";
import { Painter } from "./painter";
import type { Pointer } from "./readings";
import { Scale, type Tick } from "./scales";
import type { Trace } from "./traces";

const MIN_DRAG_PIXELS = 4;
const X_TICK_PIXELS = 62;
const Y_TICK_PIXELS = 30;

export interface Scene {
  traces: Trace[];
  axis: Axis;
  unit: string;
  xScale: Scale;
  yScale: Scale;
}

interface PlotHandlers {
  /** Null resets the zoom. */
  onZoom(range: Range | null): void;
  onPointer(event: PointerEvent | null): void;
  onDraw(): void;
}

export class Plot {
  readonly element = createElement("div", "nbdist-plot");
  readonly #overlay = createElement("canvas", "nbdist-overlay");
  readonly #resizeObserver: ResizeObserver;
  #chart: uPlot | undefined;
  #ticks: [x: Tick[], y: Tick[]] = [[], []];
  #textColor = "";
  scene: Scene = {
    traces: [],
    axis: "step",
    unit: "",
    xScale: new Scale(null, 0),
    yScale: new Scale(null, 0),
  };

  constructor(private readonly handlers: PlotHandlers) {
    // An element that is not displayed has no size, so it costs nothing until it is.
    this.#resizeObserver = new ResizeObserver(([entry]) => {
      const { width = 0, height = 0 } = entry?.contentRect ?? {};
      if (!width) return;
      this.#chart ??= this.#createChart(width, height);
      this.#chart.setSize({ width, height });
      this.applyTheme();
      this.redraw();
    });
    this.#resizeObserver.observe(this.element);
  }

  redraw(): void {
    if (!this.#chart) return;
    const { xScale, yScale, axis, unit } = this.scene;
    const { width, height } = this.#chart;
    this.#ticks = [
      xScale.createAxisTicks(Math.max(2, (width - 50) / X_TICK_PIXELS), axis),
      yScale.createValueTicks((height - 30) / Y_TICK_PIXELS, unit),
    ];
    this.#chart.redraw(false, true);
  }

  /** Erases the overlay. Without `draw` it is hidden, so that the browser need not blend it. */
  drawOverlay(draw: ((painter: Painter) => void) | null): void {
    const context = this.#overlay.getContext("2d");
    if (this.#overlay.hidden !== !draw) this.#overlay.hidden = !draw;
    if (!draw || !context || !this.#chart) return;
    const { width, height } = this.#chart.ctx.canvas;
    if (this.#overlay.width !== width || this.#overlay.height !== height) {
      Object.assign(this.#overlay, { width, height });
    }
    context.clearRect(0, 0, width, height);
    draw(new Painter(context, this.#chart.bbox, this.scene.xScale, this.scene.yScale));
  }

  locatePointer({ clientX, clientY }: PointerEvent): Pointer {
    const { left, top, width, height } = (
      this.#chart?.over ?? this.element
    ).getBoundingClientRect();
    return { x: clientX - left, y: clientY - top, width, height };
  }

  destroy(): void {
    this.#resizeObserver.disconnect();
    this.#chart?.destroy();
  }

  applyTheme(): void {
    const { color } = getComputedStyle(this.element);
    if (color === this.#textColor) return;
    this.#textColor = color;
    this.redraw();
  }

  /** uPlot's scales are fractions, since its own ticks fail for very large and small values. */
  #createChart(width: number, height: number): uPlot {
    const createAxis = (index: 0 | 1): uPlot.Axis => ({
      font: `11px ${getComputedStyle(this.element).fontFamily}`,
      stroke: () => this.#textColor,
      grid: { stroke: "#8883", width: 1 },
      ticks: { show: false },
      splits: () => this.#ticks[index].map(({ fraction }) => fraction),
      values: () => this.#ticks[index].map(({ text }) => text),
    });
    const measureLabels = () =>
      Math.max(38, ...this.#ticks[1].map(({ text }) => 10 + 6.4 * text.length));
    const scale: uPlot.Scale = { time: false, auto: false, range: [0, 1] };
    const options: uPlot.Options = {
      width,
      height,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      scales: { x: scale, y: scale },
      series: [{}, {}],
      axes: [
        { ...createAxis(0), size: 24 },
        { ...createAxis(1), size: measureLabels },
      ],
      cursor: {
        x: false,
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: MIN_DRAG_PIXELS },
        bind: { dblclick: () => null },
      },
      hooks: {
        draw: [(chart) => this.#drawScene(chart)],
        setSelect: [(chart) => this.#zoomToSelection(chart)],
      },
    };
    const chart = new uPlot(options, [[], []], this.element);
    chart.over.after(this.#overlay);
    chart.over.ondblclick = () => this.handlers.onZoom(null);
    chart.over.onpointermove = (event) => this.handlers.onPointer(event);
    chart.over.onpointerleave = () => this.handlers.onPointer(null);
    return chart;
  }

  #drawScene(chart: uPlot): void {
    const { traces, xScale, yScale } = this.scene;
    new Painter(chart.ctx, chart.bbox, xScale, yScale).drawTraces(traces);
    this.handlers.onDraw();
  }

  #zoomToSelection(chart: uPlot): void {
    const { left, width } = chart.select;
    chart.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    const toValue = (pixels: number) => this.scene.xScale.toValue(chart.posToVal(pixels, "x"));
    if (width >= MIN_DRAG_PIXELS) this.handlers.onZoom([toValue(left), toValue(left + width)]);
  }
}
