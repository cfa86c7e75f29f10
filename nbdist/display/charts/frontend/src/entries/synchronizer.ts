/** Copies the kernel's records of cells into a page that did not run them. It has no view. */

import type { InitializeProps } from "@anywidget/types";
import type { CellListChange, CodeCell, WidgetManager } from "../jupyterlab";

type Change =
  | { kind: "reset"; outputs: object[] }
  | { kind: "adopt"; outputs?: object[] } // `outputs` replace the saved ones, unless cleared
  | { kind: "add"; output: object }
  | { kind: "set"; index: number; output: object }
  | { kind: "status" };

interface Message {
  request_id: string;
  session_id: string;
  cell_id: string;
  execution_count: number;
  revision: number;
  is_finished: boolean;
  change: Change;
}

// Stored on the cell, because each new widget gets a new instance of this module.
const VERSION = Symbol.for("nbdist.version");
type VersionedCell = CodeCell & { [VERSION]?: string };

/** Returns whether `cell` is now at the revision of `message`. */
function applyChange(cell: VersionedCell, message: Message): boolean {
  const { change, request_id, revision } = message;
  const version = `${request_id}:${revision}`;
  if (cell.executionState === "running") return false; // this page has run it again
  if (cell[VERSION] === version) return true;
  if (
    change.kind === "reset" ||
    (change.kind === "adopt" && change.outputs && cell.outputs.length)
  ) {
    cell.outputs.clear();
    cell.trusted = true; // as after an execution, since the kernel has produced all its outputs
    cell.executionCount = message.execution_count;
    for (const output of change.outputs ?? []) cell.outputs.add(output);
  } else if (change.kind !== "adopt" && cell[VERSION] !== `${request_id}:${revision - 1}`) {
    return false;
  } else if (change.kind === "add") {
    cell.outputs.add(change.output);
  } else if (change.kind === "set" && change.index < cell.outputs.length) {
    cell.outputs.set(change.index, change.output);
  }
  cell[VERSION] = version;
  return true;
}

function initialize({ model }: InitializeProps) {
  const manager = model.widget_manager as unknown as WidgetManager;
  const { context, kernel } = manager;
  if (!context || !kernel) return;
  const unsavedRequestIds = new Set<string>();
  let savingRequestIds: string[] = [];
  const sendMessage = (kind: "connect" | "revert" | "shown" | "saved", request_id?: string) =>
    model.send({ kind, request_id, session_id: kernel.clientId });

  model.on("msg:custom", (message: Message) => {
    const cell = Iterator.from(context.model.cells).find(({ id }) => id === message.cell_id);
    if (cell?.type !== "code") return;
    const isCurrent = message.session_id === kernel.clientId || applyChange(cell, message);
    if (isCurrent && message.is_finished && !unsavedRequestIds.has(message.request_id)) {
      unsavedRequestIds.add(message.request_id);
      sendMessage("shown", message.request_id);
    }
  });

  function reportSave(_: unknown, state: string) {
    if (state === "started") savingRequestIds = [...unsavedRequestIds];
    if (state !== "completed") return;
    for (const requestId of savingRequestIds) {
      unsavedRequestIds.delete(requestId);
      sendMessage("saved", requestId);
    }
  }
  /** Only "Reload Notebook from Disk" adds all cells at once. */
  const reportRevert = (_: unknown, { type, newValues }: CellListChange) => {
    if (type === "add" && newValues.length === context.model.cells.length) sendMessage("revert");
  };
  // JupyterLab disconnects widgets when their kernel restarts, but not when it is shut down.
  const disconnectWidgets = () => manager.disconnect();

  context.saveState.connect(reportSave);
  context.model.cells.changed.connect(reportRevert);
  kernel.disposed.connect(disconnectWidgets);
  sendMessage("connect");
  return () => {
    context.saveState.disconnect(reportSave);
    context.model.cells.changed.disconnect(reportRevert);
    kernel.disposed.disconnect(disconnectWidgets);
  };
}

export default { initialize };
