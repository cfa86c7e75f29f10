/** The widget of sweep/widget.py. */

import type { RenderProps } from "@anywidget/types";
import { markOnDisconnect } from "../jupyterlab";
import type { Message } from "../sweep/types";
import { SweepView } from "../sweep/view";

type Traits = Record<"snapshot" | "changes", Partial<Message>>;

function render({ model, el }: RenderProps<Traits>): () => void {
  markOnDisconnect(model, el);
  const view = new SweepView(el);
  const showMessages = () => {
    const messages = [model.get("snapshot"), model.get("changes")];
    view.applyMessages(messages.filter((message): message is Message => "json" in message));
  };
  model.on("change:snapshot", showMessages);
  model.on("change:changes", showMessages);
  showMessages();
  return () => view.destroy();
}

export default { render };
