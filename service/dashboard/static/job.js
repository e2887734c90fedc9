// A job's page: its progress while it is live, and then its result.
import { buildUrl, createErrorCard, fetchJson, getSchemas, pollUntilDone, sendRequest } from "./api.js";
import { createDownloadsCard } from "./downloads.js";
import {
  createProgressBar,
  createStateBadge,
  createTagLinks,
  createTimestamp,
  isLive,
  setTitle,
} from "./job-display.js";
import { getJobListUrl } from "./job-list.js";
import { loadPlotly, showJobPlots } from "./job-plots.js";
import {
  createButton,
  createCard,
  createElement,
  createNote,
  createPropertyList,
  updateChildren,
} from "./plots/dom.js";
import { formatCount, formatDuration, formatInteger, formatWithPrefix } from "./plots/format.js";
import {
  createCountersCard,
  createOverflowCard,
  createStagesCard,
  createWarningsCard,
} from "./plots/outcome.js";
import { createRepeatCard } from "./repeat.js";
import { createRerunCard } from "./rerun.js";
import { createStreamCard, showLiveView } from "./stream.js";

const LONG_POLL_S = 0.3;
const MIN_ERROR_DISPLAY_MS = 3000;
const ERROR_ADVICE = {
  input: "The cause is in the file or the settings, so the same request would fail again.",
  service: "The cause is in the service, not in the input. Running the job again may succeed.",
};

/** Shows the job `id` in `main` until `signal` aborts. The URLSearchParams `query` is the view's position. */
export function showJobPage(main, id, query, signal) {
  const heading = createElement("div.heading");
  const [errorArea, actionErrorArea, rerunArea] = [
    createElement("div"),
    createElement("div"),
    createElement("div"),
  ];
  const [statusArea, outcomeCards, recordCards] = [
    createElement("div.stack", { id: "status" }),
    createElement("div.cards"),
    createElement("div.cards"),
  ];
  const plotsArea = createElement("div", { id: "plots" });
  main.append(
    heading,
    errorArea,
    actionErrorArea,
    statusArea,
    rerunArea,
    outcomeCards,
    plotsArea,
    recordCards,
  );
  const showError = (error) => signal.aborted || showActionError(actionErrorArea, error, signal);
  loadPlotly();

  let wait = 0;
  let latestJob = null;
  const refreshPage = async () => {
    let job, schemas;
    try {
      [job, schemas] = await Promise.all([
        fetchJson(buildUrl(`v1/jobs/${id}`, { wait }), signal),
        getSchemas(),
      ]);
    } catch (error) {
      // After any other error the job may still be running.
      if (error.status !== 404) throw error;
      showJobNotFound(main, error);
      return true;
    }
    signal.throwIfAborted();
    wait = LONG_POLL_S;
    if (job.stream && !latestJob) showLiveView(plotsArea, job, () => !isLive(latestJob), signal);
    latestJob = job;
    setTitle(job.name);
    updateChildren(
      heading,
      createElement("h1", {}, job.name),
      createStateBadge(job),
      createTagLinks(job),
      createElement("span.muted.summary", {}, summariseJob(job)),
      createRemoveButton(job, showError),
    );
    updateChildren(statusArea, createStatusCard(job), createWarningsCard(job));
    updateChildren(
      outcomeCards,
      job.kind !== "resolve" && job.counters && createCountersCard(job.counters),
      createStagesCard(job),
      createSettingsCard(job),
      job.tables.length > 0 && createDownloadsCard(job, schemas.formats, showError),
    );
    updateChildren(
      recordCards,
      createRecordCard(job),
      ["cluster", "resolve"].includes(job.kind) && createRepeatCard(job),
    );
    if (isLive(job)) return false;
    if (job.kind === "cluster") {
      rerunArea.replaceChildren(createRerunCard(job, schemas));
      if (job.state === "succeeded") showJobPlots(plotsArea, job, Object.fromEntries(query), signal);
    }
    return true;
  };
  pollUntilDone(refreshPage, { signal, errorArea });
}

