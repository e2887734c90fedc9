// Requests a job's plots, shows the worker's progress, and draws them.
import { ServiceError, buildUrl, createErrorCard, pollUntilDone, sendRequest } from "./api.js";
import { createProgressBar } from "./job-display.js";
import { createButton, createElement, updateChildren } from "./plots/dom.js";
import { createSettingsList } from "./plots/outcome.js";
import { showPlots } from "./plots/plots.js";

const LONG_POLL_S = 0.4;
let plotlyPromise = null;

/** Loads Plotly once, retrying while the service is unavailable. It is large, so only drawing waits for it. */
export function loadPlotly() {
  const appendScript = () =>
    new Promise((resolve, reject) => {
      const onerror = ({ target }) => {
        target.remove();
        reject(new ServiceError(0));
      };
      document.head.append(
        createElement("script", { src: "static/plotly/plotly.min.js", onload: () => resolve(true), onerror }),
      );
    });
  return (plotlyPromise ??= pollUntilDone(appendScript, {}));
}

/** Shows the plots of `job` in `parent`, with the event display at `position`. */
export async function showJobPlots(parent, job, position, signal) {
  const showStatus = (text, fraction) =>
    updateChildren(parent, createElement("div.card.row", {}, createProgressBar("Plots", fraction), text));
  const showProgress = (fraction, state) =>
    showStatus(
      state === "queued"
        ? "The plots are waiting for a worker"
        : `Binning the hits for the plots, ${Math.round(100 * fraction)}%`,
      fraction,
    );
  showStatus("Fetching the plots");
  try {
    const [plots] = await Promise.all([
      fetchWhenBuilt(`v1/jobs/${job.id}/plots`, {}, showProgress, signal),
      loadPlotly(),
    ]);
    signal.throwIfAborted();
    updateChildren(
      document.getElementById("all-settings"),
      createElement(
        "details",
        {},
        createElement("summary", {}, "All that were used"),
        createSettingsList(plots.settings),
      ),
    );
    await showPlots(parent, plots, {
      signal,
      sourceName: job.name,
      position,
      onViewChange: (shown) => history.replaceState(null, "", buildUrl(`#/jobs/${job.id}`, shown)),
      fetchPage: (start, backwards, onProgress) =>
        fetchWhenBuilt(`v1/jobs/${job.id}/views`, { ...start, backwards }, onProgress, signal),
      fetchFigure: (name, bins) => fetchWhenBuilt(`v1/jobs/${job.id}/plots/${name}`, bins, () => {}, signal),
    });
  } catch (error) {
    const retryButton = createButton("Try again", () => showJobPlots(parent, job, position, signal));
    updateChildren(parent, createErrorCard(error, retryButton));
  }
}

/** Polls a route that responds with 202 and a progress until a worker has built its JSON, and returns that. */
async function fetchWhenBuilt(path, query, onProgress, signal) {
  let body;
  const fetchOnce = async () => {
    const response = await sendRequest(buildUrl(path, { ...query, wait: LONG_POLL_S }), { signal });
    body = await response.json();
    if (response.status === 202) onProgress(body.progress, body.state);
    return response.status !== 202;
  };
  await pollUntilDone(fetchOnce, { signal });
  signal.throwIfAborted();
  return body;
}
