/** The table of runs, the panels and the media viewer, for the widget and the exported page. */

import { createElement, installStyle } from "../dom";
import { MediaViewer, type RequestMedia } from "../media/viewer";
import type { Zoom } from "../panels/frames";
import { PanelGrid } from "../panels/grid";
import { RunTable } from "../table/table";
import { Chooser } from "./chooser";
import css from "./dashboard.css";
import type { Change, Choices, DashboardUpdate, SelectedRun } from "./types";

interface DashboardCallbacks {
  onChange(change: Change): void;
  requestMedia: RequestMedia;
  requestDetail?(zoom: Zoom): void;
}

const PENDING_COLOR = "var(--nbdist-muted)";

export class DashboardView {
  readonly element = createElement("div", "nbdist-charts nbdist-dashboard");
  readonly grid: PanelGrid;
  readonly #table: RunTable;
  readonly #viewer: MediaViewer;
  readonly #message = createElement("p", "nbdist-dashboard-message");
  readonly #gridParent = createElement("div");
  readonly #activity = createElement("div");
  readonly #groupButton = createElement("button", "nbdist-button", "Group");
  readonly #groupChooser: Chooser<string>;
  readonly #metricChooser: Chooser<string>;
  readonly #rankChooser: Chooser<number>;
  #selection = new Map<string, SelectedRun>();

  constructor(parent: HTMLElement, { onChange, requestMedia, requestDetail }: DashboardCallbacks) {
    installStyle("dashboard", css);
    // The classes stop MathJax from typesetting a name such as $x$.
    this.element.classList.add("tex2jax_ignore", "mathjax_ignore");
    parent.append(this.element);
    this.#table = new RunTable(this.element, {
      onSelect: (runs) => {
        const getColor = (id: string) => this.#selection.get(id)?.color ?? PENDING_COLOR;
        this.#table.setSelection(new Map(runs.map((id) => [id, getColor(id)])));
        onChange({ runs });
      },
      onHover: (id) => {
        const label = this.#selection.size > 1 ? this.#selection.get(id ?? "")?.label : null;
        this.grid.highlightLine(label ?? null);
      },
      onDirectionChange: (metric, direction) => onChange({ best: { [metric]: direction } }),
    });
    this.#groupButton.title = "Draw runs with equal parameters as their mean, in a band";
    this.#groupButton.onclick = () =>
      onChange({ groupBy: this.#groupButton.ariaPressed !== "true" });
    this.#groupChooser = new Chooser("by", (groupBy) => onChange({ groupBy }));
    this.#metricChooser = new Chooser("Metrics", (metrics) => onChange({ metrics }));
    this.#rankChooser = new Chooser("Ranks", (ranks) => onChange({ ranks }));
    const choosers = [this.#groupChooser, this.#metricChooser, this.#rankChooser];
    this.#table.toolbar.append(this.#groupButton, ...choosers.map((chooser) => chooser.element));
    this.element.append(this.#message, this.#gridParent, this.#activity);
    const onViewChange = () => onChange({ view: this.grid.view });
    this.grid = new PanelGrid(this.#gridParent, { requestDetail, onViewChange });
    this.#viewer = new MediaViewer(this.element, requestMedia);
  }

  /** `data` is that of the frame in `charts`. */
  applyUpdate({ choices, table, charts, media }: DashboardUpdate, data: DataView): void {
    if (table) this.#table.applyUpdate(table);
    if (table?.ids) this.element.classList.toggle("nbdist-dashboard-empty", !table.ids.length);
    if (choices) this.#showChoices(choices);
    if (charts) {
      this.#message.textContent = charts.message;
      this.#activity.innerHTML = charts.activityHtml; // Python has escaped it
      this.#gridParent.hidden = !charts.header.panels.length;
      this.grid.applyFrame(charts.header, data);
    }
    if (media) this.#viewer.applyUpdate(media);
  }

  #showChoices({ selection, metrics, ranks, groupBy, view }: Choices): void {
    this.#selection = new Map(selection.map((run) => [run.id, run]));
    this.#table.setSelection(new Map(selection.map((run) => [run.id, run.color])));
    this.#groupButton.hidden = !groupBy;
    this.#groupButton.ariaPressed = String(Boolean(groupBy?.value));
    this.#groupChooser.element.hidden = !groupBy?.value || !groupBy.options.length;
    this.#groupChooser.setChoices(groupBy?.options ?? [], groupBy?.value ?? []);
    this.#metricChooser.element.hidden = !metrics?.options.length;
    this.#metricChooser.setChoices(metrics?.options ?? [], metrics?.value ?? []);
    this.#rankChooser.element.hidden = (ranks?.options.length ?? 0) < 2;
    this.#rankChooser.setChoices(ranks?.options ?? [], ranks?.value ?? []);
    if (view) this.grid.setView(view);
  }
}
