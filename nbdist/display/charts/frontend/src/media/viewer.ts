/** Shows media by step and rank, with a section for each name, and lists artifacts. */

import { createElement, installStyle } from "../dom";
import { createCards } from "./cards";
import css from "./media.css";
import type { Artifact, MediaSection, MediaSelection, MediaUpdate } from "./types";

/** Is answered, possibly late, by an update that has the section `name`. */
export type RequestMedia = (name: string, selection: MediaSelection) => void;

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export class MediaViewer {
  readonly #sectionList = createElement("div");
  readonly #artifactList = createElement("details", "nbdist-media-section");
  readonly #requestMedia: RequestMedia;
  #sections = new Map<string, SectionView>();

  constructor(parent: HTMLElement, requestMedia: RequestMedia) {
    installStyle("media", css);
    this.#requestMedia = requestMedia;
    this.#artifactList.open = this.#artifactList.hidden = true;
    const root = parent.appendChild(createElement("div", "nbdist-charts nbdist-media"));
    root.append(this.#sectionList, this.#artifactList);
  }

  applyUpdate({ names, sections, artifacts }: MediaUpdate): void {
    if (JSON.stringify(names) !== JSON.stringify([...this.#sections.keys()])) {
      const getView = (name: string) =>
        this.#sections.get(name) ?? new SectionView(name, this.#requestMedia);
      this.#sections = new Map(names.map((name) => [name, getView(name)]));
      this.#sectionList.replaceChildren(...this.#sections.values().map((view) => view.element));
    }
    for (const section of sections) this.#sections.get(section.name)?.showSection(section);
    this.#artifactList.hidden = !artifacts.length;
    const table = createElement("div", "nbdist-artifacts");
    for (const artifact of artifacts) table.append(...createArtifactCells(artifact));
    this.#artifactList.replaceChildren(createElement("summary", "", "Artifacts"), table);
  }
}

class SectionView {
  readonly element = createElement("details", "nbdist-media-section");
  readonly #slider = createElement("input");
  readonly #stepText = createElement("output", "nbdist-media-note");
  readonly #rankSelect = createElement("select");
  readonly #cardList = createElement("div", "nbdist-media-cards");
  readonly #sendRequest: () => void;
  #steps: number[] = [];
  #selection: MediaSelection = { isOpen: false, step: null, rank: null };
  /** At most one request is outstanding, so a dragged slider skips the steps that it passes. */
  #requestedSelection: MediaSelection | null = null;

  constructor(name: string, requestMedia: RequestMedia) {
    this.#sendRequest = () => {
      this.#requestedSelection = this.#selection;
      requestMedia(name, this.#selection);
    };
    this.element.dataset.name = name;
    this.#slider.type = "range";
    this.#slider.ariaLabel = `Step of ${name}`;
    this.#rankSelect.ariaLabel = `Rank of ${name}`;
    const controls = createElement("div", "nbdist-media-controls");
    controls.append(this.#slider, this.#stepText, this.#rankSelect);
    this.element.append(createElement("summary", "", name), controls, this.#cardList);
    this.#slider.oninput = () => {
      const index = this.#slider.valueAsNumber;
      this.#selectMedia({ step: this.#steps.slice(0, -1)[index] ?? null });
    };
    this.#rankSelect.onchange = () =>
      this.#selectMedia({ rank: JSON.parse(this.#rankSelect.value) });
    this.element.ontoggle = () => {
      const isOpen = this.element.open;
      if (isOpen !== this.#selection.isOpen) this.#selectMedia({ isOpen });
    };
  }

  showSection({ selection, steps, ranks, cards, cardCount }: MediaSection): void {
    if (isSameSelection(selection, this.#requestedSelection ?? selection)) {
      const isSuperseded = this.#requestedSelection && !isSameSelection(selection, this.#selection);
      this.#requestedSelection = null;
      if (isSuperseded) this.#sendRequest();
      else this.#selection = selection;
    }
    const { isOpen, step, rank } = this.#selection;
    const note = cardCount ? `and ${cardCount - cards.length} more` : "Nothing up to this step.";
    this.#cardList.replaceChildren(...createCards(cards));
    if (!cardCount || cardCount > cards.length) this.#cardList.append(note);
    this.#steps = steps;
    this.element.open = isOpen;
    this.element.ariaBusy = String(this.#requestedSelection !== null);
    this.#slider.max = String(steps.length - 1);
    this.#slider.valueAsNumber = steps.findLastIndex((other) => other <= (step ?? other));
    this.#slider.disabled = steps.length < 2;
    this.#rankSelect.hidden = ranks.length < 2;
    if (this.#rankSelect.dataset.ranks !== String(ranks)) {
      this.#rankSelect.dataset.ranks = String(ranks);
      const options = ranks.map((value) => new Option(`rank ${value}`, String(value)));
      this.#rankSelect.replaceChildren(new Option("all ranks", "null"), ...options);
    }
    this.#rankSelect.value = String(ranks.find((other) => other === rank) ?? null);
    this.#showStep();
  }

  #selectMedia(change: Partial<MediaSelection>): void {
    this.#selection = { ...this.#selection, ...change };
    this.element.ariaBusy = "true";
    this.#showStep();
    if (!this.#requestedSelection) this.#sendRequest();
  }

  #showStep(): void {
    const step = this.#selection.step ?? this.#steps.at(-1);
    this.#stepText.textContent = step === undefined ? "" : `step ${step.toLocaleString("en")}`;
  }
}

function isSameSelection(first: MediaSelection, second: MediaSelection): boolean {
  return first.isOpen === second.isOpen && first.step === second.step && first.rank === second.rank;
}

function createArtifactCells({ run, name, size, step }: Artifact): HTMLElement[] {
  const exponent = Math.floor(Math.log10(size || 1) / 3);
  const sizeText = `${Number((size / 1000 ** exponent).toPrecision(3))} ${BYTE_UNITS[exponent]}`;
  const texts = [sizeText, step === null ? "" : `step ${step.toLocaleString("en")}`, run];
  const notes = texts.map((text) => createElement("span", "nbdist-media-note", text));
  return [createElement("span", "", name), ...notes];
}
