/** The dashboard's widget. `dashboard/widget.py` is its other half. */

import type { AnyModel, RenderProps } from "@anywidget/types";
import type { DashboardUpdate } from "../dashboard/types";
import { DashboardView } from "../dashboard/view";
import { markOnDisconnect } from "../jupyterlab";

interface Traits {
  update: {
    json: string;
    data: DataView;
    isComplete: boolean;
    /** That of the latest change that the kernel has applied. */
    changeId: string | null;
    revision: number;
  };
  display_count: number;
}

/** JupyterLab replaces a view when its cell is moved, and may create it long after the model. */
const VIEW_TIMEOUT_MILLISECONDS = { first: 60_000, replacement: 2000 };

export default function createWidget() {
  let viewCount = 0;
  let closeTimer = 0;

  function scheduleClose(model: AnyModel<Traits>, hadView: boolean): void {
    const message = { type: "close", hadView, displayCount: model.get("display_count") };
    const timeout = VIEW_TIMEOUT_MILLISECONDS[hadView ? "replacement" : "first"];
    closeTimer = window.setTimeout(() => model.send(message), timeout);
  }

  function initialize({ model }: { model: AnyModel<Traits> }) {
    scheduleClose(model, false);
    return () => clearTimeout(closeTimer);
  }

  function render({ model, el }: RenderProps<Traits>) {
    markOnDisconnect(model, el);
    viewCount += 1;
    clearTimeout(closeTimer);
    let pendingChangeId: string | null = null;
    let appliedRevision = 0;
    const view = new DashboardView(el, {
      onChange: (change) => {
        pendingChangeId = String(Math.random());
        model.send({ type: "change", id: pendingChangeId, change });
      },
      requestMedia: (name, selection) => model.send({ type: "media", name, selection }),
      requestDetail: (zoom) => model.send({ type: "detail", zoom }),
    });

    function applyUpdate(): void {
      const { json, data, isComplete, changeId, revision } = model.get("update");
      if (!isComplete && !appliedRevision) return;
      appliedRevision = revision;
      const update: DashboardUpdate = JSON.parse(json);
      if (changeId === pendingChangeId) pendingChangeId = null;
      if (pendingChangeId) delete update.choices; // they would undo the user's later change
      view.applyUpdate(update, data);
    }

    model.on("change:update", applyUpdate);
    model.on("msg:custom", (header, [data]) => view.grid.applyFrame(header, data as DataView));
    applyUpdate();
    model.send({ type: "open", revision: appliedRevision });
    return () => {
      view.grid.destroy();
      viewCount -= 1;
      if (!viewCount) scheduleClose(model, true);
    };
  }

  return { initialize, render };
}
