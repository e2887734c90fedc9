// The event display: steps through a page of views, and fetches other pages.
import { createButton, createElement, updateChildren } from "./dom.js";
import { FigureCard } from "./figure.js";
import { formatPosition } from "./format.js";

export class Viewer {
  #editedFields = new Set();
  #isLoading = false;

  /** Shows the views of `page`. The `options` are those of showPlots. */
  constructor(page, options) {
    Object.assign(this, { page, options, index: page.first });
    const view = page.views[this.index];
    this.inputs = Object.keys(view.place).map((name) =>
      createElement("input", {
        name,
        readonly: !options.fetchPage,
        autocomplete: "off",
        oninput: () => this.#editedFields.add(name),
      }),
    );
    const formatLabel = (name) => (name === "time" ? `time [${page.time_unit}]` : name);
    this.previousButton = createButton("Previous", () => this.#stepView(-1));
    this.nextButton = createButton("Next", () => this.#stepView(1));
    this.status = createElement("span.status", { role: "status" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submitPosition();
    };
    const controls = createElement(
      "form.viewer",
      { onsubmit },
      this.previousButton,
      this.nextButton,
      this.inputs.map((input) => createElement("label", {}, formatLabel(input.name), input)),
      Boolean(options.fetchPage) && createElement("button.small", {}, "Go"),
      this.status,
    );
    this.card = new FigureCard(view, options, this.inputs.length ? controls : null);
    this.element = this.card.element;
  }

  /** Draws the first view: the one at `options.position` if that is given. */
  async draw() {
    const { position, fetchPage } = this.options;
    const fields = Object.entries(position);
    const index = this.page.views.findIndex(({ place }) =>
      fields.every(([name, value]) => place[name] === value),
    );
    if (fields.length && index >= 0) this.index = index;
    await this.#drawView(this.page.notice);
    if (index >= 0) return;
    if (fetchPage) this.#loadPage(position, { isJump: true });
    else this.#showStatus(`This report has no view at ${formatPosition(position)}.`);
  }

  #drawView(notice = "") {
    const { views, previous, next } = this.page;
    const [view, canFetch] = [views[this.index], Boolean(this.options.fetchPage)];
    for (const input of this.inputs) {
      input.value = view.place[input.name];
      input.size = Math.max(input.value.length, 3);
    }
    this.#editedFields.clear();
    const isLast = this.index === views.length - 1;
    // `disabled` would take the focus from the button.
    this.previousButton.ariaDisabled = String(this.index === 0 && !(canFetch && previous));
    this.nextButton.ariaDisabled = String(isLast && !(canFetch && next));
    this.#showStatus(notice || (isLast && next && !canFetch ? "The report has no more views." : ""));
    return this.card.draw(view);
  }

  #selectView(index, notice) {
    this.index = index;
    this.options.onViewChange(this.page.views[index].place);
    return this.#drawView(notice);
  }

  #showStatus(text) {
    updateChildren(this.status, text);
  }

  #stepView(offset) {
    const backwards = offset < 0;
    if ((backwards ? this.previousButton : this.nextButton).ariaDisabled === "true" || this.#isLoading)
      return;
    if (this.page.views[this.index + offset]) this.#selectView(this.index + offset);
    else this.#loadPage(backwards ? this.page.previous : this.page.next, { backwards });
  }

  #submitPosition() {
    if (!this.options.fetchPage || this.#isLoading) return;
    // If only an id was edited, the time still belongs to the previous view.
    const isStale = ({ name }) => name === "time" && this.#editedFields.size && !this.#editedFields.has(name);
    const entries = this.inputs
      .filter((input) => input.value.trim() && !isStale(input))
      .map((input) => [input.name, input.value.trim()]);
    this.#loadPage(Object.fromEntries(entries), { isJump: true });
  }

  /** A step asks for the key after the current one, which need not exist, so only a jump shows the notice. */
  async #loadPage(position, { backwards = false, isJump = false }) {
    this.#isLoading = true;
    try {
      const showProgress = (fraction) =>
        this.#showStatus(`Searching the hits, ${Math.round(100 * fraction)}%`);
      showProgress(0);
      const page = await this.options.fetchPage(position, backwards, showProgress);
      if (!page.views.length) return this.#showStatus(`No hits at ${formatPosition(position)}.`);
      this.page = page;
      await this.#selectView(backwards ? page.views.length - 1 : 0, isJump ? page.notice : "");
    } catch (error) {
      if (!this.options.signal.aborted) this.#showStatus(error.message);
    } finally {
      this.#isLoading = false;
    }
  }
}
