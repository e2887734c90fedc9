// A download link for each of a job's tables in each format.
import { buildUrl, fetchFile } from "./api.js";
import { createCard, createElement, createPropertyList } from "./plots/dom.js";
import { getAuthHeaders } from "./token.js";

const OBJECT_URL_LIFETIME_MS = 60_000;
const IMAGE_FORMATS = ["tiff", "hdf5", "npy"];
const IMAGE_EXAMPLES = {
  super_resolution: "1",
  tof_bins: "start:stop:count[:log]",
  module: "the only one",
  frame: "1152x576",
};

/** `formats` are those of GET /v1/settings. `showError` is called if a download fails. */
export function createDownloadsCard(job, formats, showError) {
  const createLink = (table, { name }) => {
    const attributes = {
      href: `v1/jobs/${job.id}/${table}?format=${name}`,
      download: true,
      "aria-label": `${table} as ${name}`,
      onclick: (event) => downloadWithToken(event).catch(showError),
    };
    return createElement("a.button.small", attributes, name);
  };
  const downloadFormats = formats.filter((format) => format.is_streamable);
  const list = createPropertyList(
    job.tables.map((table) => [
      table,
      createElement(
        "span.row",
        {},
        downloadFormats.map((format) => createLink(table, format)),
      ),
    ]),
  );
  list.className = "downloads";
  return createCard("Downloads", [list, "x" in job.columns && createImageForm(job)]);
}

/** Returns the form that downloads the job's image, with a button for each format. */
function createImageForm(job) {
  const status = createElement("span.status", { role: "status" });
  const labels = Object.entries(IMAGE_EXAMPLES).map(([name, placeholder]) =>
    createElement("label", {}, name, createElement("input", { name, placeholder, autocomplete: "off" })),
  );
  const buttons = IMAGE_FORMATS.map((value) =>
    createElement("button.small", { name: "format", value, "aria-label": `image as ${value}` }, value),
  );
  const onsubmit = async (event) => {
    event.preventDefault();
    const values = [...new FormData(event.target, event.submitter)].filter(([, value]) => value.trim());
    status.textContent = "Binning";
    try {
      saveFile(await fetchFile(buildUrl(`v1/jobs/${job.id}/image`, Object.fromEntries(values))));
      status.textContent = "";
    } catch (error) {
      status.textContent = error.message;
    }
  };
  const form = createElement("form.bins", { onsubmit }, labels, buttons, status);
  return createElement("details", {}, createElement("summary", {}, "An image of the clusters"), form);
}

function saveFile(file) {
  const href = URL.createObjectURL(file);
  createElement("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

/** A link cannot send a header, so with a token the file is fetched into memory and then saved. */
async function downloadWithToken(event) {
  const link = event.currentTarget;
  if (!getAuthHeaders().Authorization) return;
  event.preventDefault();
  link.ariaBusy = "true";
  try {
    saveFile(await fetchFile(link.href));
  } finally {
    link.ariaBusy = null;
  }
}
