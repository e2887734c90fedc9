// The form that runs a job again on its stored input, with changed settings or column roles.
import { buildUrl } from "./api.js";
import { createElement, createNote, createTable } from "./plots/dom.js";
import { SettingsForm } from "./settings-form.js";
import { submitJob } from "./uploads.js";

const UNUSED = "(unused)";
/** The key of the `columns` setting that also exempts a column from the checks for merged events. */
const IGNORE = "ignore";

/** Returns a collapsible card, which starts open if the job failed or overflowed. */
export function createRerunCard(job, schemas) {
  const oldValues = Object.fromEntries(
    Object.entries(job.settings).map(([name, value]) => [
      name,
      typeof value === "object" ? JSON.stringify(value) : String(value),
    ]),
  );
  if (job.format) oldValues.format = job.format;
  const storedTables = job.inputs.map((field) => field.split(".")[0]).filter((name) => name !== "hits");
  const roleEditor = job.column_mapping && createRoleEditor(job.column_mapping);
  const settingsForm = new SettingsForm(schemas, {
    values: oldValues,
    storedTables,
    hiddenNames: roleEditor ? ["columns"] : [],
  });
  settingsForm.setFileNames(job.files);

  // The service merges the query into the old settings, and an empty value removes one.
  const createRequest = () => {
    const values = settingsForm.getValues();
    if (roleEditor) values.columns = JSON.stringify(roleEditor.getColumnsSetting());
    if (values.detector !== (oldValues.detector ?? "") || values.format !== (oldValues.format ?? "")) {
      for (const name of [...Object.keys(oldValues), ...storedTables])
        if (!settingsForm.hasSetting(name)) values[name] = "";
    }
    const changes = Object.entries(values).filter(
      ([name, value]) => storedTables.includes(name) || value !== (oldValues[name] ?? ""),
    );
    return {
      url: buildUrl(`v1/jobs/${job.id}/rerun`, Object.fromEntries(changes)),
      files: settingsForm.getFiles(),
    };
  };
  const onsubmit = (event) => {
    event.preventDefault();
    submitJob(form, job.name, createRequest);
  };
  const actions = createElement(
    "div.row.actions",
    {},
    createElement("button.primary", {}, "Run again"),
    createNote("This makes a new job from the stored input, without a new upload."),
  );
  const form = createElement("form", { onsubmit }, roleEditor?.element, actions, settingsForm.element);
  const open = job.state === "failed" || job.complete === false;
  return createElement(
    "details.card.rerun",
    { open },
    createElement("summary", {}, "Run again with changed settings"),
    form,
  );
}

/** Returns a table with a role selector for each column of `mapping`, the job's `column_mapping`. */
function createRoleEditor(mapping) {
  const { columns, roles, open_roles: openRoles, required_roles: requiredRoles, overrides } = mapping;
  // `ignore` is offered only after roles alone have failed to settle the mapping.
  const choices = [...roles, UNUSED, ...(Object.keys(overrides).length ? [IGNORE] : [])];
  // An unknown column has no preselection: ignoring it by default could merge separate events.
  const selects = columns.map(({ name, role, is_known: isKnown }) => {
    const selected = role ?? (isKnown ? UNUSED : null);
    const options = choices.map((choice) =>
      createElement("option", { selected: choice === selected }, choice),
    );
    const placeholder = !selected && createElement("option", { value: "" }, "choose…");
    return createElement("select", { required: true, "aria-label": `Role of ${name}` }, placeholder, options);
  });
  const getNames = (role) =>
    columns.filter((_, index) => selects[index].value === role).map(({ name }) => name);
  const getColumnsSetting = () => {
    const setting = { ...overrides };
    for (const role of [...roles, IGNORE]) {
      const names = getNames(role);
      const hasChanged = columns.some(
        (column, index) => (column.role === role) !== (selects[index].value === role),
      );
      if (hasChanged || openRoles.includes(role))
        setting[role] = names.length > 1 ? names : (names[0] ?? null);
    }
    if (!setting[IGNORE]) delete setting[IGNORE];
    return setting;
  };
  const table = createTable(
    ["Column", "Type", "Role"],
    columns.map(({ name, type }, index) => [name, type, selects[index]]),
  );
  table.classList.add("roles");
  const note = createNote(
    `Choose a role for each column; a role that none has is absent. Usually required: ${requiredRoles.join(", ")}.`,
    choices.includes(IGNORE) &&
      ` If the job fails again because of an unused column, choose "${IGNORE}" for it.`,
  );
  return { element: createElement("div", {}, note, table), getColumnsSetting };
}
