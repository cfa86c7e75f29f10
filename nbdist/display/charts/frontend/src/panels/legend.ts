/** A button for each line, with its latest value or the one under the pointer. */

import { createElement, setText } from "../dom";
import type { Line } from "./frames";

const MAX_LABEL_CHARACTERS = 40;
const LATEST_INTERVAL_MILLISECONDS = 700;

export interface LegendHandlers {
  toggleLine(label: string): void;
  highlightLine(label: string | null): void;
}

export class Legend {
  readonly element = createElement("div", "nbdist-legend");
  #entries = new Map<string, { button: HTMLElement; value: HTMLElement }>();
  #layoutKey = "";
  #nextLatestTime = 0;
  #timer: number | undefined;

  constructor(private readonly handlers: LegendHandlers) {}

  setLines(lines: Line[], hiddenLabels: ReadonlySet<string>): void {
    // Buttons are kept across frames, so that a click is not lost between press and release.
    const layoutKey = JSON.stringify(lines.map(({ label, color }) => [label, color]));
    if (layoutKey !== this.#layoutKey) {
      this.#layoutKey = layoutKey;
      this.#nextLatestTime = 0;
      this.#entries = new Map(lines.map((line) => [line.label, this.#createEntry(line)]));
      this.element.replaceChildren(...this.#entries.values().map(({ button }) => button));
      const labelLength = Math.max(0, ...lines.map(({ label }) => label.length));
      const width = `calc(${Math.min(labelLength, MAX_LABEL_CHARACTERS) * 0.9}ch + 100px)`;
      this.element.style.setProperty("--nbdist-entry-width", width);
    }
    for (const [label, { button }] of this.#entries) {
      const isPressed = String(!hiddenLabels.has(label));
      if (button.ariaPressed !== isPressed) button.ariaPressed = isPressed;
    }
  }

  /** Text that changes with every frame is unreadable, and costs as much as the drawing. */
  showLatestValues(lines: Line[]): void {
    const delay = this.#nextLatestTime - performance.now();
    clearTimeout(this.#timer);
    if (delay > 0) {
      this.#timer = setTimeout(() => this.showLatestValues(lines), delay);
      return;
    }
    this.showValues(new Map(lines.map(({ label, latest }) => [label, latest])));
    this.#nextLatestTime = performance.now() + LATEST_INTERVAL_MILLISECONDS;
  }

  showValues(textByLabel: ReadonlyMap<string, string>): void {
    clearTimeout(this.#timer);
    this.#nextLatestTime = 0;
    for (const [label, { value }] of this.#entries) setText(value, textByLabel.get(label) ?? "");
  }

  #createEntry({ label, color }: Line) {
    const button = createElement("button");
    const swatch = createElement("span", "nbdist-swatch");
    const value = createElement("span", "nbdist-value");
    swatch.style.background = color;
    button.title = label;
    button.append(swatch, createElement("span", "nbdist-label", label), value);
    button.onclick = () => this.handlers.toggleLine(label);
    button.onpointerenter = () => this.handlers.highlightLine(label);
    button.onpointerleave = () => this.handlers.highlightLine(null);
    return { button, value };
  }
}
