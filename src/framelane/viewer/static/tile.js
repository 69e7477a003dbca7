// One lane's card.

import { fromTemplate, resize, setHue, setText, square } from "./dom.js";
import { Plot } from "./plot.js";

const NOTICES = {
  waiting: "Waiting for the first frame",
  paused: "The writer is paused",
  closed: "The writer closed the lane",
  died: "The writer died",
};
const COLLECTOR = "Only the collector can read these frames";
const UNKNOWN = "–";
const FULL_DETAIL = [8192, 8192]; // As in records.py.
const SMALL_CARD_ROWS = 4; // The style sheet hides the others.

const drawn = new WeakMap(); // The bitmap of each canvas.
const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => draw(target)));

export class Tile {
  element = fromTemplate("tile");
  #parts = new Map();
  #plots = new Map();
  #seq = null;
  #hasGap = false; // Whether it has missed frames, which no plot should draw a line across.

  constructor(name, onClick) {
    setText(this.#part("h2"), name);
    setText(this.#part(".seq"), UNKNOWN);
    this.#part("h2").title = name;
    this.#part(".enlarge").ariaLabel = `Enlarge ${name}`;
    this.#part(".enlarge").onclick = onClick;
    this.#part(".actual").onclick = () => this.#zoom(!this.element.matches(".zoomed"));
    for (const table of this.element.querySelectorAll("table")) table.append(fromTemplate("more"));
  }

  /** The width and height for pictures in the display's pixels, or null if none can be seen. */
  sizeInSight() {
    const { top, bottom } = this.element.getBoundingClientRect();
    const { width, height } = this.#part(".screen").getBoundingClientRect();
    if (bottom < 0 || top > innerHeight || !width || !height) {
      this.#hasGap = true;
      return null;
    }
    if (this.element.matches(".enlarged, :only-child")) return FULL_DETAIL;
    this.#zoom(false);
    return [width, height].map((side) => Math.ceil(side * devicePixelRatio));
  }

  setEnlarged(isEnlarged) {
    this.element.classList.toggle("enlarged", isEnlarged);
    this.#part(".enlarge").ariaExpanded = isEnlarged;
    this.#zoom(false);
  }

  focus() {
    this.#part(".enlarge").focus({ preventScroll: true });
  }

  showUnknown() {
    this.#hasGap = true;
    this.showStatus({ state: "unknown", rate: null, stats: null });
  }

  showStatus({ state, problem, rate, stats }, viewerPid) {
    const { readers = [], shares = [], senders = [], is_collector } = stats ?? {};
    const others = readers.filter((reader) => reader.pid !== viewerPid);
    const timed = (others.length ? others : readers).filter((reader) => reader.latency_s);
    const slowest = Math.max(...timed.map((reader) => reader.latency_s));
    this.element.dataset.state = state;
    setText(this.#part(".state"), state);
    setText(this.#part(".notice"), problem || (is_collector ? COLLECTOR : (NOTICES[state] ?? "")));
    setText(this.#part(".rate"), perSecond(rate));
    setText(this.#part(".latency"), duration(slowest));
    setText(this.#part(".latency-of"), others.length ? "latency" : "viewer’s lag");
    setText(this.#part(".reader-count"), stats ? String(others.length) : UNKNOWN);
    setText(this.#part(".device"), is_collector ? "collector" : (stats?.device ?? ""));
    if (is_collector) setText(this.#part(".seq"), count(stats.frames));
    fillStallsFirst(this.#part(".readers"), others, is_collector ? describeCollector : describeReader);
    fillStallsFirst(this.#part(".shares"), shares, describeShare);
    const behind = senders.toSorted((a, b) => b.unread - a.unread);
    fill(this.#part(".senders"), behind.map((sender) => describeSender(sender, readers[0])));
  }

  showFrame({ seq, arrays, array_count, meta, meta_count, plots }, bitmaps) {
    const pictures = this.#part(".pictures");
    const shown = arrays.filter((array) => array.size);
    const figures = resize(pictures, shown.length, () => fromTemplate("figure"));
    figures.forEach((figure, index) => showPicture(figure, shown[index], bitmaps[index]));
    square(pictures);
    const contents = array_count === 1 ? typeOf(arrays[0]) : `${array_count} arrays`;
    pictures.dataset.instead = plots.length ? "" : contents;
    if (seq !== this.#seq) this.#showPlots(plots, shown.length ? ".details" : ".screen");
    this.#seq = seq;
    setText(this.#part(".seq"), count(seq));
    fill(this.#part(".arrays"), arrays.map(describeArray), array_count);
    fill(this.#part(".meta"), meta, meta_count);
  }

  #showPlots(plots, place) {
    const grid = this.#part(".plots");
    this.#plots = new Map(plots.map(({ name }) => [name, this.#plots.get(name) ?? new Plot()]));
    for (const plot of plots) this.#plots.get(plot.name).add(plot, this.#hasGap);
    this.#hasGap = false;
    grid.replaceChildren(...Array.from(this.#plots.values(), (plot) => plot.element));
    grid.hidden = !plots.length;
    square(grid);
    if (grid.parentElement === this.#part(place)) return;
    this.#part(place === ".screen" ? ".pictures" : ".meta").after(grid);
  }

  #zoom(isZoomed) {
    this.element.classList.toggle("zoomed", isZoomed);
    this.#part(".actual").ariaPressed = isZoomed;
  }

  #part(selector) {
    if (!this.#parts.has(selector)) this.#parts.set(selector, this.element.querySelector(selector));
    return this.#parts.get(selector);
  }
}

function showPicture(figure, { name, size, boxes }, bitmap) {
  const [picture, caption] = figure.children;
  const [canvas, overlay] = picture.children;
  picture.style.setProperty("--width", bitmap.width);
  picture.style.setProperty("--aspect", bitmap.width / bitmap.height);
  canvas.classList.toggle("coarse", Math.max(...size) <= 128);
  if (!drawn.has(canvas)) resizes.observe(canvas);
  drawn.get(canvas)?.close();
  drawn.set(canvas, bitmap);
  draw(canvas);
  setText(caption, name);
  resize(overlay, boxes.length, () => fromTemplate("box")).forEach((element, index) => {
    const { x1, y1, x2, y2, label, score } = boxes[index];
    element.style.inset = [y1, 1 - x2, 1 - y2, x1].map((share) => `${share * 100}%`).join(" ");
    element.classList.toggle("high", y1 < 0.1); // A label above it would be cut off.
    setHue(element, [...label].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 997, 0));
    setText(element.firstChild, `${label} ${score?.toFixed(2) ?? ""}`.trim());
  });
}

/** Left to itself, a browser drops thin lines of a canvas that it shrinks by more than half. */
function draw(canvas) {
  const bitmap = drawn.get(canvas);
  const shrinking = (canvas.clientWidth * devicePixelRatio) / bitmap.width;
  if (!shrinking) return;
  const scale = shrinking < 0.7 ? shrinking : 1;
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  if (canvas.width !== width) canvas.width = width;
  if (canvas.height !== height) canvas.height = height;
  const context = canvas.getContext("2d", { alpha: false });
  context.imageSmoothingQuality = "medium";
  context.drawImage(bitmap, 0, 0, width, height);
}

/** `total` includes the rows that were never sent. Returns the rows' elements. */
function fill(table, rows, total = rows.length) {
  const [small, large] = table.tFoot.rows[0].cells;
  const more = (shown) => (total > shown ? `${total - shown} more` : "");
  setText(small, more(SMALL_CARD_ROWS));
  setText(large, more(rows.length));
  const elements = resize(table.tBodies[0], rows.length, () => document.createElement("tr"));
  elements.forEach((row, index) => {
    const cells = resize(row, rows[index].length, () => document.createElement("td"));
    cells.forEach((cell, column) => setText(cell, rows[index][column]));
  });
  return elements;
}

function fillStallsFirst(table, parts, describe) {
  const sorted = parts.toSorted((a, b) => stallPercent(b) - stallPercent(a));
  fill(table, sorted.map(describe)).forEach((row, index) => {
    row.classList.toggle("stalling", stallPercent(sorted[index]) > 0);
  });
}

function stallPercent({ stall_share }) {
  return stall_share >= 0.01 ? Math.round(stall_share * 100) : 0;
}

function row(name, ...facts) {
  return [name, facts.filter(Boolean).join(" · ")];
}

function typeOf({ shape, dtype }) {
  return `${shape.join("×")} ${dtype}`.trim();
}

function describeArray(array) {
  const { name, reading, bad_boxes, values } = array;
  const ignored = bad_boxes && `${bad_boxes} ${bad_boxes === 1 ? "box" : "boxes"} not drawn`;
  return row(name || "array", typeOf(array), reading, ignored, values.join(", "));
}

function describeReader(reader) {
  const { name, pid, mode, share, owed, unread, depth, dropped, latency_s } = reader;
  return row(
    name,
    pid && `pid ${pid}`,
    stallPercent(reader) && `stalls ${stallPercent(reader)}%`,
    share === null ? mode : `share ${share}, owes ${owed}`,
    unread && mode !== "latest" && `lag ${unread}/${depth}`,
    latency_s && duration(latency_s),
    dropped && `${count(dropped)} dropped`,
  );
}

function describeShare(share) {
  const { name, members, done_per_s, waiting, retried, given_up, dropped } = share;
  return row(
    name,
    `share of ${members}`,
    stallPercent(share) && `stalls ${stallPercent(share)}%`,
    `${perSecond(done_per_s)} done/s`,
    waiting && `${count(waiting)} waiting`,
    retried && `${count(retried)} retried`,
    given_up && `${count(given_up)} given up`,
    dropped && `${count(dropped)} dropped`,
  );
}

function describeCollector({ name, pid, writers, writers_ended, writers_failed }) {
  return row(
    name,
    pid && `pid ${pid}`,
    `collects from ${writers}`,
    writers_ended && `${writers_ended} ended`,
    writers_failed && `${writers_failed} failed`,
  );
}

function describeSender({ name, pid, frames_per_s, unread }, collector) {
  const lag = unread && `lag ${unread}/${collector?.depth ?? UNKNOWN}`;
  return row(name, pid && `pid ${pid}`, `writes ${perSecond(frames_per_s)}/s`, lag);
}

function count(number) {
  return number.toLocaleString("en");
}

function perSecond(rate) {
  if (rate === null) return UNKNOWN;
  return rate.toFixed(rate >= 10 ? 0 : rate >= 0.095 || !rate ? 1 : 2);
}

function duration(seconds) {
  if (!Number.isFinite(seconds)) return UNKNOWN;
  if (seconds < 1e-3) return `${(seconds * 1e6).toFixed(0)} µs`;
  if (seconds < 1) return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return `${seconds.toFixed(1)} s`;
}
