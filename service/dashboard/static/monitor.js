// Polls the service's totals on every page, for the banner and for the overview's rates.
import { fetchJson, pollUntilDone } from "./api.js";
import { createElement, updateChildren } from "./plots/dom.js";

export const HISTORY_S = 120;
const NO_WORKER_MESSAGE =
  "No worker is alive. Jobs and plots wait in the queue until one starts: run hitmill worker.";

/** The recent totals, oldest first, each with its `time` in seconds. A new one dispatches "totals". */
export const samples = [];

export function startMonitor() {
  const banner = document.getElementById("banner");
  const showBanner = (text) => updateChildren(banner, text && createElement("p", {}, text));
  const sampleTotals = async () => {
    try {
      recordSample(await fetchJson("v1/totals"));
      showBanner(samples.at(-1).workers ? null : NO_WORKER_MESSAGE);
      document.body.classList.remove("stale");
    } catch (error) {
      showBanner(`${error.message} The page may be out of date. Retrying…`);
      document.body.classList.add("stale");
    }
  };
  pollUntilDone(sampleTotals, { intervalMs: 1000 });
}

/** Returns the hits per second over the `windowS` seconds up to sample `endIndex`, or null for sample 0. */
export function computeHitRate(windowS, endIndex = samples.length - 1) {
  if (endIndex < 1) return null;
  const end = samples[endIndex];
  const start = samples.find((sample, index) => sample.time >= end.time - windowS || index === endIndex - 1);
  return (end.hits_in - start.hits_in) / (end.time - start.time);
}

function recordSample(totals) {
  const time = performance.now() / 1000;
  if (totals.hits_in < samples.at(-1)?.hits_in) samples.length = 0; // Redis was flushed.
  samples.push({ ...totals, time });
  while (samples[0].time < time - HISTORY_S) samples.shift();
  dispatchEvent(new Event("totals"));
}
