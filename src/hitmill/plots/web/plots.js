// Lays out a result's plots, for the dashboard and for the report. Plotly must be loaded.
import { createBinsForm, createChoiceSelect } from "./bins.js";
import { createElement, updateChildren } from "./dom.js";
import { FigureCard } from "./figure.js";
import { Viewer } from "./views.js";

/**
 * Draws the `figures` and the `page` of views into `parent`.
 *
 * @param options.signal Stops the drawing and frees Plotly's memory when it aborts.
 * @param options.sourceName The name of the input, for saved images.
 * @param options.position The view to show first, or {} for the default.
 * @param options.onViewChange Called with the position of each view that the user selects.
 * @param options.fetchPage Optional. `fetchPage(position, backwards, showProgress)` returns another page.
 * @param options.fetchFigure Optional. `fetchFigure(name, values)` returns a figure with other bins.
 */
export async function showPlots(parent, { figures, page }, options) {
  const cards = figures.map((figure) => createFigureCard(figure, options));
  // The event display goes beside the first figure if that has half the width, and otherwise first.
  if (page.views.length) cards.splice(figures[0]?.size === "half" ? 1 : 0, 0, new Viewer(page, options));
  if (cards.length)
    parent.replaceChildren(
      createElement(
        "div.figures",
        {},
        cards.map((card) => card.element),
      ),
    );
  else updateChildren(parent, createElement("p.card.muted", {}, "There is nothing to plot."));
  for (const card of cards) {
    if (options.signal.aborted) return;
    await card.draw();
    await new Promise((resolve) => setTimeout(resolve)); // Lets the browser paint and handle input.
  }
  parent.dataset.complete = "";
}

function createFigureCard(figure, options) {
  const showFigure = (other) => card.replaceFigure(other);
  let controls = null;
  if (figure.choices) controls = createChoiceSelect(figure, showFigure);
  else if (figure.settings && options.fetchFigure)
    controls = createBinsForm(figure, options.fetchFigure, showFigure);
  const card = new FigureCard(figure, options, controls);
  return card;
}
