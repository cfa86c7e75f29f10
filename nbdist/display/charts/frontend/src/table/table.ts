/** The table of runs. Only the rows in view have elements, so thousands of runs scroll smoothly. */

import { createElement, installStyle } from "../dom";
import {
  type Column,
  createColumns,
  filterRows,
  formatColumn,
  formatParam,
  sortRows,
} from "./columns";
import { SweepGroups } from "./groups";
import css from "./table.css";
import type { Direction, RunRow, TableUpdate } from "./types";

interface TableCallbacks {
  onSelect(ids: string[]): void;
  onHover(id: string | null): void;
  onDirectionChange(metric: string, direction: Direction): void;
}

const ROW_PIXELS = 26; // as in table.css
const RENDERED_ROW_COUNT = 24;
const OVERSCAN_ROW_COUNT = 6;
const MAX_COLUMN_CHARACTERS = 36;
const FILTER_HELP =
  "Every term must match: a part of the name, a status, or a column compared by =, !=, <, <=, > " +
  "or >=. A metric stands for its best value.";

export class RunTable {
  /** The owner may append controls. */
  readonly toolbar = createElement("div", "nbdist-table-toolbar");
  readonly #filterInput = createElement("input");
  readonly #countText = createElement("span", "nbdist-table-count");
  readonly #allCheckbox = createElement("input");
  readonly #scroller = createElement("div", "nbdist-table-scroller");
  readonly #table = createElement("table");
  readonly #head = this.#table.createTHead();
  readonly #body = this.#table.createTBody();
  readonly #callbacks: TableCallbacks;
  readonly #traceback = createElement("pre", "nbdist-traceback");
  readonly #groups = new SweepGroups();
  #layout: TableUpdate = { params: [], metrics: [], rows: [] };
  #columns: Column[] = [];
  #rowsById = new Map<string, RunRow>();
  #listedRows: RunRow[] = [];
  /** `listedRows` with a heading for each sweep, without the runs of collapsed ones. */
  #shownRows: RunRow[] = [];
  #hasErrors = false;
  #bestValues = new Map<Column, number>();
  #colorsById = new Map<string, string>();
  #anchorId = "";
  #sortKey = "started:started";
  #isAscending = false;
  #hasUserOrder = false;

