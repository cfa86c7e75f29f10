/**
 * The members of JupyterLab's widget manager that the synchronizer uses. They are public in
 * JupyterLab, but anywidget does not guarantee access to them, and other front ends lack them.
 */

import type { AnyModel } from "@anywidget/types";

interface Signal<T> {
  connect(slot: (sender: unknown, value: T) => void): void;
  disconnect(slot: (sender: unknown, value: T) => void): void;
}

export interface CodeCell {
  readonly id: string;
  readonly type: string;
  readonly executionState: "running" | "idle";
  readonly outputs: {
    readonly length: number;
    add(output: object): void;
    set(index: number, output: object): void;
    clear(): void;
  };
  executionCount: number | null;
  trusted: boolean;
}

export interface CellListChange {
  readonly type: string;
  readonly newValues: readonly unknown[];
}

export interface WidgetManager {
  readonly kernel?: { readonly clientId: string; readonly disposed: Signal<void> };
  readonly context?: {
    readonly model: {
      readonly cells: Iterable<CodeCell> & {
        readonly length: number;
        readonly changed: Signal<CellListChange>;
      };
    };
    readonly saveState: Signal<"started" | "failed" | "completed">;
  };
  /** Marks every widget as having no kernel. */
  disconnect(): void;
}

/**
 * Marks a view when it loses its kernel, so that `LiveDisplay` shows its fallback. ipywidgets does
 * that for other views, but anywidget removes the listener.
 */
export function markOnDisconnect(model: Pick<AnyModel, "on">, view: HTMLElement): void {
  model.on("comm_live_update", () => view.classList.add("jupyter-widgets-disconnected"));
}
