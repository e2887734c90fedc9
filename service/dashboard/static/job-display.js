// Small elements that several pages use to display a job.
import { createElement } from "./plots/dom.js";

export function isLive(job) {
  return job.state === "queued" || job.state === "running";
}

/** Returns the ISO time `iso` in the user's time zone, with the date unless it is today, or null for null. */
export function createTimestamp(iso) {
  if (!iso) return null;
  const [date, time] = new Date(iso).toLocaleString("sv-SE").split(" ");
  const today = new Date().toLocaleDateString("sv-SE");
  return createElement("time", { datetime: iso }, date === today ? time : `${date} ${time}`);
}

export function createStateBadge(job) {
  const state = job.complete === false ? "overflow" : job.state;
  return createElement(`span.badge.${state}`, {}, state);
}

/** Returns a link for each of the job's tags, to the jobs that have it. */
export function createTagLinks(job) {
  return job.tags.map((tag, index) => [
    " ",
    createElement("a.tag", { id: `tag-${job.id}-${index}`, href: `#/?${new URLSearchParams({ tag })}` }, tag),
  ]);
}

/** Returns a progress bar, which is indeterminate if `fraction` is undefined. */
export function createProgressBar(label, fraction) {
  return createElement("progress", { "aria-label": label, max: 1, value: fraction });
}

export function setTitle(title) {
  document.title = `${title} · hitmill`;
}
