// Submits jobs. Their progress and errors are shown above every page, so an upload outlives its form.
import { postJob } from "./api.js";
import { createProgressBar } from "./job-display.js";
import { createButton, createElement } from "./plots/dom.js";
import { formatWithPrefix } from "./plots/format.js";

const tray = document.getElementById("uploads");
let activeCount = 0;

addEventListener("beforeunload", (event) => activeCount > 0 && event.preventDefault());

/**
 * Submits a job, and opens its page if `form` is still displayed by then. Never throws.
 *
 * @param form The form element. Its buttons are disabled until the service has responded.
 * @param name What the tray calls the upload.
 * @param createRequest Takes an AbortSignal and returns {url, files}, with files as [field, File] pairs.
 */
export async function submitJob(form, name, createRequest) {
  const [controller, formUrl] = [new AbortController(), location.hash];
  const [progressBar, progressText] = [createProgressBar("Upload"), createElement("span.muted")];
  const row = createElement("div.upload.row", { "data-form": formUrl }, createElement("strong", {}, name));
  const showState = (...children) => row.replaceChildren(row.firstChild, ...children);
  const showOutcome = (...children) =>
    showState(
      ...children,
      createButton("Dismiss", () => row.remove()),
    );
  const createLink = (text, href) => createElement("a", { href }, text);
  const onProgress = (sentBytes, totalBytes) => {
    progressBar.value = sentBytes / totalBytes;
    progressText.textContent = `Uploaded ${formatWithPrefix(sentBytes, "B")} of ${formatWithPrefix(totalBytes, "B")}`;
  };
  // A new attempt supersedes the error of this form's previous one.
  for (const other of tray.querySelectorAll(".upload:has(.error)"))
    if (other.dataset.form === formUrl) other.remove();
  showState(
    progressBar,
    progressText,
    createButton("Cancel the upload", () => controller.abort()),
  );
  tray.append(row);

  const buttons = form.querySelectorAll(".actions button");
  for (const button of buttons) button.disabled = true;
  activeCount++;
  try {
    const { url, files } = await createRequest(controller.signal);
    const body = new FormData();
    for (const [field, file] of files) body.append(field, file);
    const job = await postJob(url, files.length ? body : null, onProgress, controller.signal);
    const jobUrl = `#/jobs/${job.id}`;
    if (form.isConnected) {
      row.remove();
      location.hash = jobUrl;
    } else
      showOutcome(
        createElement("span", { role: "status" }, "was submitted."),
        createLink("Open the job", jobUrl),
      );
  } catch (error) {
    const reason = error.status === 0 ? "The connection to the service failed." : error.message;
    const message = controller.signal.aborted ? "The upload was cancelled." : `Not submitted: ${reason}`;
    showOutcome(
      createElement("span.error", { role: "alert" }, message),
      form.isConnected ? "" : createLink("Back to the form", formUrl),
    );
  } finally {
    activeCount--;
    for (const button of buttons) button.disabled = false;
  }
}
