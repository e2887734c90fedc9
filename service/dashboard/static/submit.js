// The page that submits files, or a simulated example, with settings.
import { buildUrl, fetchFile, getSchemas, pollUntilDone } from "./api.js";
import { setTitle } from "./job-display.js";
import { createCard, createElement, updateChildren } from "./plots/dom.js";
import { formatWithPrefix } from "./plots/format.js";
import { SettingsForm, sortFiles } from "./settings-form.js";
import { submitJob } from "./uploads.js";

/** The form is reused between visits, so that Back shows the files and settings that were entered. */
let submitForm = null;

export function showSubmitPage(main, signal) {
  setTitle("Submit");
  const errorArea = createElement("div");
  main.append(createElement("h1", {}, "Submit a job"), errorArea);
  const showForm = async () => {
    const schemas = await getSchemas();
    signal.throwIfAborted();
    submitForm ??= new SubmitForm(schemas);
    main.append(submitForm.element);
    submitForm.acceptDrops(signal);
    return true;
  };
  pollUntilDone(showForm, { signal, errorArea });
}

class SubmitForm {
  constructor(schemas) {
    this.schemas = schemas;
    this.fileInput = createElement("input", {
      id: "hits",
      type: "file",
      multiple: true,
      onchange: () => this.#showFiles(),
    });
    this.fileSummary = createElement("span");
    const prompt = createElement("strong", {}, "Drop a file of hits here, or choose one");
    this.dropZone = createElement("label.drop", {}, prompt, this.fileSummary, this.fileInput);
    this.nameInput = createElement("input", { placeholder: "the file's name", autocomplete: "off" });
    this.tagsInput = createElement("input", { placeholder: "separated by commas", autocomplete: "off" });
    this.settingsArea = createElement("div");
    const actions = createElement(
      "div.row.actions",
      {},
      createElement("button.primary", {}, "Cluster"),
      createElement(
        "button",
        { type: "button", onclick: () => this.#submitExample() },
        "Run a simulated example",
      ),
      createElement("button", { type: "button", onclick: () => this.#clearForm() }, "Clear the form"),
    );
    const identity = createElement(
      "div.fields",
      {},
      createElement("label.field", {}, "Job name", this.nameInput),
      createElement("label.field", {}, "Tags", this.tagsInput),
    );
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submitFiles();
    };
    const cards = [
      createCard("Hits", [this.dropZone, identity, actions]),
      createCard("Settings", this.settingsArea),
    ];
    this.element = createElement("form.submit", { onsubmit }, cards);
    this.#clearForm();
  }

  /** Accepts dropped files anywhere on the page until `signal` aborts. The browser would navigate to them. */
  acceptDrops(signal) {
    const handleDrag = (event) => {
      this.dropZone.classList.toggle("dragover", event.type === "dragover");
      if (event.target.matches?.(".settings [type=file]") || !event.dataTransfer.types.includes("Files"))
        return;
      event.preventDefault();
      if (event.type !== "drop") return;
      this.fileInput.files = event.dataTransfer.files;
      this.#showFiles();
    };
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, handleDrag, { signal });
  }

  #clearForm() {
    this.element.reset();
    this.settingsForm = new SettingsForm(this.schemas);
    this.settingsArea.replaceChildren(this.settingsForm.element);
    this.#showFiles();
  }

  /** Returns the selected files in natural order: run2 before run10. */
  #getFiles() {
    return sortFiles(this.fileInput.files);
  }

  #showFiles() {
    const files = this.#getFiles();
    const hint = `Formats: ${this.schemas.formats.map(({ name }) => name).join(", ")}. Several files make one run.`;
    const summary = files.map((file) => `${file.name} (${formatWithPrefix(file.size, "B")})`).join(", ");
    updateChildren(this.fileSummary, summary || hint);
    this.fileSummary.className = files.length ? "selected" : "muted";
    this.settingsForm.setFileNames(files.map((file) => file.name));
  }

  #submitFiles() {
    const files = this.#getFiles();
    submitJob(this.element, files[0]?.name ?? "No file", () => {
      if (!files.length) throw new Error("Choose a file of hits first, or run the example.");
      return this.#createRequest(files);
    });
  }

  #submitExample() {
    const url = buildUrl("v1/example", { detector: this.settingsForm.getValues().detector || null });
    submitJob(this.element, "Simulated example", async (signal) =>
      this.#createRequest([await fetchFile(url, signal)]),
    );
  }

  #createRequest(files) {
    const settings = Object.entries(this.settingsForm.getValues()).filter(([, value]) => value);
    const query = {
      name: this.nameInput.value.trim() || null,
      tag: this.tagsInput.value
        .split(",")
        .map((tag) => tag.trim())
        .filter(Boolean),
      ...Object.fromEntries(settings),
    };
    return {
      url: buildUrl("v1/jobs", query),
      files: [...files.map((file) => ["hits", file]), ...this.settingsForm.getFiles()],
    };
  }
}