/** Shows the error of a click. A transient one is removed once the service responds again. */
function showActionError(area, error, signal) {
  const card = createErrorCard(
    error,
    createButton("Dismiss", () => card.remove()),
  );
  area.replaceChildren(card);
  const removeOnRecovery = () => addEventListener("totals", () => card.remove(), { once: true, signal });
  if (error.isTransient) setTimeout(removeOnRecovery, MIN_ERROR_DISPLAY_MS);
}

function showJobNotFound(main, error) {
  setTitle("No such job");
  const link = createElement("a", { href: getJobListUrl() }, "See the jobs");
  updateChildren(
    main,
    createElement("h1", {}, "No such job"),
    createElement("p.card", {}, error.message, " ", link),
  );
}

function summariseJob({ counters, kind, device, run_s: runS }) {
  if (!counters) return "";
  const [input, output] = kind === "resolve" ? ["segment", "track"] : ["hit", "cluster"];
  return `${formatCount(counters.hits_in, input)} to ${formatCount(counters.clusters, output)} in ${formatDuration(runS)} on ${device}`;
}

function createRemoveButton(job, showError) {
  const cancelOnly = isLive(job);
  const onclick = async () => {
    if (!cancelOnly && !confirm("Delete this job, with its input and its result?")) return;
    try {
      await sendRequest(buildUrl(`v1/jobs/${job.id}`, { cancel_only: cancelOnly }), { method: "DELETE" });
      if (!cancelOnly) location.replace(getJobListUrl());
    } catch (error) {
      showError(error);
    }
  };
  // The ids differ so that the focus does not move from Cancel to Delete when the job ends.
  return createElement(
    "button",
    { id: cancelOnly ? "cancel" : "delete", onclick },
    cancelOnly ? "Cancel the job" : "Delete",
  );
}

function createStatusCard(job) {
  if (isLive(job) && job.stream) return createStreamCard(job);
  if (isLive(job)) {
    const text =
      job.state === "queued" ? "Waiting for a worker" : `Running, ${Math.round(100 * job.progress)}%`;
    return createElement("div.card.row", {}, createProgressBar("Job", job.progress), text);
  }
  if (job.state === "cancelled")
    return createElement("p.card", {}, "The job was cancelled, and has no result.");
  if (job.state === "succeeded") return createOverflowCard(job.counters);
  // The full message of a column error repeats what the role editor shows.
  const message = createElement("p", { role: "alert" }, job.column_mapping?.problem ?? job.error);
  return createCard("The job failed", [message, createNote(ERROR_ADVICE[job.error_kind])], "alarm");
}

function createSettingsCard({ settings, inputs, columns }) {
  const rows = [
    ...Object.entries(settings).map(([name, value]) => [name, String(value ?? "none")]),
    ...[...new Set(inputs)]
      .filter((name) => !["hits", "segments", "links"].includes(name))
      .map((name) => [name, "an uploaded file"]),
  ];
  const columnNames = Object.entries(columns).map(([role, sourceName]) =>
    role === sourceName ? role : `${role}=${sourceName}`,
  );
  return createCard("Settings", [
    createPropertyList([...rows, ["columns read", columnNames.join(", ") || null]]),
    createNote(rows.length ? "The others have their defaults." : "All have their defaults."),
    createElement("div", { id: "all-settings" }),
  ]);
}

function createRecordCard(job) {
  const properties = createPropertyList([
    ["Id", createElement("code", {}, job.id)],
    ["Input", formatWithPrefix(job.input_bytes, "B")],
    ["Submitted", createTimestamp(job.created_at)],
    ["Ended", createTimestamp(job.finished_at)],
    ["Kept until", createTimestamp(job.expires_at)],
    ["Worker", job.worker],
    ["Attempts", formatInteger(job.attempts)],
    ["Parts", job.parts > 1 ? formatInteger(job.parts) : null],
  ]);
  return createCard("Record", properties);
}
