// The live list of jobs. Its filters and its page are in the URL, so they survive a reload.
import { buildUrl, fetchJson, pollUntilDone } from "./api.js";
import {
  createProgressBar,
  createStateBadge,
  createTagLinks,
  createTimestamp,
  isLive,
} from "./job-display.js";
import { samples } from "./monitor.js";
import { createButton, createCard, createElement, createTable, updateChildren } from "./plots/dom.js";
import { formatCount, formatDuration, formatInteger, formatWithPrefix } from "./plots/format.js";
import { describeLosses } from "./plots/outcome.js";

const JOBS_PER_PAGE = 15;
const HEADINGS = ["Name", "State", ">Hits", ">Clusters", ">Size", ">Run time", ">Submitted"];
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
/** The query parameters that each filter button sets. */
const STATE_FILTERS = {
  all: { state: null, complete: null },
  ...Object.fromEntries(STATES.map((state) => [state, { state, complete: null }])),
  overflow: { state: null, complete: "false" },
};
const URL_STORAGE_KEY = "hitmill-job-list";

/** Returns the URL of the list as this tab last showed it. */
export function getJobListUrl() {
  return sessionStorage.getItem(URL_STORAGE_KEY) ?? "#/";
}

/** Returns the list's card, filtered by the URLSearchParams `query`. It refreshes until `signal` aborts. */
export function createJobList(query, signal) {
  let filters = Object.fromEntries(
    ["state", "complete", "name", "tag"].map((name) => [name, query.get(name) || null]),
  );
  // The `before` cursor of each page after the first, up to the current one.
  let cursors = query.get("before")?.match(/\d+/g) ?? [];
  const stateButtons = createElement("div.row", { role: "group", "aria-label": "Filter by state" });
  const [errorArea, list, pager] = ["div", "div.jobs", "div.row.pager"].map((selector) =>
    createElement(selector),
  );

  async function refreshList() {
    const requested = { filters, cursors };
    const page = await fetchJson(
      buildUrl("v1/jobs", { ...filters, before: cursors.at(-1), limit: JOBS_PER_PAGE }),
      signal,
    );
    if (requested.filters !== filters || requested.cursors !== cursors) return;
    // The last job of this page was deleted or has expired.
    if (!page.jobs.length && cursors.length) return selectPage(filters, cursors.slice(0, -1));
    showStateButtons();
    updateChildren(
      list,
      page.jobs.length ? createTable(HEADINGS, page.jobs.map(createJobRow)) : createEmptyMessage(filters),
    );
    updateChildren(pager, (page.next !== null || cursors.length > 0) && createPageButtons(page));
  }

  function selectPage(newFilters, newCursors) {
    [filters, cursors] = [newFilters, newCursors];
    if (signal.aborted) return;
    history.replaceState(null, "", buildUrl("#/", { ...filters, before: cursors.join("-") || null }));
    sessionStorage.setItem(URL_STORAGE_KEY, location.hash);
    refreshList().catch(() => {}); // The next poll retries and shows the error.
  }

  function showStateButtons() {
    const buttons = Object.entries(STATE_FILTERS).map(([name, filter]) => {
      const jobCount = samples.at(-1)?.stored[name];
      const isSelected = filter.state === filters.state && filter.complete === filters.complete;
      return createButton(
        [name, jobCount > 0 && createElement("span.muted", {}, ` ${formatInteger(jobCount)}`)],
        () => selectPage({ ...filters, ...filter }, []),
        { id: `filter-${name}`, "aria-pressed": String(isSelected) },
      );
    });
    updateChildren(stateButtons, buttons);
  }

  function createTextFilter(name) {
    return createElement("input", {
      type: "search",
      value: filters[name],
      placeholder: `exact ${name}`,
      "aria-label": `Filter by ${name}`,
      oninput: ({ target }) => selectPage({ ...filters, [name]: target.value.trim() || null }, []),
    });
  }

  function createPageButtons({ next, total }) {
    // `value` makes updateChildren replace a button whose target has changed.
    const createPageButton = (text, isEnabled, newCursors) =>
      createButton(text, () => isEnabled && selectPage(filters, newCursors), {
        id: text,
        "aria-disabled": String(!isEnabled),
        value: newCursors.join("-"),
      });
    return [
      createElement("span.muted", {}, `Page ${cursors.length + 1}; ${formatCount(total, "job")} in all`),
      createPageButton("Newer", cursors.length > 0, cursors.slice(0, -1)),
      createPageButton("Older", next !== null, [...cursors, next]),
    ];
  }

  sessionStorage.setItem(URL_STORAGE_KEY, buildUrl("#/", Object.fromEntries(query)));
  showStateButtons();
  pollUntilDone(refreshList, { intervalMs: 1000, signal, errorArea });
  const textFilters = createElement("div.row", {}, ["name", "tag"].map(createTextFilter));
  return createCard("Jobs", [
    createElement("div.row.filters", {}, stateButtons, textFilters),
    errorArea,
    list,
    pager,
  ]);
}

function createJobRow(job) {
  const summary =
    job.error ?? (job.complete === false ? `lost ${describeLosses(job.counters)}` : job.warnings.join(" "));
  const detail = isLive(job)
    ? createProgressBar("Progress", job.progress)
    : createElement("span.outcome-summary", { title: summary }, summary);
  return [
    [
      createElement("a.name", { id: `job-${job.id}`, href: `#/jobs/${job.id}` }, job.name),
      createTagLinks(job),
    ],
    createElement("span.row", {}, createStateBadge(job), detail),
    job.counters && formatInteger(job.counters.hits_in),
    job.counters && formatInteger(job.counters.clusters),
    formatWithPrefix(job.input_bytes, "B"),
    formatDuration(job.run_s),
    createTimestamp(job.created_at),
  ];
}

function createEmptyMessage(filters) {
  if (Object.values(filters).some(Boolean))
    return createElement(
      "p.empty",
      {},
      "No stored job matches the filters. Expired and deleted jobs are not listed.",
    );
  const link = createElement(
    "a",
    { id: "first-job", href: "#/submit" },
    "Submit a file or a simulated example",
  );
  return createElement("p.empty", {}, "There are no jobs yet. ", link, ".");
}
