/** Draws one image, histogram or text. */

import { createElement } from "../dom";
import { formatNumbers } from "../numbers";
import type { HistogramContent, MediaCard } from "./types";

const MIN_IMAGE_PIXELS = 160;

/** The histograms of `cards` share their x range, so that they can be compared. */
export function createCards(cards: MediaCard[]): HTMLElement[] {
  const edges = cards.flatMap(({ content }) => (content.type === "histogram" ? content.edges : []));
  const [low, high] = [Math.min(...edges), Math.max(...edges)];
  return cards.map(({ label, color, step, content }) => {
    const card = createElement("figure", `nbdist-media-card nbdist-media-${content.type}`);
    card.style.setProperty("--color", color);
    const caption = createElement("figcaption");
    caption.title = label;
    caption.append(
      createElement("span", "nbdist-media-label", label),
      createElement("span", "nbdist-media-note", `step ${step.toLocaleString("en")}`),
    );
    if (content.type === "image") card.append(caption, createImage(content.base64, label));
    else if (content.type === "histogram") card.append(caption, ...drawBins(content, low, high));
    else card.append(caption, createElement("pre", "", content.text));
    return card;
  });
}

function createImage(base64: string, label: string): HTMLElement {
  const image = createElement("img");
  image.alt = label;
  image.decoding = "sync"; // so that a moving slider does not flicker
  image.onload = () => {
    const scale = Math.ceil(MIN_IMAGE_PIXELS / Math.max(image.naturalWidth, image.naturalHeight));
    image.width = image.naturalWidth * scale;
    image.style.imageRendering = scale > 1 ? "pixelated" : "auto";
  };
  image.onclick = () => image.parentElement?.classList.toggle("nbdist-media-enlarged");
  image.src = `data:image/png;base64,${base64}`;
  return image;
}

function drawBins(histogram: HistogramContent, low: number, high: number): HTMLElement[] {
  const { counts, edges, nonFiniteCount } = histogram;
  // Halves, since the difference of two large edges would overflow.
  const getPercent = (edge = 0) => (100 * (edge / 2 - low / 2)) / (high / 2 - low / 2);
  const total = counts.reduce((sum, count) => sum + count, 0).toLocaleString("en");
  const summary = `${total} values${nonFiniteCount ? `, ${nonFiniteCount} not finite` : ""}`;
  const readout = createElement("span", "", summary);
  const plot = createElement("div", "nbdist-media-bins");
  const maxCount = Math.max(1, ...counts);
  counts.forEach((count, index) => {
    const bin = plot.appendChild(createElement("div"));
    bin.style.left = `${getPercent(edges[index])}%`;
    bin.style.right = `${100 - getPercent(edges[index + 1])}%`;
    bin.style.setProperty("--height", count ? `max(1px, ${(100 * count) / maxCount}%)` : "0px");
    bin.onpointerenter = () => {
      const range = formatNumbers(edges.slice(index, index + 2)).join(" to ");
      readout.textContent = `${range}: ${count.toLocaleString("en")}`;
    };
  });
  plot.onpointerleave = () => readout.replaceChildren(summary);
  const axis = createElement("div", "nbdist-media-axis nbdist-media-note");
  const [lowText, highText] = formatNumbers([low, high]);
  axis.append(createElement("span", "", lowText), readout, createElement("span", "", highText));
  return [plot, axis];
}
