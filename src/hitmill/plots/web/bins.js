// The form in which the user sets the bins of the centroid map or of the time of flight.
import { createElement, updateChildren } from "./dom.js";

/**
 * Returns a form for the `settings` of `figure`. Each is {name, label, example}.
 *
 * @param fetchFigure `fetchFigure(name, values)` returns the figure with other bins.
 * @param showFigure Called with that figure.
 */
export function createBinsForm(figure, fetchFigure, showFigure) {
  const status = createElement("span.status", { role: "status" });
  const labels = figure.settings.map(({ name, label, example }) =>
    createElement(
      "label",
      {},
      label,
      createElement("input", { name, placeholder: example, size: example.length + 1, autocomplete: "off" }),
    ),
  );
  let requestCount = 0;
  const onsubmit = async (event) => {
    event.preventDefault();
    const values = [...new FormData(event.target)].filter(([, value]) => value.trim());
    const requestNumber = ++requestCount;
    updateChildren(status, "Binning");
    let result, message;
    try {
      result = await fetchFigure(figure.name, Object.fromEntries(values));
    } catch (error) {
      message = error.message;
    }
    if (requestNumber !== requestCount) return; // A later request decides what is shown.
    updateChildren(status, message);
    if (result) showFigure(result);
  };
  return createElement("form.bins", { onsubmit }, labels, createElement("button.small", {}, "Apply"), status);
}

/** Returns a selector among the `choices` of `figure`. Each is [label, figure], with null for `figure` itself. */
export function createChoiceSelect(figure, showFigure) {
  const onchange = ({ target }) => showFigure(figure.choices[target.selectedIndex][1] ?? figure);
  const options = figure.choices.map(([label]) => createElement("option", {}, label));
  const select = createElement("select", { onchange }, options);
  return createElement("div.bins", {}, createElement("label", {}, "Modules", select));
}
