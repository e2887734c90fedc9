// The first page: the service's totals, its jobs and its workers.
import { setTitle } from "./job-display.js";
import { createJobList } from "./job-list.js";
import { HISTORY_S, computeHitRate, samples } from "./monitor.js";
import { createElement, createNote, updateChildren } from "./plots/dom.js";
import { formatInteger, formatWithPrefix } from "./plots/format.js";
import { createWorkerList } from "./workers.js";

const RATE_WINDOW_S = 10;

/** Shows the overview in `main` until `signal` aborts. The URLSearchParams `query` filters the jobs. */
export function showOverviewPage(main, query, signal) {
  setTitle("Overview");
  const tiles = createElement("div.tiles");
  const refreshTiles = () => samples.length && updateChildren(tiles, createTiles(samples.at(-1)));
  addEventListener("totals", refreshTiles, { signal });
  refreshTiles();
  main.append(
    createElement("h1", {}, "Overview"),
    tiles,
    createJobList(query, signal),
    createWorkerList(signal),
  );
}

function createTiles(totals) {
  const rate = computeHitRate(RATE_WINDOW_S);
  const createOverflowTile = (title, lostCount, setting) => {
    const link = createElement(
      "a",
      { id: `overflow-${setting}`, href: "#/?complete=false" },
      "show the jobs",
    );
    return createTile(
      title,
      formatInteger(lostCount),
      lostCount ? [`lost to ${setting}: `, link] : "none lost",
      lostCount > 0,
    );
  };
  return [
    createTile(
      "Hits per second",
      [rate === null ? "–" : formatWithPrefix(rate), createSparkline()],
      `last ${RATE_WINDOW_S} s; ${formatWithPrefix(totals.hits_in)} hits in all`,
    ),
    createTile(
      "Queue",
      formatInteger(totals.queue_length),
      `${formatInteger(totals.stored.running ?? 0)} running`,
    ),
    createTile(
      "Workers",
      formatInteger(totals.workers),
      totals.workers ? "alive" : "none alive",
      !totals.workers,
    ),
    createOverflowTile("Peak overflow", totals.peak_overflow, "max_peaks"),
    createOverflowTile("Cluster overflow", totals.cluster_overflow, "max_clusters"),
  ];
}

function createTile(title, value, note, isAlarm = false) {
  const children = [createElement("h2", {}, title), createElement("p.value", {}, value), createNote(note)];
  return createElement(`section.card.tile${isAlarm ? ".alarm" : ""}`, { "aria-label": title }, children);
}

function createSparkline() {
  const rates = samples.map((_, index) => computeHitRate(RATE_WINDOW_S, index) ?? 0);
  const maxRate = Math.max(...rates, 1);
  const points = samples.map(
    ({ time }, index) => `${time - samples.at(-1).time},${1 - rates[index] / maxRate}`,
  );
  const [svg, line] = ["svg", "polyline"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", `${-HISTORY_S} -0.05 ${HISTORY_S} 1.1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return svg;
}
