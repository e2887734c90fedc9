// The API's routes and their parameters, from the service's OpenAPI document.
import { fetchJson, pollUntilDone } from "./api.js";
import { setTitle } from "./job-display.js";
import { createCard, createElement, createTable } from "./plots/dom.js";

export function showReferencePage(main, signal) {
  setTitle("HTTP API");
  const errorArea = createElement("div");
  main.append(createElement("h1", {}, "HTTP API"), errorArea);
  const showRoutes = async () => {
    const { paths } = await fetchJson("openapi.json", signal);
    const cards = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, route]) =>
        createRouteCard(`${method.toUpperCase()} ${path}`, route),
      ),
    );
    main.append(createElement("div.stack", {}, cards));
    return true;
  };
  pollUntilDone(showRoutes, { signal, errorArea });
}

function createRouteCard(title, { summary, description, parameters = [], requestBody }) {
  const fields = Object.keys(requestBody?.content["multipart/form-data"]?.schema.properties ?? {});
  const rows = [
    ...parameters.map((parameter) => [
      parameter.name,
      parameter.in,
      describeValues(parameter.schema),
      parameter.description ?? "",
    ]),
    ...fields.map((name) => [name, "form", "file", ""]),
  ];
  const table = rows.length > 0 && createTable(["Parameter", "In", "Values", "Meaning"], rows);
  return createCard(title, [createElement("p", {}, description ?? summary), table]);
}

function describeValues(schema) {
  return (schema.enum ?? schema.anyOf?.map(describeValues) ?? [schema.type]).join(", ");
}
