/** `text` is never parsed as HTML. */
export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  text = "",
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

/** Edits the text node in place, since a new node makes the page match its `:has` rules again. */
export function setText(element: HTMLElement, text: string): void {
  const node = element.firstChild ?? element.appendChild(new Text());
  if (node.nodeValue !== text) node.nodeValue = text;
}

/** The page has one style sheet for each `name`, however many widgets install it. */
export function installStyle(name: string, cssText: string): void {
  const id = `nbdist-style-${name}`;
  const style = document.getElementById(id) ?? document.head.appendChild(createElement("style"));
  style.id = id;
  setText(style, cssText);
}
