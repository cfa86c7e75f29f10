/** A button that opens a list of checkboxes. */

import { createElement } from "../dom";

const SEARCH_OPTION_COUNT = 12;
const MAX_RENDERED_OPTIONS = 300;

export class Chooser<T> {
  readonly element = createElement("span", "nbdist-chooser");
  readonly #button = createElement("button", "nbdist-button");
  readonly #searchInput = createElement("input");
  readonly #list = createElement("div", "nbdist-chooser-list");
  readonly #title: string;
  readonly #onChange: (value: T[]) => void;
  #options: T[] = [];
  #value = new Set<T>();

  constructor(title: string, onChange: (value: T[]) => void) {
    [this.#title, this.#onChange] = [title, onChange];
    const popover = createElement("div", "nbdist-chooser-popover");
    popover.popover = "auto";
    popover.onbeforetoggle = () => {
      const { right, bottom } = this.#button.getBoundingClientRect();
      popover.style.inset = `${bottom + 4}px clamp(4px, 100% - ${right}px, 100% - 200px) auto auto`;
      popover.style.maxHeight = `clamp(120px, 100% - ${bottom + 24}px, 340px)`;
    };
    this.#button.popoverTargetElement = popover;
    Object.assign(this.#searchInput, {
      type: "search",
      placeholder: "Search",
      oninput: () => this.#renderList(),
    });
    const allButton = createElement("button", "nbdist-button", "All");
    allButton.onclick = () => this.#changeValue(this.#listMatches());
    const noneButton = createElement("button", "nbdist-button", "None");
    noneButton.onclick = () => this.#changeValue([]);
    popover.append(this.#searchInput, allButton, noneButton, this.#list);
    this.element.append(this.#button, popover);
  }

  setChoices(options: T[], value: T[]): void {
    const getKey = () => JSON.stringify([this.#options, [...this.#value]]);
    const previousKey = getKey();
    [this.#options, this.#value] = [options, new Set(options).intersection(new Set(value))];
    this.#searchInput.hidden = options.length < SEARCH_OPTION_COUNT;
    this.#renderButton();
    if (getKey() !== previousKey) this.#renderList();
  }

  #listMatches(): T[] {
    const query = this.#searchInput.value.trim().toLowerCase();
    return this.#options.filter((option) => String(option).toLowerCase().includes(query));
  }

  #changeValue(value: T[]): void {
    this.setChoices(this.#options, value);
    this.#onChange(value);
  }

  #renderButton(): void {
    const count = createElement("span", "", `${this.#value.size}/${this.#options.length}`);
    this.#button.replaceChildren(`${this.#title} `, count);
  }

  #renderList(): void {
    const labels = this.#listMatches()
      .slice(0, MAX_RENDERED_OPTIONS)
      .map((option) => {
        const checkbox = createElement("input");
        Object.assign(checkbox, { type: "checkbox", checked: this.#value.has(option) });
        checkbox.onchange = () => {
          this.#value = this.#value.symmetricDifference(new Set([option]));
          this.#renderButton();
          this.#onChange([...this.#value]);
        };
        const label = createElement("label");
        label.append(checkbox, String(option));
        return label;
      });
    this.#list.replaceChildren(...labels);
  }
}
