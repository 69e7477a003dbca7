// The values of a small array or a number, now and over the last frames that the page was sent.

import { fromTemplate, resize, setHue, setText } from "./dom.js";

const MOST_MOMENTS = 300;
const SIDE = 1000; // Of the drawing's own coordinates.

export class Plot {
  element = fromTemplate("plot");
  #moments = [];

  add({ name, values, texts, count }, isAfterGap) {
    if (this.#moments.at(-1)?.values.length !== values.length) this.#moments = [];
    this.#moments.push({ at: performance.now() / 1000, values, isAfterGap });
    if (this.#moments.length > MOST_MOMENTS) this.#moments.shift();

    const words = [name, ...texts];
    if (count > texts.length) words.push(`${count - texts.length} more`);
    const legend = this.element.querySelector(".legend");
    resize(legend, words.length, () => document.createElement("span")).forEach((word, index) => {
      setText(word, words[index]);
      if (index > 0 && index <= texts.length) setHue(word, index - 1);
    });
    this.#draw(values.length);
  }

  #draw(count) {
    const [svg, top, bottom, span] = this.element.querySelector(".chart").children;
    const moments = this.#moments;
    const known = moments.flatMap(({ values }) => values).filter((value) => value !== null);
    const [low, high] = [Math.min(...known), Math.max(...known)];
    const seconds = moments.at(-1).at - moments[0].at;
    const x = (at) => Math.round(seconds ? ((at - moments[0].at) / seconds) * SIDE : SIDE);
    const y = (value) => Math.round((high > low ? (high - value) / (high - low) : 0.5) * SIDE) || 0;
    const newLine = () => document.createElementNS(svg.namespaceURI, "path");
    resize(svg, count, newLine).forEach((line, index) => {
      const steps = moments.map(({ at, values, isAfterGap }, n) => {
        if (values[index] === null) return "";
        const point = `${x(at)},${y(values[index])}`;
        const begins = n === 0 || isAfterGap || moments[n - 1].values[index] === null;
        return begins ? `M${point}h0` : `L${point}`;
      });
      line.setAttribute("d", steps.join(""));
      setHue(line, index);
    });
    setText(top, known.length ? figure(high) : "");
    setText(bottom, low < high ? figure(low) : "");
    setText(span, seconds >= 1 ? `last ${seconds.toFixed(0)} s` : "");
  }
}

function figure(value) {
  return String(Number(value.toPrecision(4)));
}
