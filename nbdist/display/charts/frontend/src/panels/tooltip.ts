/** The values under the pointer, highest first. Of many lines, those around the nearest. */

import { createElement, setText } from "../dom";
import { formatStep, formatValue } from "./format";
import { readNumber } from "./frames";
import { formatReading, type Reading, readValue } from "./readings";

const MAX_ROWS = 12;
const POINTER_OFFSET_PIXELS = 16;

export interface TooltipContent {
  heading: string;
  /** A reading at another step says so. Null where steps mean nothing to the user. */
  step: number | null;
  readings: Reading[];
  nearest: Reading;
  unit: string;
  digitCount: number;
}

type Row = ReturnType<typeof createRow>;

export class Tooltip {
  readonly element = createElement("div", "nbdist-tooltip");
  readonly #heading = createElement("div", "nbdist-note");
  readonly #rowList = createElement("div", "nbdist-rows");
  readonly #rows: Row[] = [];
  readonly #footer = createElement("div", "nbdist-note");

  constructor() {
    this.element.popover = "manual"; // the top layer, where no output area clips it
    this.element.append(this.#heading, this.#rowList, this.#footer);
  }

  showContent(content: TooltipContent, clientX: number, clientY: number): void {
    const sorted = content.readings.toSorted(
      (first, second) => getSortKey(second) - getSortKey(first),
    );
    const centeredStart = sorted.indexOf(content.nearest) - MAX_ROWS / 2;
    const start = Math.max(0, Math.min(centeredStart, sorted.length - MAX_ROWS));
    const listed = sorted.slice(start, start + MAX_ROWS);
    const lowerCount = sorted.length - start - listed.length;
    setText(this.#heading, content.heading);
    // Rows are reused, since new elements need their styles computed.
    for (const row of this.#rows.splice(listed.length)) row.element.remove();
    listed.forEach((reading, index) => {
      this.#rows[index] ??= createRow(this.#rowList);
      fillRow(this.#rows[index], reading, content);
    });
    setText(this.#footer, start || lowerCount ? `${start} higher, ${lowerCount} lower` : "");
    this.element.togglePopover(true);
    const { offsetWidth: width, offsetHeight: height } = this.element;
    const right = clientX + POINTER_OFFSET_PIXELS;
    const left = right + width < innerWidth ? right : clientX - POINTER_OFFSET_PIXELS - width;
    const top = Math.min(clientY + POINTER_OFFSET_PIXELS, innerHeight - height);
    // At a fractional offset, the text would be resampled and blurred.
    const [x, y] = [left, top].map((offset) => Math.max(0, Math.round(offset)));
    this.element.style.transform = `translate(${x}px, ${y}px)`;
  }

  hide(): void {
    if (this.element.isConnected) this.element.togglePopover(false);
  }
}

function getSortKey(reading: Reading): number {
  const value = readValue(reading);
  return Number.isNaN(value) ? Number.MAX_VALUE : value;
}

function createRow(parent: HTMLElement) {
  const element = parent.appendChild(createElement("div"));
  const createCell = (name: string) => element.appendChild(createElement("span", `nbdist-${name}`));
  return {
    element,
    swatch: createCell("swatch"),
    label: createCell("label"),
    value: createCell("value"),
    note: createCell("note"),
  };
}

function fillRow(row: Row, reading: Reading, content: TooltipContent): void {
  const { line, points } = reading.trace;
  const { unit, digitCount } = content;
  const formatColumn = (column: Float64Array) =>
    formatValue(readNumber(column, reading.index), unit, digitCount);
  const step = readNumber(points.step, reading.index);
  const isSmoothed = !Number.isNaN(readNumber(reading.trace.smoothed ?? undefined, reading.index));
  const hasValue = !Number.isNaN(readValue(reading));
  const notes = [
    isSmoothed && `raw ${formatColumn(points.values)}`,
    hasValue && points.band.map(formatColumn).join(" to "),
    content.step !== null && step !== content.step && `at step ${formatStep(step)}`,
  ];
  row.swatch.style.background = line.color;
  row.element.classList.toggle("nbdist-nearest", reading === content.nearest);
  setText(row.label, line.label);
  setText(row.value, formatReading(reading, unit, digitCount));
  setText(row.note, notes.filter(Boolean).join(" · "));
}
