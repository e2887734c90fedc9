// The curl and Python code that repeats a job. Names and settings are quoted, so they stay text.
import { buildUrl } from "./api.js";
import { createButton, createCard, createElement, createNote } from "./plots/dom.js";
import { getAuthHeaders } from "./token.js";

const DECIMAL_NUMBER = /^(0|[1-9]\d*)(\.\d+)?$/;
const STRING_SETTINGS = ["table", "columns"];

export function createRepeatCard(job) {
  const baseUrl = new URL(".", location.href).href;
  const settings = { ...job.settings, ...(job.format && { format: job.format }) };
  const files = getInputFiles(job);
  const children = [
    createSnippet("curl", formatCurlLines(job, baseUrl, settings, files)),
    createSnippet("Python", formatPythonLines(job, baseUrl, settings, files)),
    files.length > job.files.length && createNote("Replace the names in capitals with your own files."),
  ];
  return createCard("Repeat this job", children, "repeat");
}

/** Returns [form field, file name] pairs. The job records only the names of its hit files. */
function getInputFiles({ inputs, files }) {
  const hitFiles = [...files];
  return inputs.map((field, index) => {
    const suffix = inputs.indexOf(field) === inputs.lastIndexOf(field) ? "" : `_${index + 1}`;
    return [field, (field === inputs[0] && hitFiles.shift()) || `${field.toUpperCase()}_FILE${suffix}`];
  });
}

function formatCurlLines(job, baseUrl, settings, files) {
  const curl = `curl -sS${getAuthHeaders().Authorization ? ' -H "Authorization: Bearer $HITMILL_API_TOKEN"' : ""}`;
  const query = Object.fromEntries(Object.entries(settings).map(([name, value]) => [name, value ?? "null"]));
  const url = buildUrl(`${baseUrl}v1/jobs${job.kind === "resolve" ? "/resolve" : ""}`, {
    ...query,
    source: job.source,
  });
  // curl treats ; and , in a form's file name as separators unless it is in double quotes.
  const quotePath = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`);
  const formOptions = files
    .slice(job.source ? 1 : 0)
    .map(([field, name]) => `-F ${quoteForShell(`${field}=@${quotePath(name)}`)}`);
  const table = job.kind === "resolve" ? "tracks" : "clusters";
  return [
    `id=$(${curl} ${formOptions.join(" ") || "-X POST"} ${quoteForShell(url)} | grep -o '"id":"[^"]*' | cut -c7-)`,
    `${curl} -o ${table}.parquet ${quoteForShell(`${baseUrl}v1/jobs/`)}"$id/${table}?format=parquet&wait=300"`,
  ];
}

function formatPythonLines(job, baseUrl, settings, files) {
  const quote = JSON.stringify;
  // The fields NAME.KEY make a dict, and a repeated field makes a list.
  const filesByArgument = Map.groupBy(files, ([field]) => field.split(".")[0]);
  const formatFiles = (argument) => {
    const group = filesByArgument.get(argument);
    if (group[0][0] !== argument)
      return `{${group.map(([field, name]) => `${quote(field.slice(argument.length + 1))}: ${quote(name)}`).join(", ")}}`;
    const names = group.map(([, name]) => quote(name));
    return names.length > 1 ? `[${names.join(", ")}]` : names[0];
  };
  const positional = job.kind === "resolve" ? ["segments", "links"] : ["hits"];
  const argumentTexts = [
    ...(job.source ? [`source=${quote(job.source)}`] : positional.map(formatFiles)),
    ...[...filesByArgument.keys()]
      .filter((name) => !positional.includes(name))
      .map((name) => `${name}=${formatFiles(name)}`),
    ...Object.entries(settings).map(([name, text]) => `${name}=${formatPythonLiteral(name, text)}`),
  ];
  return [
    "import hitmill",
    `result = hitmill.Client(${quote(baseUrl.slice(0, -1))}).${job.kind}(${argumentTexts.join(", ")})`,
  ];
}

/** A job stores each setting as the text of its query parameter. */
function formatPythonLiteral(name, text) {
  if (text === null) return "None";
  if (STRING_SETTINGS.includes(name)) return JSON.stringify(text);
  if (text === "true" || text === "false") return text === "true" ? "True" : "False";
  return DECIMAL_NUMBER.test(text) ? text : JSON.stringify(text);
}

function quoteForShell(text) {
  return /^[\w@=:./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function createSnippet(title, lines) {
  const code = createElement("pre", { "aria-label": title, role: "group" }, lines.join("\n"));
  // The clipboard API is unavailable over plain HTTP, so the text is also selected.
  const copyCode = () => {
    getSelection().selectAllChildren(code);
    navigator.clipboard?.writeText(code.textContent).catch(() => {});
  };
  const copyButton = createButton("Copy", copyCode, {
    id: `copy-${title}`,
    "aria-label": `Copy the ${title} lines`,
  });
  return createElement(
    "div.snippet",
    {},
    createElement("div.row", {}, createElement("span.muted", {}, title), copyButton),
    code,
  );
}
