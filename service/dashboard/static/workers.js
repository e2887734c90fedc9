// The live workers, with their devices and each kernel's launch geometry.
import { fetchJson, pollUntilDone } from "./api.js";
import { createTimestamp } from "./job-display.js";
import { createCard, createElement, createPropertyList, createTable, updateChildren } from "./plots/dom.js";
import { formatCount, formatInteger, formatWithPrefix } from "./plots/format.js";

/** Returns the card of the workers. It refreshes until `signal` aborts. */
export function createWorkerList(signal) {
  const [errorArea, list] = [createElement("div"), createElement("div.cards.workers")];
  const refreshList = async () => {
    const workers = await fetchJson("v1/workers", signal);
    updateChildren(
      list,
      workers.length ? workers.map(createWorkerPanel) : createElement("p.empty", {}, "No worker is alive."),
    );
  };
  pollUntilDone(refreshList, { intervalMs: 2000, signal, errorArea });
  return createCard("Workers and devices", [errorArea, list]);
}

function createWorkerPanel({ name, host, pid, threads, device, started_at: startedAt, jobs }) {
  const isGpu = device.kind === "gpu";
  const jobLinks = jobs.map((id) => [
    createElement("a", { id: `${name}-${id}`, href: `#/jobs/${id}` }, id.slice(0, 8)),
    " ",
  ]);
  const properties = createPropertyList([
    ["Device", `${device.name} (${device.arch})`],
    isGpu
      ? ["Multiprocessors", `${device.compute_units}, warps of ${device.warp_size}`]
      : ["Cores", formatInteger(device.compute_units)],
    ["Memory", device.memory_bytes && formatWithPrefix(device.memory_bytes, "B")],
    [
      "Launch geometry",
      isGpu ? null : `${formatCount(threads ?? device.compute_units, "thread")}, on cache-sized tiles`,
    ],
    ["Process", `${pid} on ${host}`],
    ["Started", createTimestamp(startedAt)],
    ["Working on", jobs.length ? jobLinks : null],
  ]);
  const heading = createElement(
    "div.row",
    {},
    createElement("h3", {}, name),
    createElement("span.badge", {}, device.kind.toUpperCase()),
    jobs.length ? createElement("span.badge.running", {}, "busy") : createElement("span.badge", {}, "idle"),
  );
  return createElement(
    "article.worker",
    {},
    heading,
    properties,
    device.kernels.length > 0 && createGeometryDetails(name, device),
  );
}

function createGeometryDetails(workerName, { kernels, tuned }) {
  const rows = kernels.map((plan) => [
    plan.name,
    formatInteger(plan.blocks),
    formatInteger(plan.threads),
    `(${plan.launch_bounds.join(", ")})`,
    formatInteger(plan.resident_blocks),
  ]);
  const title = `Launch geometry of ${formatCount(kernels.length, "kernel")}, ${tuned ? "tuned" : "default"}`;
  return createElement(
    "details",
    { id: `geometry-${workerName}` },
    createElement("summary", { id: `summary-${workerName}` }, title),
    createTable(["Kernel", ">Blocks", ">Threads", ">Launch bounds", ">Resident"], rows),
  );
}
