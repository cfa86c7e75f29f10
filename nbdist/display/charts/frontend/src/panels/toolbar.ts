/** The controls that all panels share. */

import { createElement, setText } from "../dom";
import { formatStep } from "./format";
import type { View } from "./frames";

export class Toolbar {
  readonly element = createElement("div", "nbdist-toolbar");
  readonly #slider = createElement("input");
  readonly #windowText = createElement("output");
  readonly #logButton = createElement("button", "", "Log scale");
  readonly #stepButton = createElement("button", "", "Step");
  readonly #timeButton = createElement("button", "", "Time");
  readonly #resetButton = createElement("button", "nbdist-reset-zoom", "Reset zoom");
  #windows = [1];

  constructor(changeView: (change: Partial<View>) => void, resetZoom: () => void) {
    const label = createElement("label", "", "Smoothing");
    const axisButtons = createElement("span");
    this.#slider.type = "range";
    this.#slider.oninput = () =>
      changeView({ smoothing: this.#windows[this.#slider.valueAsNumber] ?? 1 });
    this.#logButton.onclick = () =>
      changeView({ logScale: this.#logButton.ariaPressed !== "true" });
    this.#stepButton.onclick = () => changeView({ axis: "step" });
    this.#timeButton.onclick = () => changeView({ axis: "time" });
    this.#resetButton.onclick = resetZoom;
    this.#resetButton.title = "Or double-click a panel";
    label.append(this.#slider, this.#windowText);
    axisButtons.append(this.#stepButton, this.#timeButton);
    this.element.append(label, this.#logButton, axisButtons, this.#resetButton);
  }

  showState(view: View, windows: number[], isZoomed: boolean): void {
    this.#windows = [1, ...windows];
    this.#slider.max = String(windows.length);
    this.#slider.value = String(this.#windows.indexOf(view.smoothing));
    setText(this.#windowText, view.smoothing > 1 ? `${formatStep(view.smoothing)} points` : "none");
    this.#logButton.ariaPressed = String(view.logScale);
    this.#stepButton.ariaPressed = String(view.axis === "step");
    this.#timeButton.ariaPressed = String(view.axis === "time");
    this.#resetButton.classList.toggle("nbdist-inactive", !isZoomed);
  }
}
