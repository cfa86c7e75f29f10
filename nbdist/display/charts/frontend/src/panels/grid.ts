/** Panels that share a toolbar, a zoom and a cursor. It knows nothing of where frames come from. */

import uplotCss from "uplot/dist/uPlot.min.css";
import { createElement, installStyle } from "../dom";
import themeCss from "../theme.css";
import {
  type Axis,
  decodeFrame,
  type FrameHeader,
  type PanelData,
  type Range,
  type View,
  type Zoom,
} from "./frames";
import { type GridState, Panel, type PanelHandlers } from "./panel";
import panelsCss from "./panels.css";
import { Toolbar } from "./toolbar";
import { Tooltip } from "./tooltip";
import { convertZoom } from "./traces";

const MIN_ZOOM_WIDTH = { step: 2, time: 1e-5 };

/** What the user has chosen. */
export type GridSettings = Pick<GridState, "view" | "zoom" | "hiddenLabels">;

interface GridOptions {
  /** The initial settings, such as those of a grid that this one replaces. */
  settings?: GridSettings;
  /** Asks for the detail frame of `zoom`, which may come late or never. One is asked at a time. */
  requestDetail?(zoom: Zoom): void;
  /** Called when the user changes the view, but not for `setView`. */
  onViewChange?(view: View): void;
}

