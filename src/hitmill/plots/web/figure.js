// One figure in a card, drawn by Plotly in the page's colours.
import { createButton, createElement, updateChildren } from "./dom.js";
import { savePng } from "./png.js";

const MIN_PLOT_WIDTH_PX = 240; // Plotly fails if its margins exceed the width.
const AXIS_NAMES = ["xaxis", "yaxis"];
// Plotly's toolbar would cover the legend, and its double-click would reset to the last drawn range.
const PLOTLY_CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

export class FigureCard {
  /** The zoomed range of each axis, in data units. It outlives redraws, which replace Plotly's state. */
  #zoom = {};
  #isTouchZoomOn = false;
  #drawnWidth = null;

  /**
   * @param figure The figure's JSON.
   * @param options.signal Frees Plotly's memory when it aborts.
   * @param options.sourceName The name of the input, for saved images.
   * @param controls An element to put between the title and the plot.
   */
  constructor(figure, { signal, sourceName }, controls = null) {
    this.figure = figure;
    this.plot = createElement("div.plot", { role: "group" });
    this.caption = createElement("figcaption");
    const { title } = figure;
    this.resetButton = createButton("Reset", () => this.#resetZoom(), {
      "aria-label": `Reset the zoom of ${title}`,
      hidden: true,
    });
    const touchZoomButton = createToggle(
      "Zoom",
      `Zoom ${title} by touch`,
      false,
      (isOn) => (this.#isTouchZoomOn = isOn),
    );
    touchZoomButton.classList.add("touch-only");
    const buttons = [
      this.resetButton,
      touchZoomButton,
      figure.scales &&
        createToggle("Log", `Logarithmic scale for ${title}`, figure.layout.yaxis.type === "log", (isOn) =>
          this.#setLogScale(isOn),
        ),
      createToggle("Enlarge", `Enlarge ${title}`, false, (isOn) => this.#setEnlarged(isOn)),
      createButton("PNG", () => savePng(this.plot, this.figure, sourceName), {
        "aria-label": `Save ${title} as PNG`,
      }),
    ];
    const header = createElement(
      "header",
      {},
      createElement("h3", {}, title),
      createElement("div.buttons", {}, buttons),
    );
    const children = [header, controls, this.plot, this.caption];
    this.element = createElement(
      `figure.card.figure.${figure.size}`,
      { "data-figure": figure.name },
      children,
    );

    // A touch that does not reach Plotly scrolls the page. A tap still arrives, as mouse events.
    const filterTouch = (event) => this.#isTouchZoomOn || event.stopPropagation();
    this.plot.addEventListener("touchstart", filterTouch, { capture: true, passive: true });
    const resizeObserver = new ResizeObserver(
      () => this.#drawnWidth && this.#drawnWidth !== this.plot.clientWidth && this.draw(),
    );
    resizeObserver.observe(this.plot);
    addEventListener("themechange", () => this.#drawnWidth && this.draw(), { signal });
    signal.addEventListener("abort", () => {
      resizeObserver.disconnect();
      if (this.#drawnWidth) Plotly.purge(this.plot);
    });
  }

  /** Draws `figure` with the current zoom, size and theme. */
  async draw(figure = this.figure) {
    // The next time slice has a shifted x axis, and the zoom shifts with it.
    const [oldRange, newRange] = [this.figure, figure].map(({ layout }) => layout.xaxis.range);
    if (oldRange[1] - oldRange[0] === newRange[1] - newRange[0])
      this.#zoom.xaxis &&= this.#zoom.xaxis.map((value) => value + (newRange[0] - oldRange[0]));
    this.figure = figure;
    this.#drawnWidth = Math.max(this.plot.clientWidth, MIN_PLOT_WIDTH_PX);
    if (!this.element.isConnected) return;
    this.plot.ariaLabel = `${figure.title}. ${figure.notes.join(" ")}`;
    updateChildren(this.caption, figure.notes.join(" "));
    const layout = {
      ...structuredClone(figure.layout),
      width: this.#drawnWidth,
      height: this.plot.clientHeight,
      template: createThemeTemplate(figure.layout.showlegend),
    };
    for (const name of AXIS_NAMES) if (this.#zoom[name]) applyZoom(layout[name], this.#zoom[name]);
    // Plotly.react would leave the legend positioned for the old size.
    await Plotly.newPlot(this.plot, figure.data, layout, PLOTLY_CONFIG);
    this.plot.on("plotly_relayout", (changes) => this.#recordZoom(changes));
    this.plot.on("plotly_doubleclick", () => setTimeout(() => this.#resetZoom()));
    this.element.dataset.drawn = "";
  }

  /** Draws `figure`, whose axes may have other units, without the current zoom. */
  replaceFigure(figure) {
    this.figure = figure;
    const logToggle = this.element.querySelector("[aria-label^=Logarithmic]");
    if (logToggle) logToggle.ariaPressed = String(figure.layout.yaxis.type === "log");
    this.#resetZoom();
  }

  #recordZoom(changes) {
    for (const name of AXIS_NAMES) {
      if (!Object.keys(changes).some((key) => key.startsWith(`${name}.range`))) continue;
      const { type, range } = this.plot.layout[name];
      this.#zoom[name] = range.map((value) => (type === "log" ? 10 ** value : value));
      this.resetButton.hidden = false;
    }
  }

  #resetZoom() {
    this.#zoom = {};
    this.resetButton.hidden = true;
    this.draw();
  }

  #setLogScale(isOn) {
    this.figure.layout.yaxis = this.figure.scales[isOn ? "log" : "linear"];
    this.draw();
  }

  #setEnlarged(isOn) {
    this.element.classList.toggle("enlarged", isOn);
    this.draw();
    this.element.scrollIntoView({ block: "nearest" });
  }
}

/** Sets the range of the Plotly `axis` to `low`..`high` in data units, as far as its type allows. */
function applyZoom(axis, [low, high]) {
  if (axis.type !== "log") axis.range = [low, high];
  else if (high > 0) {
    const top = Math.log10(high);
    axis.range = [low > 0 ? Math.log10(low) : Math.min(axis.range[0], top - 1), top];
  }
}

function createToggle(text, label, isOn, onChange) {
  const onclick = ({ currentTarget: button }) => {
    button.ariaPressed = String(button.ariaPressed !== "true");
    onChange(button.ariaPressed === "true");
  };
  return createButton(text, onclick, { "aria-label": label, "aria-pressed": String(isOn) });
}

function createThemeTemplate(hasLegend) {
  const [text, muted, grid, surface] = ["text", "muted", "grid", "surface"].map(getThemeColour);
  const axis = {
    gridcolor: grid,
    linecolor: muted,
    tickcolor: muted,
    showline: true,
    mirror: true,
    zeroline: false,
    ticks: "outside",
    ticklen: 4,
    automargin: true,
    title: { standoff: 8 },
  };
  return {
    data: { scatter: [{ marker: { line: { color: text } } }] },
    layout: {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: text },
      paper_bgcolor: surface,
      plot_bgcolor: surface,
      margin: { l: 60, r: 14, t: hasLegend ? 32 : 12, b: 46 },
      showlegend: false,
      xaxis: axis,
      yaxis: axis,
      hoverlabel: { bgcolor: surface, bordercolor: muted, font: { color: text } },
    },
  };
}

/** Returns the CSS variable `name` as a colour. light-dark() is resolved only on an element that uses it. */
function getThemeColour(name) {
  const probe = document.body.appendChild(createElement("span", { hidden: true }));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
  dispatchEvent(new Event("themechange")),
);
