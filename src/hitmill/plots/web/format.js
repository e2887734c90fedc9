// Converts between values and text.

export function formatInteger(number) {
  return number.toLocaleString("en-US");
}

/** Returns, for example, "1,200 hits" for the singular `noun`. */
export function formatCount(count, noun) {
  return `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Returns three significant digits and an SI prefix, as in "12.3 MB". */
export function formatWithPrefix(number, unit = "") {
  const rounded = Number(number.toPrecision(3));
  const power = Math.min(Math.max(Math.floor(Math.log10(rounded) / 3), 0), 4);
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`.trim();
}

/** Returns `seconds` in a suitable unit, or null for null. */
export function formatDuration(seconds) {
  if (seconds == null) return null;
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  const [size, unit] = seconds >= 0.9995 ? [1, "s"] : seconds >= 0.0009995 ? [1e-3, "ms"] : [1e-6, "µs"];
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

/** Returns a position of the event display as "event=12, module=3". */
export function formatPosition(position) {
  return Object.entries(position)
    .map((pair) => pair.join("="))
    .join(", ");
}

/** Like JSON.parse, but an integer that a number would round, such as a 64-bit event id, stays a string. */
export function parseExactJson(text) {
  return JSON.parse(text, (key, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? context.source
      : value,
  );
}
