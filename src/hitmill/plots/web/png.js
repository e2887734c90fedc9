// Saves a plot as a PNG that identifies itself: with its title, source file, position and caption.
import { createElement } from "./dom.js";
import { formatPosition } from "./format.js";

const PNG_SCALE = 2;
const PNG_MARGIN_PX = 12;
const PNG_LINE_HEIGHT_PX = 19;
const MAX_STEM_LENGTH = 60;

/** Downloads the Plotly element `plot`, which shows `figure` of the input `sourceName`, as it is zoomed. */
export async function savePng(plot, figure, sourceName) {
  const { width, height } = plot.layout;
  const image = new Image();
  image.src = await Plotly.toImage(plot, { format: "png", width, height, scale: PNG_SCALE });
  await image.decode();

  // The text is drawn on a canvas because Plotly would interpret tags in a file name, and cannot wrap lines.
  const canvas = createElement("canvas");
  const context = canvas.getContext("2d");
  const { color, backgroundColor, fontFamily } = getComputedStyle(plot.closest(".card"));
  const layOutText = (text, font) => {
    context.font = `${font} ${fontFamily}`;
    return wrapText(context, text, width - 2 * PNG_MARGIN_PX).map((line) => ({ line, font: context.font }));
  };
  const position = figure.place ?? {};
  const subtitle = [sourceName, formatPosition(position)].filter(Boolean).join(": ");
  const header = [...layOutText(figure.title, "bold 15px"), ...layOutText(subtitle, "13px")];
  const footer = layOutText(figure.notes.join(" "), "12px");
  const plotTop = PNG_MARGIN_PX + header.length * PNG_LINE_HEIGHT_PX;
  canvas.width = PNG_SCALE * width;
  canvas.height = PNG_SCALE * (plotTop + height + footer.length * PNG_LINE_HEIGHT_PX + PNG_MARGIN_PX);

  context.fillStyle = backgroundColor;
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.scale(PNG_SCALE, PNG_SCALE);
  context.drawImage(image, 0, plotTop, width, height);
  Object.assign(context, { fillStyle: color, textBaseline: "top" });
  for (const [lines, top] of [
    [header, PNG_MARGIN_PX],
    [footer, plotTop + height],
  ]) {
    lines.forEach(({ line, font }, index) => {
      context.font = font;
      context.fillText(line, PNG_MARGIN_PX, top + index * PNG_LINE_HEIGHT_PX);
    });
  }

  const stem = sourceName.replace(/(\.\w+)?(\.gz)?$/, "").slice(0, MAX_STEM_LENGTH);
  const nameParts = [stem, figure.name, ...Object.entries(position).map((pair) => pair.join("-"))];
  const download = `${nameParts.filter(Boolean).join("_")}.png`;
  createElement("a", { href: canvas.toDataURL("image/png"), download }).click();
}

/** Returns the lines of `text` within `maxWidth`. A word of over 24 characters may be split. */
function wrapText(context, text, maxWidth) {
  const lines = [];
  for (const word of text.match(/\s*\S{1,24}/gu) ?? []) {
    if (lines.length && context.measureText(lines.at(-1) + word).width <= maxWidth)
      lines[lines.length - 1] += word;
    else lines.push(word.trimStart());
  }
  return lines;
}
