// One lane's card. Whatever comes from a lane goes into the page through setText alone.

const NOTICES = {
  waiting: "Waiting for the first frame",
  paused: "The writer is paused",
  closed: "The writer closed the lane",
  died: "The writer died",
};
const UNKNOWN = "–";

export class Tile {
  #parts = new Map();

  constructor(name, onClick) {
    this.element = document.querySelector("template").content.firstElementChild.cloneNode(true);
    setText(this.#part("h2"), name);
    setText(this.#part(".seq"), UNKNOWN);
    this.#part("h2").title = name;
    this.#part(".screen").ariaLabel = `Enlarge ${name}`;
    this.#part(".screen").onclick = onClick;
  }

  /** The width and height for pictures in the display's pixels, or null if none can be seen. */
  sizeInSight() {
    const { top, bottom } = this.element.getBoundingClientRect();
    const { width, height } = this.#part(".screen").getBoundingClientRect();
    if (bottom < 0 || top > innerHeight || !width || !height) return null;
    return [width, height].map((side) => Math.ceil(side * devicePixelRatio));
  }

  setEnlarged(isEnlarged) {
    this.element.classList.toggle("enlarged", isEnlarged);
    this.#part(".screen").ariaExpanded = isEnlarged;
  }

  showStatus({ state, problem, rate, device, readers }, viewerPid) {
    const others = (readers ?? []).filter((reader) => reader.pid !== viewerPid);
    const timed = (others.length ? others : (readers ?? [])).filter((reader) => reader.received);
    const slowest = Math.max(...timed.map((reader) => reader.latency_s));
    this.element.dataset.state = state;
    setText(this.#part(".state"), state);
    setText(this.#part(".notice"), problem || (NOTICES[state] ?? ""));
    setText(this.#part(".rate"), rate?.toFixed(rate < 10 ? 1 : 0) ?? UNKNOWN);
    setText(this.#part(".latency"), duration(slowest));
    setText(this.#part(".latency-of"), others.length ? "latency" : "viewer’s lag");
    setText(this.#part(".reader-count"), readers ? String(others.length) : UNKNOWN);
    setText(this.#part(".device"), device ?? "");
    fill(this.#part(".readers tbody"), others.map(describeReader));
  }

  showFrame({ seq, arrays, meta }, bitmaps) {
    const pictures = this.#part(".pictures");
    const shown = arrays.filter((array) => array.has_image);
    const figures = resize(pictures, shown.length, newFigure);
    pictures.style.setProperty("--columns", Math.ceil(Math.sqrt(shown.length)) || 1);
    pictures.dataset.instead = arrays.length === 1 ? typeOf(arrays[0]) : `${arrays.length} arrays`;
    figures.forEach(({ children: [canvas, label] }, index) => {
      const bitmap = bitmaps[index];
      if (canvas.width !== bitmap.width) canvas.width = bitmap.width;
      if (canvas.height !== bitmap.height) canvas.height = bitmap.height;
      canvas.classList.toggle("coarse", Math.max(...shown[index].shape) <= 128);
      canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
      setText(label, shown[index].name);
    });
    setText(this.#part(".seq"), seq.toLocaleString("en"));
    fill(this.#part(".arrays tbody"), arrays.map(describeArray));
    fill(this.#part(".meta tbody"), meta);
  }

  #part(selector) {
    if (!this.#parts.has(selector)) this.#parts.set(selector, this.element.querySelector(selector));
    return this.#parts.get(selector);
  }
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function newFigure() {
  const figure = document.createElement("span");
  figure.append(document.createElement("canvas"), document.createElement("span"));
  return figure;
}

/** Gives `parent` exactly `count` children, and keeps those that it has. */
function resize(parent, count, create) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(create());
  return [...parent.children];
}

function fill(body, rows) {
  resize(body, rows.length, () => document.createElement("tr")).forEach((row, index) => {
    const cells = resize(row, rows[index].length, () => document.createElement("td"));
    cells.forEach((cell, column) => setText(cell, rows[index][column]));
  });
}

function typeOf({ shape, dtype }) {
  return `${shape.join("×")} ${dtype}`.trim();
}

function describeArray(array) {
  return [array.name || "array", [typeOf(array), array.reading].filter(Boolean).join(" · ")];
}

function describeReader({ name, mode, received, dropped, latency_s, stalled_s }) {
  const facts = [
    mode,
    received && duration(latency_s),
    dropped && `${dropped.toLocaleString("en")} dropped`,
    stalled_s && `stalled the writer ${duration(stalled_s)}`,
  ];
  return [name, facts.filter(Boolean).join(" · ")];
}

function duration(seconds) {
  if (!Number.isFinite(seconds)) return UNKNOWN;
  if (seconds < 1e-3) return `${(seconds * 1e6).toFixed(0)} µs`;
  if (seconds < 1) return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return `${seconds.toFixed(1)} s`;
}
