// Fills the self-contained report from its inline JSON.
import { createCard, createElement, createNote } from "./dom.js";
import { formatCount, parseExactJson } from "./format.js";
import {
  createCountersCard,
  createOverflowCard,
  createSettingsList,
  createStagesCard,
  createWarningsCard,
} from "./outcome.js";
import { showPlots } from "./plots.js";

const content = parseExactJson(document.getElementById("content").textContent);
const { counters, plots } = content;
const plotsArea = createElement("div", { id: "plots" });

document.title = content.title;
document.body.append(
  createElement(
    "main",
    {},
    createElement("h1", {}, content.title),
    createNote(`${formatCount(counters.hits_in, "hit")} to ${formatCount(counters.clusters, "cluster")}`),
    createOverflowCard(counters),
    createWarningsCard(content),
    Boolean(content.remark) && createElement("p.card", {}, content.remark),
    plotsArea,
    createElement(
      "div.cards",
      {},
      createCountersCard(counters),
      createStagesCard(content),
      createCard("Settings", createSettingsList(plots.settings)),
    ),
  ),
);
showPlots(plotsArea, plots, {
  signal: new AbortController().signal,
  sourceName: content.title,
  position: Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
  // A notebook's iframe has no URL of its own.
  onViewChange: (position) =>
    window === top && history.replaceState(null, "", `#${new URLSearchParams(position)}`),
});
