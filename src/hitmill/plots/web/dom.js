// Builds DOM elements. Strings always become text nodes, so no input is ever parsed as markup.

/** Returns an element from "tag.class.class", its attributes and "on…" listeners, and its children. */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Replaces the children of `parent` if they differ. Focus and open `details` are restored by id. */
export function updateChildren(parent, ...children) {
  const staging = createElement("div", {}, ...children);
  for (const details of staging.querySelectorAll("details[id]")) {
    details.open = document.getElementById(details.id)?.open ?? details.open;
  }
  const [oldNodes, newNodes] = [[...parent.childNodes], [...staging.childNodes]];
  if (oldNodes.length === newNodes.length && oldNodes.every((node, i) => node.isEqualNode(newNodes[i])))
    return;
  const focusedId = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...newNodes);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
}

/** Returns a small button that does not submit its form. */
export function createButton(text, onclick, attributes = {}) {
  return createElement("button.small", { type: "button", onclick, ...attributes }, text);
}

/** Returns a scrollable table. A heading that starts with ">" makes its column right-aligned. */
export function createTable(headings, rows) {
  const createRow = (tag, cells, attributes = {}) =>
    createElement(
      "tr",
      {},
      cells.map((cell, i) =>
        createElement(headings[i].startsWith(">") ? `${tag}.number` : tag, attributes, cell),
      ),
    );
  const head = createRow(
    "th",
    headings.map((heading) => heading.replace(">", "")),
    { scope: "col" },
  );
  const body = rows.map((row) => createRow("td", row));
  const sections = [createElement("thead", {}, head), createElement("tbody", {}, body)];
  return createElement("div.scrollable", {}, createElement("table", {}, sections));
}

/** Returns a definition list of [name, value] `pairs`. Pairs whose value is null are omitted. */
export function createPropertyList(pairs) {
  const items = pairs
    .filter(([, value]) => value != null)
    .map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl.properties", {}, items);
}

/** Returns labelled horizontal bars. Each row is {name, fraction, text, isError}. */
export function createBarList(rows) {
  const items = rows.map(({ name, fraction, text, isError }) => {
    const fill = createElement(isError ? "span.error-fill" : "span");
    fill.style.width = fraction ? `max(2px, ${100 * fraction}%)` : 0;
    return [
      createElement("dt", {}, name),
      createElement("dd.bar", { "aria-hidden": "true" }, fill),
      createElement("dd.number", {}, text),
    ];
  });
  return createElement("dl.bars", {}, items);
}

/** Returns a titled card. `variant` is an optional extra class, such as "alarm". */
export function createCard(title, children, variant = null) {
  const selector = variant ? `section.card.${variant}` : "section.card";
  return createElement(selector, { "aria-label": title }, createElement("h2", {}, title), children);
}

/** Returns a paragraph of secondary text. */
export function createNote(...children) {
  return createElement("p.muted", {}, children);
}
