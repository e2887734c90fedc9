// The live view of a stream: its progress, and figures that are redrawn as clusters close.
import { fetchJson, pollUntilDone } from "./api.js";
import { loadPlotly } from "./job-plots.js";
import { createCard, createElement, createPropertyList } from "./plots/dom.js";
import { FigureCard } from "./plots/figure.js";
import { formatInteger, formatWithPrefix } from "./plots/format.js";

const REFRESH_INTERVAL_MS = 1000;

/** Returns the batches and the counters of the stream `job` so far. */
export function createStreamCard({ stream }) {
  const { counters, batch_count: batchCount, missing_batch: missingBatch } = stream;
  const total = batchCount === null ? "" : ` of ${formatInteger(batchCount)}`;
  const properties = createPropertyList([
    ["Batches", formatInteger(stream.received_count) + total],
    ["Missing batch", missingBatch === null ? null : formatInteger(missingBatch)],
    ["Waiting", formatWithPrefix(stream.waiting_bytes, "B")],
    ["Hits", formatInteger(counters.hits_in)],
    ["Closed clusters", formatInteger(counters.clusters)],
    ["Hits lost to overflow", formatInteger(counters.hits_overflow)],
    ["Clusters lost to overflow", formatInteger(counters.cluster_overflow)],
    ["Peaks lost to overflow", counters.peaks ? formatInteger(counters.peak_overflow) : null],
  ]);
  const hasOverflow = counters.hits_overflow + counters.cluster_overflow + counters.peak_overflow > 0;
  return createCard(batchCount === null ? "Open stream" : "Closed stream", properties, hasOverflow ? "alarm" : null);
}

/** Draws the figures of the stream `job` in `parent`, and refreshes them until `hasEnded()` or `signal`. */
export async function showLiveView(parent, job, hasEnded, signal) {
  const [grid, errorArea, cards] = [createElement("div.figures"), createElement("div"), new Map()];
  parent.replaceChildren(errorArea, grid);
  await loadPlotly();
  const refreshFigures = async () => {
    const isLast = hasEnded();
    const { figures } = await fetchJson(`v1/jobs/${job.id}/live`, signal);
    for (const [index, figure] of figures.entries()) {
      signal.throwIfAborted();
      let card = cards.get(figure.name);
      if (!card) {
        cards.set(figure.name, (card = new FigureCard(figure, { signal, sourceName: job.name })));
        grid.insertBefore(card.element, grid.children[index] ?? null);
      } else if (figure.scales) {
        // The scale that the card shows stays, because the user may have chosen it.
        figure.layout.yaxis = figure.scales[card.figure.layout.yaxis.type];
      }
      await card.draw(figure);
    }
    if (isLast) parent.dataset.complete = "";
    return isLast;
  };
  await pollUntilDone(refreshFigures, { intervalMs: REFRESH_INTERVAL_MS, signal, errorArea });
}
