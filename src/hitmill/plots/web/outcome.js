// Cards for the outcome of a job or a report: counters, overflows, warnings, stage times and settings.
import {
  createBarList,
  createCard,
  createElement,
  createNote,
  createPropertyList,
  createTable,
} from "./dom.js";
import { formatCount, formatDuration, formatInteger } from "./format.js";

const HIT_CATEGORIES = {
  hits_clustered: "In clusters",
  hits_cut: "In clusters that were cut",
  hits_below_threshold: "Below the threshold",
  hits_masked: "Masked",
  hits_duplicate: "Dropped as duplicates",
  hits_invalid: "In an invalid module",
  hits_overflow: "Lost to overflow",
};

/** Returns the number of hits in each category or, if the counters have no categories, the totals. */
export function createCountersCard(counters) {
  const { hits_in: hitCount, clusters: clusterCount } = counters;
  if (!hitCount) return createCard("Where every hit went", createNote("The input has no hits."));
  // Clusters that share hits, as in a TPC, leave the categories at 0.
  if (Object.keys(HIT_CATEGORIES).every((name) => !counters[name])) {
    const hasPeaks = counters.peaks + counters.peak_overflow > 0;
    const totals = [
      ["Hits", formatInteger(hitCount)],
      ["Peaks", hasPeaks ? formatInteger(counters.peaks) : null],
      ["Peaks lost to overflow", hasPeaks ? formatInteger(counters.peak_overflow) : null],
      ["Clusters lost to overflow", formatInteger(counters.cluster_overflow)],
      ["Clusters", formatInteger(clusterCount)],
    ];
    return createCard("From hits to clusters", createPropertyList(totals));
  }
  const rows = Object.entries(HIT_CATEGORIES)
    .filter(([key]) => key in counters)
    .map(([key, name]) => ({
      name,
      fraction: counters[key] / hitCount,
      text: formatInteger(counters[key]),
      isError: key === "hits_overflow",
    }));
  const meanSize = (counters.hits_clustered / clusterCount).toFixed(2);
  const note = clusterCount > 0 && createNote(`A cluster has ${meanSize} hits on average.`);
  return createCard("Where every hit went", [createBarList(rows), note]);
}

/** Returns the stage times, or null if there are none. A report has no `run_s` or `queued_s`. */
export function createStagesCard({ stages_s: stagesS, run_s: runS, queued_s: queuedS }) {
  const stages = Object.entries(stagesS);
  if (!stages.length) return null;
  const longestS = Math.max(...Object.values(stagesS));
  const rows = stages.map(([name, seconds]) => ({
    name: name.replaceAll("_", "-"),
    fraction: seconds / longestS,
    text: formatDuration(seconds),
  }));
  const totalS = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  const note = createNote(
    `The stages sum to ${formatDuration(totalS)}`,
    runS != null &&
      `; the job ran for ${formatDuration(runS)} after ${formatDuration(queuedS ?? 0)} in the queue`,
    ". Batches and parts run in parallel and each adds its own time, so the sum can exceed the run time.",
  );
  return createCard("Time per stage", [createBarList(rows), note]);
}

/** Returns the warnings and the unused columns, or null if there are none. */
export function createWarningsCard({ warnings, unused_columns: unusedColumns }) {
  if (!warnings.length && !unusedColumns.length) return null;
  const items = [
    ...warnings.map((warning) => createElement("p", {}, warning)),
    unusedColumns.length > 0 && createElement("p", {}, `Unused columns: ${unusedColumns.join(", ")}`),
  ];
  return createCard(
    warnings.length ? "Warnings" : "About the input",
    items,
    warnings.length ? "warning" : null,
  );
}

export function createSettingsList(settings) {
  const formatValue = (value) =>
    typeof value === "object" ? (value ? JSON.stringify(value) : "none") : String(value);
  return createPropertyList(Object.entries(settings).map(([name, value]) => [name, formatValue(value)]));
}

/** Returns what overflows lost, such as "3 peaks and 1 cluster", or "". */
export function describeLosses({ peak_overflow: peakCount, cluster_overflow: clusterCount }) {
  return [peakCount && formatCount(peakCount, "peak"), clusterCount && formatCount(clusterCount, "cluster")]
    .filter(Boolean)
    .join(" and ");
}

/** Returns the table of overflows, or null if there is none. */
export function createOverflowCard(counters) {
  if (!describeLosses(counters)) return null;
  const { overflows } = counters;
  const idHeadings = overflows.some((overflow) => overflow.sector !== null) ? ["Event", "Sector"] : ["Event"];
  const rows = overflows.map((overflow) => [
    `max_${overflow.kind}s`,
    ...idHeadings.map((heading) => String(overflow[heading.toLowerCase()])),
    ...[overflow.needed, overflow.capacity, overflow.needed - overflow.capacity].map(formatInteger),
  ]);
  const table = createTable(["Buffer", ...idHeadings, ">Needed", ">Capacity", ">Lost"], rows);
  table.classList.add("compact");
  table.tabIndex = 0;
  const advice = createElement(
    "p",
    {},
    `Fixed buffers lost ${describeLosses(counters)}. Raise or remove the limit to keep them.`,
    overflows.length === 100 && " The first 100 overflows are listed.",
  );
  return createCard("Overflow: the result is incomplete", [advice, table], "alarm");
}
