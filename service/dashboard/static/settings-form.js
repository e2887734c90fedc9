// The detector selector and a field for each setting in that detector's JSON Schema. Empty means default.
import { createElement, createNote, updateChildren } from "./plots/dom.js";

const LABELS_SETTING = {
  type: "boolean",
  default: true,
  description: "Store the cluster of each hit. Without labels the event display has no colours.",
};

export class SettingsForm {
  /** Entered text by setting name. It includes settings that the current detector lacks. */
  #values;
  /** Table fields by setting name. They are reused, so that they keep their files. */
  #tableFields = new Map();
  #fileNames = [];

  /**
   * @param schemas The response of GET /v1/settings.
   * @param options.values The initial text of settings.
   * @param options.storedTables The table settings for which the service already has a file.
   * @param options.hiddenNames The settings that get no field.
   */
  constructor(schemas, { values = {}, storedTables = [], hiddenNames = [] } = {}) {
    Object.assign(this, { schemas, storedTables, hiddenNames: ["detector", ...hiddenNames] });
    this.#values = { ...values };
    const options = ["", ...Object.keys(schemas.detectors)].map((name) =>
      createElement("option", { value: name }, name),
    );
    this.detectorSelect = createElement(
      "select",
      { id: "detector", onchange: () => this.#showFields() },
      options,
    );
    this.detectorSelect.value = values.detector ?? "";
    this.description = createElement("span.muted");
    this.fields = createElement("div.settings");
    const label = createElement("label", { for: "detector" }, createElement("code", {}, "detector"));
    const detectorRow = createElement("div.row", {}, label, this.detectorSelect, this.description);
    this.element = createElement("div.settings", {}, detectorRow, this.fields);
  }

  /** Shows the fields for an input with the files `fileNames`, whose format gives the default detector. */
  setFileNames(fileNames) {
    this.#fileNames = fileNames;
    this.#showFields();
  }

  /** Returns the text of each displayed setting, with "" for the default, and for a stored table to drop. */
  getValues() {
    const inputs = [...this.fields.querySelectorAll("[name]:not([type=checkbox]:not(:checked))")];
    const entries = inputs.map((input) => [input.name, input.value.trim()]);
    return { detector: this.detectorSelect.value, ...Object.fromEntries(entries) };
  }

  /** Returns the files selected for the displayed table settings, as [form field, File] pairs. */
  getFiles() {
    return [...this.#tableFields.values()]
      .filter(({ input }) => this.fields.contains(input))
      .flatMap((field) => field.getFiles());
  }

  /** Returns whether the current detector has the setting `name`. */
  hasSetting(name) {
    return name in this.properties;
  }

  #getDefaultDetector() {
    const { formats, detectors } = this.schemas;
    const fileName = (this.#fileNames[0] ?? "").toLowerCase().replace(/\.gz$/, "");
    const format = formats.find(({ name, extensions }) =>
      this.#values.format
        ? name === this.#values.format
        : extensions.some((extension) => fileName.endsWith(extension)),
    );
    return format?.default_detector ?? Object.keys(detectors)[0];
  }

  #showFields() {
    const { detectors, formats, outputs, reading } = this.schemas;
    this.detectorSelect.options[0].text = `from the file (${this.#getDefaultDetector()})`;
    const detector = this.detectorSelect.value || this.#getDefaultDetector();
    const schema = detectors[detector];
    const format = {
      ...schema.properties.format,
      anyOf: [{ enum: formats.map(({ name }) => name) }],
      default: "from the file",
    };
    this.properties = { ...schema.properties, format };
    if (outputs[detector].includes("labels")) this.properties.labels = LABELS_SETTING;
    const names = Object.keys(this.properties).filter((name) => !this.hiddenNames.includes(name));
    const readingNames = names.filter((name) => reading.includes(name));
    const createGroup = (group) =>
      createElement(
        "div.fields",
        {},
        group.map((name) => this.#createField(name)),
      );
    const open =
      this.fields.querySelector("details")?.open || readingNames.some((name) => this.#values[name]);
    const focusedId = document.activeElement.id;
    updateChildren(this.description, schema.description);
    this.fields.replaceChildren(
      createGroup(names.filter((name) => !readingNames.includes(name))),
      createElement(
        "details",
        { open },
        createElement("summary", {}, "How to read the file"),
        createGroup(readingNames),
      ),
    );
    if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  }

  #createField(name) {
    const setting = this.properties[name];
    let input, extras;
    if (setting.format === "table") {
      if (!this.#tableFields.has(name))
        this.#tableFields.set(name, createTableField(name, setting, this.storedTables.includes(name)));
      ({ input, extras } = this.#tableFields.get(name));
    } else {
      input = createInput(setting, this.#values[name] ?? "");
      input.name = name;
      input.oninput = () => (this.#values[name] = input.value);
      if (name === "format") input.onchange = () => this.#showFields();
    }
    input.id = `setting-${name}`;
    input.setAttribute("aria-describedby", `help-${name}`);
    const help = Object.assign(createNote(setting.description), { id: `help-${name}` });
    const label = createElement("label", { for: input.id }, createElement("code", {}, name));
    return createElement("div.field", {}, label, input, extras, help);
  }
}

function createInput(setting, value) {
  const choices = getAlternatives(setting)
    .flatMap((schema) => (schema.type === "boolean" ? [true, false] : (schema.enum ?? schema.const ?? [])))
    .map(String);
  const defaultText = String(setting.default ?? (setting.type === "object" ? "by their names" : "none"));
  // A number input would silently discard text that it cannot parse. The service validates the value.
  if (!choices.length)
    return createElement("input", {
      value,
      placeholder: defaultText,
      autocomplete: "off",
      spellcheck: "false",
    });
  // The default is also listed by its value, so that choosing it survives a change of detector.
  const options = [...new Set([...choices, value])]
    .filter(Boolean)
    .map((choice) => createElement("option", { selected: choice === value }, choice));
  return createElement(
    "select",
    {},
    createElement("option", { value: "" }, `default (${defaultText})`),
    options,
  );
}

/** A setting with `image_keys` also takes one image for each key, as the form field NAME.KEY. */
function createTableField(name, { image_keys: imageKeys }, isStored) {
  const keyList = createElement("div.stack");
  const createKeySelect = (file) => {
    const options = imageKeys.map((key) =>
      createElement("option", { value: `.${key}` }, `an image of ${key}`),
    );
    const select = createElement("select", {}, createElement("option", { value: "" }, "a table"), options);
    return createElement("label.row", {}, `${file.name} is`, select);
  };
  const onchange = () => imageKeys && keyList.replaceChildren(...[...input.files].map(createKeySelect));
  const input = createElement("input", {
    type: "file",
    multiple: Boolean(imageKeys) || name === "mask",
    onchange,
  });
  const dropCheckbox = createElement("input", { type: "checkbox", name, value: "" });
  const dropLabel = createElement("label.row", {}, dropCheckbox, "Remove the job's file");
  // With file_role, each mask belongs to the hit file at the same index.
  const getFiles = () =>
    (imageKeys ? [...input.files] : sortFiles(input.files)).map((file, index) => [
      name + (keyList.querySelectorAll("select")[index]?.value ?? ""),
      file,
    ]);
  return { input, extras: [keyList, isStored && dropLabel], getFiles };
}

/** Returns `files` in the natural order of their names, in which run2 precedes run10. */
export function sortFiles(files) {
  return [...files].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
}

function getAlternatives(schema) {
  return schema.anyOf?.flatMap(getAlternatives) ?? [schema];
}
