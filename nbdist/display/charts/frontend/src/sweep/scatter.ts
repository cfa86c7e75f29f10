/** The trials' results against each parameter. Coordinates are percentages, so CSS sizes a plot. */

import { createElement } from "../dom";
import { formatValue } from "../panels/format";
import { Scale, type Tick } from "../panels/scales";
import { findColumnRange } from "../panels/traces";
import type { ScatterAxis, ScatterSpec } from "./types";

const MAX_TICK_COUNT = 5;
const MAX_TICK_CHARACTERS = 44;
const MAX_LARGE_POINT_COUNT = 100;
const JITTER = 0.3; // of a category's width
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;
const SYMBOLS: Record<string, string> = { best: "★", pruned: "▼", finished: "●" };

/** `onHover` gets the number of the trial under the pointer. */
export function createScatterPanels(
  spec: ScatterSpec,
  isLogScale: boolean,
  onHover: (number: number | null) => void,
): HTMLElement[] {
  const result = { ...spec.result, isLog: spec.result.isLog || isLogScale };
  const yScale = createScale(result, 0.1);
  return spec.params.map((param) => {
    const xScale = createScale(param, 0.05);
    const plot = createSvgElement("svg", {});
    for (const { fraction, text } of yScale.createValueTicks(MAX_TICK_COUNT, "")) {
      const y = toPercent(1 - fraction);
      plot.append(createSvgElement("line", { x2: "100%", y1: y, y2: y }));
      plot.append(createSvgElement("text", { x: "-6", y, "text-anchor": "end" }, text));
    }
    for (const { fraction, text } of listParamTicks(param, xScale)) {
      const x = toPercent(fraction);
      plot.append(createSvgElement("line", { y2: "100%", x1: x, x2: x }));
      plot.append(createSvgElement("text", { x, y: "100%", dy: "12" }, text));
    }
    spec.numbers.forEach((number, index) => {
      const [x, y, kind] = [param.values[index] ?? 0, result.values[index], spec.kinds[index]];
      const jitter = param.categories ? (((number * GOLDEN_RATIO) % 1) - 0.5) * JITTER : 0;
      const yFraction = yScale.toFraction(y ?? NaN);
      const isDrawable = Number.isFinite(yFraction);
      const attributes = {
        class: `nbdist-point nbdist-point-${kind}`,
        x: toPercent(xScale.toFraction(x + jitter)),
        y: isDrawable ? toPercent(1 - yFraction) : "2%",
      };
      const point = createSvgElement(
        "text",
        attributes,
        (isDrawable && SYMBOLS[kind ?? ""]) || "×",
      );
      const lines = [
        `trial ${number}, ${kind}`,
        `${param.title}: ${param.categories?.[x] ?? formatValue(x, "", 6)}`,
        `${result.title}: ${typeof y === "number" ? formatValue(y, "", 6) : "no finite value"}`,
      ];
      point.append(createSvgElement("title", {}, lines.join("\n")));
      point.onpointerenter = () => onHover(number);
      point.onpointerleave = () => onHover(null);
      plot.append(point);
    });
    const panel = createElement("section", "nbdist-panel nbdist-scatter");
    panel.classList.toggle("nbdist-dense", spec.numbers.length > MAX_LARGE_POINT_COUNT);
    panel.dataset.param = param.title;
    panel.dataset.scale = param.categories ? "categorical" : param.isLog ? "log" : "linear";
    const header = panel.appendChild(createElement("header"));
    header.append(createElement("span", "nbdist-panel-title", `${result.title} by ${param.title}`));
    header.append(createElement("span", "", param.isLog ? "log scale" : ""));
    panel.appendChild(createElement("div")).append(plot);
    return panel;
  });
}

function createScale({ values, isLog, categories }: ScatterAxis, margin: number): Scale {
  if (categories) return new Scale([-0.5, categories.length - 0.5], 0);
  const column = Float64Array.from(values, (value) =>
    value === null || (isLog && value <= 0) ? NaN : value,
  );
  return new Scale(findColumnRange([column]), margin, isLog);
}

function listParamTicks({ categories }: ScatterAxis, scale: Scale): Tick[] {
  if (!categories) return scale.createValueTicks(MAX_TICK_COUNT, "");
  const labelLength = Math.max(...categories.map((text) => text.length)) + 1;
  const stride = Math.ceil((categories.length * labelLength) / MAX_TICK_CHARACTERS);
  const ticks = categories.map((text, index) => ({ fraction: scale.toFraction(index), text }));
  return ticks.filter((_, index) => index % stride === 0);
}

function createSvgElement(tag: string, attributes: Record<string, string>, text = ""): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function toPercent(fraction: number): string {
  return `${(fraction * 100).toFixed(2)}%`;
}