  constructor(parent: HTMLElement, callbacks: TableCallbacks) {
    installStyle("table", css);
    this.#callbacks = callbacks;
    Object.assign(this.#filterInput, {
      type: "search",
      placeholder: "Filter, e.g. resnet lr<0.1",
      ariaLabel: "Filter runs",
      title: FILTER_HELP,
      oninput: () => this.#listRows(),
    });
    Object.assign(this.#allCheckbox, {
      type: "checkbox",
      ariaLabel: "Select all listed runs",
      onchange: () =>
        callbacks.onSelect(this.#allCheckbox.checked ? this.#listedRows.map((row) => row.id) : []),
    });
    this.#scroller.onscroll = () => this.#renderRows();
    this.#body.onpointerleave = () => callbacks.onHover(null);
    this.toolbar.append(this.#filterInput, this.#countText);
    this.#scroller.append(this.#table);
    const root = parent.appendChild(createElement("div", "nbdist-charts nbdist-table"));
    root.append(this.toolbar, this.#scroller, this.#traceback);
  }

  applyUpdate(update: TableUpdate): void {
    for (const row of update.rows) this.#rowsById.set(row.id, row);
    const ids = new Set(update.ids ?? this.#rowsById.keys());
    for (const id of this.#rowsById.keys()) if (!ids.has(id)) this.#rowsById.delete(id);
    const layout = { params: update.params, metrics: update.metrics, rows: [] };
    const hasErrors = this.#rowsById.values().some((row) => row.traceback);
    const isSameLayout = JSON.stringify(layout) === JSON.stringify(this.#layout);
    if (!this.#columns.length || !isSameLayout || hasErrors !== this.#hasErrors) {
      this.#hasErrors = hasErrors;
      this.#layout = layout;
      this.#renderHead();
    }
    this.#listRows();
  }

  /** Until the user chooses an order, rows are sorted by the last value of `metric`. */
  setDefaultOrder(metric: string, direction: Direction): void {
    if (this.#hasUserOrder) return;
    this.#sortKey = `last:${metric}`;
    this.#isAscending = direction === "min";
  }

  /** Checks the runs that are drawn, each in the color of its line. */
  setSelection(colorsById: Map<string, string>): void {
    this.#colorsById = colorsById;
    this.#renderRows();
  }

  #renderHead(): void {
    this.#columns = createColumns(this.#layout, this.#hasErrors);
    this.#head.replaceChildren();
    this.#body.replaceChildren();
    const [groupRow, titleRow] = [this.#head.insertRow(), this.#head.insertRow()];
    for (const column of this.#columns) {
      const { kind, title, direction } = column;
      if (kind !== "last") {
        const group = groupRow.appendChild(createElement("th", `nbdist-${kind}`));
        if (direction) group.append(createElement("span", "", title), this.#createToggle(column));
        Object.assign(group, { colSpan: direction ? 2 : 1, title });
      }
      const cell = titleRow.appendChild(createElement("th", `nbdist-${kind}`));
      if (kind === "name") cell.append(this.#allCheckbox);
      const button = cell.appendChild(createElement("button", "", direction ? kind : title));
      button.title = `Sort by ${direction ? `${kind} ` : ""}${title}`;
      button.onclick = () => {
        const startsAscending = direction !== "max" && kind !== "started";
        this.#isAscending = this.#sortKey === column.key ? !this.#isAscending : startsAscending;
        this.#sortKey = column.key;
        this.#hasUserOrder = true;
        this.#scroller.scrollTop = 0;
        this.#listRows();
      };
    }
    groupRow.hidden = !this.#layout.metrics.length;
  }

  #createToggle({ title, direction }: Column): HTMLElement {
    const opposite = direction === "min" ? "max" : "min";
    const button = createElement("button", "nbdist-direction", direction);
    button.title = `The best ${title} is its ${direction}imum. Click to use its ${opposite}imum.`;
    button.onclick = () => {
      for (const metric of this.#layout.metrics) {
        if (metric.name === title) metric.direction = opposite;
      }
      this.#renderHead();
      this.#listRows();
      this.#callbacks.onDirectionChange(title, opposite);
    };
    return button;
  }

  #listRows(): void {
    const allRows = [...this.#rowsById.values()];
    const sortColumn = this.#columns.find((column) => column.key === this.#sortKey);
    const rows = filterRows(allRows, this.#columns, this.#filterInput.value);
    this.#listedRows = sortColumn ? sortRows(rows, sortColumn, this.#isAscending) : rows.reverse();
    const { metrics } = this.#layout;
    this.#shownRows = this.#groups.groupRows(
      this.#listedRows,
      metrics,
      rows.length < allRows.length,
    );
    this.#bestValues.clear();
    this.#columns.forEach((column, index) => {
      const header = this.#head.rows[1]?.cells[index] as HTMLElement;
      const order = this.#isAscending ? "ascending" : "descending";
      header.ariaSort = column === sortColumn ? order : null;
      const values = rows.map(column.getValue);
      if (column.direction) {
        const numbers = values.filter((value) => value !== "" && !Number.isNaN(value)).map(Number);
        if (numbers.length > 1) this.#bestValues.set(column, Math[column.direction](...numbers));
      } else if (column.kind !== "started") {
        // So that the widths do not depend on which rows are rendered.
        const length = values.reduce<number>(
          (max, text) => Math.max(max, formatParam(text).length),
          0,
        );
        header.style.setProperty("--characters", `${Math.min(length, MAX_COLUMN_CHARACTERS)}`);
      }
    });
    this.#renderRows();
  }

  /** Reuses the elements, so that an update interrupts neither a click nor the focus. */
  #renderRows(): void {
    const listedCount = this.#listedRows.length;
    const firstVisible = Math.floor(this.#scroller.scrollTop / ROW_PIXELS);
    const maxStart = this.#shownRows.length - RENDERED_ROW_COUNT;
    const start = Math.max(0, Math.min(firstVisible - OVERSCAN_ROW_COUNT, maxStart));
    const rows = this.#shownRows.slice(start, start + RENDERED_ROW_COUNT);
    this.#body.style.setProperty("--rows-above", `${start}`);
    this.#body.style.setProperty("--rows-below", `${this.#shownRows.length - start - rows.length}`);
    while (this.#body.rows.length > rows.length) this.#body.deleteRow(-1);
    const textsByColumn = this.#columns.map((column) => formatColumn(column, rows));
    rows.forEach((row, rowIndex) => {
      const element = this.#body.rows[rowIndex] ?? this.#appendRow();
      const color = this.#colorsById.get(row.id);
      const members = row.members ?? [row];
      const checkedCount = members.filter(({ id }) => this.#colorsById.has(id)).length;
      element.ariaSelected = String(checkedCount > 0);
      element.ariaExpanded = row.members ? String(this.#groups.isExpanded(row.id)) : null;
      element.classList.toggle("nbdist-trial", Boolean(row.sweep));
      element.classList.toggle("nbdist-best-run", Boolean(row.isBest));
      element.dataset.status = row.status;
      element.style.setProperty("--color", color ?? null);
      element.onclick = (event) => this.#handleClick(row, event);
      element.onpointerenter = () => this.#callbacks.onHover(row.id);
      const checkbox = element.querySelector("input") as HTMLInputElement;
      checkbox.checked = checkedCount === members.length;
      checkbox.indeterminate = checkedCount > 0 && !checkbox.checked;
      checkbox.ariaLabel = `Draw ${row.name}`;
      element.querySelectorAll("span").forEach((span, index) => {
        const [column, text] = [this.#columns[index] as Column, textsByColumn[index]?.[rowIndex]];
        const value = column.getValue(row);
        if (span.textContent !== text) span.textContent = text ?? "";
        span.title = column.kind === "started" ? row.id : String(value);
        span.classList.toggle("nbdist-best-value", value === this.#bestValues.get(column));
      });
    });
    const checkedCount = this.#listedRows.filter((row) => this.#colorsById.has(row.id)).length;
    this.#allCheckbox.checked = checkedCount > 0 && checkedCount === listedCount;
    this.#allCheckbox.indeterminate = checkedCount > 0 && checkedCount < listedCount;
    const total = this.#rowsById.size;
    const matches = listedCount < total ? `${listedCount} of ${total}` : total;
    const noun = total === 1 ? "run" : "runs";
    this.#countText.textContent = `${matches} ${noun}, ${this.#colorsById.size} selected`;
  }

  #appendRow(): HTMLTableRowElement {
    const element = this.#body.insertRow();
    for (const { kind } of this.#columns) {
      element.appendChild(createElement("td", `nbdist-${kind}`)).append(createElement("span"));
    }
    element.cells[0]?.prepend(Object.assign(createElement("input"), { type: "checkbox" }));
    element.cells[0]?.append(createElement("button", "nbdist-only", "only"));
    return element;
  }

  #handleClick(row: RunRow, event: MouseEvent): void {
    const target = event.target as HTMLElement;
    if (row.traceback && target.closest(".nbdist-status, .nbdist-error")) {
      const text = `${row.name}: ${row.traceback}`;
      this.#traceback.textContent = this.#traceback.textContent === text ? "" : text;
    } else if (!row.members) {
      this.#selectRow(row, event);
    } else if (target.matches("input, button")) {
      const ids = new Set(row.members.map(({ id }) => id));
      const selected = new Set(target.matches("input") ? this.#colorsById.keys() : []);
      const isSelected = ids.isSubsetOf(selected);
      this.#callbacks.onSelect([...(isSelected ? selected.difference(ids) : selected.union(ids))]);
    } else {
      this.#groups.toggleSweep(row.id);
      this.#listRows();
    }
  }

  /** A click toggles a run, and with Shift also those since the previous click. */
  #selectRow({ id }: RunRow, event: MouseEvent): void {
    const listedIds = this.#shownRows.filter((row) => !row.members).map((row) => row.id);
    const anchorId = event.shiftKey && listedIds.includes(this.#anchorId) ? this.#anchorId : id;
    const ends = [listedIds.indexOf(anchorId), listedIds.indexOf(id)];
    const range = new Set(listedIds.slice(Math.min(...ends), Math.max(...ends) + 1));
    const selected = new Set(this.#colorsById.keys());
    const ids = selected.has(id) ? selected.difference(range) : selected.union(range);
    this.#anchorId = id;
    this.#callbacks.onSelect(event.target instanceof HTMLButtonElement ? [id] : [...ids]);
  }
}