export class PanelGrid {
  readonly #element = createElement("div", "nbdist-charts");
  readonly #metricPanels = createElement("div", "nbdist-panels");
  readonly #systemPanels = createElement("div", "nbdist-panels");
  readonly #systemSection = createElement("details", "nbdist-system");
  readonly #tooltip = new Tooltip();
  readonly #toolbar: Toolbar;
  readonly #state: GridState = {
    view: { smoothing: 1, logScale: false, axis: "step" },
    zoom: null,
    hiddenLabels: new Set(),
    highlightedLabel: null,
    cursor: null,
    hoveredPanel: null,
    nearestLabel: null,
  };
  readonly #panelHandlers: PanelHandlers = {
    setZoom: (zoom) => this.#setZoom(zoom),
    getZoomRange: (axis) => this.#getZoomRange(axis),
    highlightLine: (label) => this.highlightLine(label),
    toggleLine: (label) =>
      this.setHiddenLabels(new Set([label]).symmetricDifference(this.#state.hiddenLabels)),
    movePointer: (panel, event) => {
      this.#pointer = event && { panel, event };
      this.#renderHover();
    },
  };
  readonly #applyTheme = () => {
    for (const panel of this.#panels.values()) panel.applyTheme();
  };
  /** JupyterLab names its theme in an attribute of the body. A canvas does not follow CSS. */
  readonly #themeObserver = new MutationObserver(this.#applyTheme);
  readonly #colorScheme = matchMedia("(prefers-color-scheme: dark)");
  #panels = new Map<string, Panel>();
  #windows: number[] = [];
  #pointer: { panel: Panel; event: PointerEvent } | null = null;
  #requestedZoom: Zoom | null = null;
  #isDetailStale = false;

  constructor(
    parent: HTMLElement,
    private readonly options: GridOptions = {},
  ) {
    installStyle("panels", uplotCss + themeCss + panelsCss);
    Object.assign(this.#state, options.settings);
    const changeView = (change: Partial<View>) => {
      this.setView(change);
      options.onViewChange?.(this.view);
    };
    this.#toolbar = new Toolbar(changeView, () => this.#setZoom(null));
    this.#systemSection.append(createElement("summary", "", "System"), this.#systemPanels);
    this.#element.append(this.#toolbar.element, this.#metricPanels, this.#systemSection);
    this.#element.append(this.#tooltip.element);
    this.#setPanels([]);
    parent.append(this.#element);
    this.#themeObserver.observe(document.body, { attributes: true });
    this.#colorScheme.addEventListener("change", this.#applyTheme);
  }

  get view(): View {
    return this.#state.view;
  }

  get settings(): GridSettings {
    const { view, zoom, hiddenLabels } = this.#state;
    return { view, zoom, hiddenLabels };
  }

  setView(change: Partial<View>): void {
    this.#state.view = { ...this.view, ...change };
    this.#renderGrid();
  }

  setHiddenLabels(labels: Iterable<string>): void {
    this.#state.hiddenLabels = new Set(labels);
    this.#renderGrid();
  }

  highlightLine(label: string | null): void {
    this.#state.highlightedLabel = label;
    for (const panel of this.#panels.values()) panel.renderCursor();
  }

  applyFrame(header: FrameHeader, data: DataView): void {
    const panels = decodeFrame(header, data);
    if (header.kind === "tail") {
      for (const { key, lines } of panels) {
        this.#panels.get(key)?.appendTails(lines);
        this.#panels.get(key)?.render();
      }
      if (this.#pointer) this.#renderHover();
      return;
    }
    if (header.kind === "overview") {
      this.showOverview(panels, header.windows);
      return;
    }
    if (header.zoom && areZoomsEqual(header.zoom, this.#requestedZoom)) {
      // Any other detail was requested by another view of the same widget.
      this.#requestedZoom = null;
      for (const { key, lines } of panels) this.#panels.get(key)?.setDetail(header.zoom, lines);
    }
    this.#requestDetail();
    this.#renderGrid();
  }

  showOverview(panels: PanelData[], windows: number[]): void {
    this.#windows = windows;
    this.#isDetailStale = true;
    this.#setPanels(panels);
    this.#requestDetail();
    this.#renderGrid();
  }

  destroy(): void {
    this.#themeObserver.disconnect();
    this.#colorScheme.removeEventListener("change", this.#applyTheme);
    this.#setPanels([]);
    this.#element.remove();
  }

  #setPanels(allData: PanelData[]): void {
    const previous = this.#panels;
    this.#panels = new Map();
    for (const data of allData) {
      const panel = previous.get(data.key) ?? new Panel(data, this.#state, this.#panelHandlers);
      panel.data = data;
      this.#panels.set(data.key, panel);
    }
    for (const [key, panel] of previous) {
      if (this.#panels.has(key)) continue;
      if (this.#pointer?.panel === panel) this.#pointer = null;
      panel.destroy();
    }
    for (const container of [this.#metricPanels, this.#systemPanels]) {
      const elements = [...this.#panels.values()]
        .filter(({ data }) => data.isSystem === (container === this.#systemPanels))
        .map(({ element }) => element);
      // Moving an element would end a drag in it.
      elements.forEach((element, index) => {
        const currentChild = container.children.item(index);
        if (currentChild !== element) container.insertBefore(element, currentChild);
      });
    }
    this.#systemSection.hidden = !this.#systemPanels.childElementCount;
    this.#toolbar.element.hidden = !this.#metricPanels.childElementCount;
  }

  #setZoom(zoom: Zoom | null): void {
    const padding = zoom ? Math.max(0, MIN_ZOOM_WIDTH[zoom.axis] - (zoom.max - zoom.min)) / 2 : 0;
    this.#state.zoom = zoom && { ...zoom, min: zoom.min - padding, max: zoom.max + padding };
    this.#isDetailStale = true;
    this.#requestDetail();
    this.#renderGrid();
  }

  #requestDetail(): void {
    const { zoom } = this.#state;
    if (!zoom || !this.#isDetailStale || this.#requestedZoom) return;
    this.#isDetailStale = false;
    this.#requestedZoom = zoom;
    this.options.requestDetail?.(zoom);
  }

  #getZoomRange(axis: Axis): Range | null {
    const { zoom } = this.#state;
    if (!zoom) return null;
    return zoom.axis === axis ? [zoom.min, zoom.max] : this.#convertZoom(zoom, axis);
  }

  /** The metrics' points relate steps to times. */
  #convertZoom(zoom: Zoom, axis: Axis): Range | null {
    const allPoints = [...this.#panels.values()]
      .filter(({ data }) => !data.isSystem)
      .flatMap((panel) => panel.data.lines.map((line) => panel.getPoints(line)));
    return convertZoom(zoom, axis, allPoints);
  }

  #renderGrid(): void {
    this.#toolbar.showState(this.view, this.#windows, this.#state.zoom !== null);
    for (const panel of this.#panels.values()) panel.render();
    if (this.#pointer || this.#state.cursor) this.#renderHover();
  }

  #renderHover(): void {
    const event = this.#pointer?.event;
    const hover = event && this.#pointer?.panel.readPointer(event);
    const cursor = hover?.cursor ?? null;
    if (cursor && Number.isNaN(cursor.step)) {
      const zoom: Zoom = { axis: "time", min: cursor.time, max: cursor.time };
      const untilCursor = { ...zoom, min: -Infinity };
      cursor.step =
        (this.#convertZoom(zoom, "step") ?? this.#convertZoom(untilCursor, "step"))?.[1] ?? 0;
    }
    this.#state.cursor = cursor;
    this.#state.hoveredPanel = this.#pointer?.panel ?? null;
    this.#state.nearestLabel = hover?.content.nearest.trace.line.label ?? null;
    for (const panel of this.#panels.values()) panel.renderCursor();
    if (hover) this.#tooltip.showContent(hover.content, event.clientX, event.clientY);
    else this.#tooltip.hide();
  }
}

function areZoomsEqual(first: Zoom, second: Zoom | null): boolean {
  return first.axis === second?.axis && first.min === second.min && first.max === second.max;
}
