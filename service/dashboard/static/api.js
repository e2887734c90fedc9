// The HTTP client. URLs are relative, so the dashboard also works under a proxy's path prefix.
import { createElement, updateChildren } from "./plots/dom.js";
import { parseExactJson } from "./plots/format.js";
import { getAuthHeaders, waitForNewToken } from "./token.js";

const JSON_TIMEOUT_MS = 10_000;
const RETRY_DELAY_MS = 1000;

export class ServiceError extends Error {
  /** `status` is 0 if there was no response. */
  constructor(status, body = "") {
    super(
      status
        ? (parseProblemDetail(body) ?? `The service responded with status ${status}.`)
        : "The service does not answer.",
    );
    this.status = status;
    this.isTransient = status === 0 || status >= 502;
  }
}

/** Returns `path` with the non-null values of `query`. An array repeats its parameter. */
export function buildUrl(path, query = {}) {
  const pairs = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null);
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

/** Returns a successful response once its headers arrive, or throws ServiceError. A 401 prompts for the token. */
export async function sendRequest(url, { method = "GET", signal, timeoutMs } = {}) {
  for (;;) {
    const headers = getAuthHeaders();
    const signals = [signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean);
    let response;
    try {
      response = await fetch(url, { method, headers, signal: AbortSignal.any(signals) });
    } catch {
      signal?.throwIfAborted();
      throw new ServiceError(0);
    }
    if (response.ok) return response;
    if (response.status !== 401) throw new ServiceError(response.status, await response.text());
    await waitForNewToken(headers);
  }
}

export async function fetchJson(url, signal) {
  const response = await sendRequest(url, { signal, timeoutMs: JSON_TIMEOUT_MS });
  return parseExactJson(await response.text());
}

/** Returns the attachment at `url` as a File with the name that the service gives it. */
export async function fetchFile(url, signal) {
  let response;
  do response = await sendRequest(url, { signal });
  while (response.status === 202); // The service has waited, and a worker is still building the file.
  const header = response.headers.get("Content-Disposition");
  const encodedName = header.match(/filename\*=utf-8''([^;]*)/i)?.[1];
  const name = encodedName ? decodeURIComponent(encodedName) : header.match(/filename="([^"]*)"/)[1];
  return new File([await response.blob()], name);
}

let schemas = null;

/** Returns the detectors' settings schemas and the formats. They are fetched once. */
export async function getSchemas() {
  return (schemas ??= await fetchJson("v1/settings"));
}

/** Posts the FormData `body`, if any, and returns the new job. Unlike fetch, XMLHttpRequest reports progress. */
export async function postJob(url, body, onProgress, signal) {
  for (;;) {
    const headers = getAuthHeaders();
    const request = new XMLHttpRequest();
    request.open("POST", url);
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => request.abort());
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.send(body);
    });
    signal.throwIfAborted();
    if (request.status === 202) return JSON.parse(request.responseText);
    if (request.status !== 401) throw new ServiceError(request.status, request.responseText);
    await waitForNewToken(headers);
  }
}

/**
 * Calls `action` until it returns true or `signal` aborts, pausing while the tab is hidden.
 *
 * With an `errorArea`, every error is shown there and retried, and the next success clears it. Without one,
 * transient errors are retried and others are thrown.
 */
export async function pollUntilDone(action, { intervalMs = 0, signal, errorArea }) {
  while (!signal?.aborted) {
    let delayMs = intervalMs;
    try {
      const isDone = await action();
      errorArea?.replaceChildren();
      if (isDone) return;
    } catch (error) {
      if (signal?.aborted) return;
      if (!errorArea && error.isTransient === false) throw error;
      if (!(error instanceof ServiceError)) console.warn(error);
      // The banner already reports a service that does not answer.
      if (errorArea && error.status) updateChildren(errorArea, createErrorCard(error));
      delayMs = RETRY_DELAY_MS;
    }
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    if (document.hidden)
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

export function createErrorCard(error, ...controls) {
  return createElement("p.card.alarm.row", { role: "alert" }, error.message, controls);
}

function parseProblemDetail(body) {
  try {
    return JSON.parse(body).detail;
  } catch {
    return null; // A proxy's error page is not JSON.
  }
}
