/** A sweep's table, curves and scatter plots. All controls work without the kernel. */

import { createElement, installStyle, setText } from "../dom";
import { decodeFrame, type PanelData } from "../panels/frames";
import { PanelGrid } from "../panels/grid";
import { RunTable } from "../table/table";
import type { Direction } from "../table/types";
import { createScatterPanels } from "./scatter";
import css from "./sweep.css";
import type { Message, ScatterSpec, SweepUpdate, TrialRow } from "./types";

export class SweepView {
  readonly #table: RunTable;
  readonly #grid: PanelGrid;
  readonly #message = createElement("p");
  readonly #scatterPanels = createElement("div", "nbdist-panels");
  readonly #chosenDirections = new Map<string, Direction>();
  #rowsByNumber = new Map<number, TrialRow>();
  #drawnRows: TrialRow[] = [];
  #hiddenIds = new Set<string>();
  #scatter: ScatterSpec | undefined;
  #scatterKey = "";

  constructor(parent: HTMLElement) {
    installStyle("sweep", css);
    // The last two classes stop MathJax from typesetting a name such as $x$.
    const classes = "nbdist-charts nbdist-sweep tex2jax_ignore mathjax_ignore";
    const element = parent.appendChild(createElement("div", classes));
    this.#table = new RunTable(element, {
      onSelect: (ids) => {
        const allIds = new Set(this.#rowsByNumber.values().map((row) => row.id));
        this.#hiddenIds = allIds.difference(new Set(ids));
        this.#showSelection();
      },
      onHover: (id) =>
        this.#grid.highlightLine(this.#drawnRows.find((row) => row.id === id)?.name ?? null),
      onDirectionChange: (metric, direction) => this.#chosenDirections.set(metric, direction),
    });
    element.append(this.#message);
    this.#grid = new PanelGrid(element, { onViewChange: () => this.#showScatter() });
    element.append(this.#scatterPanels);
  }

  /** `messages` are the snapshot and, if there are any, the changes since. */
  applyMessages(messages: Message[]): void {
    const updates = messages.map(({ json, data }) => {
      const update: SweepUpdate = JSON.parse(json);
      return { ...update, panels: decodeFrame(update.header, data) };
    });
    const latest = updates.at(-1);
    if (!latest) return;
    const rows = updates.flatMap(({ table }): TrialRow[] => table.rows);
    this.#rowsByNumber = new Map(rows.map((row) => [row.number, row]));
    this.#drawnRows = latest.drawnNumbers.flatMap((number) => this.#rowsByNumber.get(number) ?? []);

    const [result] = latest.table.metrics;
    if (result) this.#table.setDefaultOrder(result.name, result.direction);
    const metrics = latest.table.metrics.map(({ name, direction }) => ({
      name,
      direction: this.#chosenDirections.get(name) ?? direction,
    }));
    const currentRows = [...this.#rowsByNumber.values()];
    const ids = currentRows.map((row) => row.id);
    this.#table.applyUpdate({ ...latest.table, metrics, rows: currentRows, ids });

    const allPanels = updates.flatMap((update) => update.panels);
    const panels = latest.panels.map((panel) => this.#mergeLines(panel, allPanels));
    this.#grid.showOverview(panels, latest.header.windows);
    this.#showSelection();
    const drawnCount = this.#drawnRows.length;
    this.#message.hidden = drawnCount === ids.length || !panels.length;
    setText(this.#message, `The curves of the ${drawnCount} best and latest trials are drawn.`);
    this.#scatter = latest.scatter;
    this.#showScatter();
  }

  destroy(): void {
    this.#grid.destroy();
  }

  /** A trial's line in a later panel replaces that in an earlier one. */
  #mergeLines(panel: PanelData, allPanels: PanelData[]): PanelData {
    const lines = allPanels.flatMap((other) => (other.key === panel.key ? other.lines : []));
    const linesByLabel = new Map(lines.map((line) => [line.label, line]));
    return { ...panel, lines: this.#drawnRows.flatMap((row) => linesByLabel.get(row.name) ?? []) };
  }

  #showSelection(): void {
    const isHidden = (row: TrialRow) => this.#hiddenIds.has(row.id);
    const shownRows = this.#drawnRows.filter((row) => !isHidden(row));
    this.#table.setSelection(new Map(shownRows.map((row) => [row.id, row.color])));
    this.#grid.setHiddenLabels(this.#drawnRows.filter(isHidden).map((row) => row.name));
  }

  #showScatter(): void {
    const { logScale } = this.#grid.view;
    const key = JSON.stringify([this.#scatter, logScale]);
    if (!this.#scatter || key === this.#scatterKey) return;
    this.#scatterKey = key;
    const highlightTrial = (number: number | null) =>
      this.#grid.highlightLine(this.#drawnRows.find((row) => row.number === number)?.name ?? null);
    this.#scatterPanels.replaceChildren(
      ...createScatterPanels(this.#scatter, logScale, highlightTrial),
    );
  }
}
