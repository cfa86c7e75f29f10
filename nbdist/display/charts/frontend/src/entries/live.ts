/** The widget of live_widget.py. */

import type { InitializeProps, RenderProps } from "@anywidget/types";
import { createElement, setText } from "../dom";
import { markOnDisconnect } from "../jupyterlab";
import type { MediaUpdate } from "../media/types";
import { MediaViewer } from "../media/viewer";
import type { FrameHeader } from "../panels/frames";
import { PanelGrid } from "../panels/grid";

interface LiveState {
  overview: { title: string; header: FrameHeader; data: DataView };
  media: MediaUpdate;
}

/** `clear_output` and moving the cell replace the view, so its state is kept with the model. */
export default function createWidget() {
  let tails: [FrameHeader, DataView][] = [];
  let lastGrid: PanelGrid | undefined;

  function initialize({ model }: InitializeProps<LiveState>): void {
    model.on("change:overview", () => {
      tails = [];
    });
    model.on("msg:custom", (header: FrameHeader, [data]: DataView[]) => {
      if (data && header.kind === "tail") tails.push([header, data]);
    });
  }

  function render({ model, el }: RenderProps<LiveState>): () => void {
    markOnDisconnect(model, el);
    const root = el.appendChild(createElement("div", "nbdist-charts"));
    const heading = root.appendChild(createElement("div", "nbdist-run-title"));
    const grid = new PanelGrid(root, {
      settings: lastGrid?.settings,
      requestDetail: (zoom) => model.send({ zoom }),
    });
    lastGrid = grid;
    const showOverview = () => {
      const { title, header, data } = model.get("overview");
      setText(heading, title);
      grid.applyFrame(header, data);
    };
    const viewer = new MediaViewer(root, (name, selection) => model.send({ name, selection }));
    const showMedia = () => viewer.applyUpdate(model.get("media"));
    model.on("change:overview", showOverview);
    model.on("change:media", showMedia);
    model.on("msg:custom", (header: FrameHeader, [data]: DataView[]) => {
      if (data) grid.applyFrame(header, data);
    });
    showOverview();
    for (const tail of tails) grid.applyFrame(...tail);
    showMedia();
    return () => grid.destroy();
  }

  return { initialize, render };
}
