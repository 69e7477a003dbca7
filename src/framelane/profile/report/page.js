"use strict";

const ROW_PX = 22;
const NARROWEST = 0.001;
const NARROWEST_LABELLED = 0.02;
const PROMINENT = 0.25;
const THREAD_DEPTH = 2;
const HINT = "Click a box to zoom in. Esc, or a box above it, zooms out.";

const graph = document.getElementById("flames");
if (graph) showFlames();

function showFlames() {
  const [search, samples, status] = ["search", "samples", "status"].map((id) =>
    document.getElementById(id),
  );
  const boxes = tree(JSON.parse(graph.dataset.boxes));
  const root = boxes[0];
  const weight = (box) => box.running + (samples.value === "all" ? box.waiting : 0);
  const matches = (box) =>
    search.value && `${box.name} ${box.place}`.toLowerCase().includes(search.value.toLowerCase());
  const amount = (ms) =>
    `${ms.toLocaleString("en", { maximumFractionDigits: ms < 10 ? 1 : 0 })} ms, ` +
    `${((100 * ms) / (weight(root) || 1)).toFixed(1)}% of all`;
  let focus = root;

  function draw() {
    const placed = [];
    for (let box = focus.parent; box; box = box.parent) placed.unshift([box, 0, 1]);
    for (const pending = [[focus, 0, 1]]; pending.length; ) {
      let [box, left] = placed[placed.push(pending.pop()) - 1];
      for (const child of box.children) {
        const width = weight(child) / weight(focus);
        if (width >= NARROWEST) pending.push([child, left, width]);
        left += width;
      }
    }
    // Slivers, as of imports, can be hundreds of rows deep. They wait for a zoom or a search.
    const notable = placed.filter(([box, , width]) => width >= NARROWEST_LABELLED || matches(box));
    const deepest = notable.reduce((depth, [box]) => Math.max(depth, box.depth), 0);
    const shown = placed.filter(([box]) => box.depth <= deepest + 1);
    graph.replaceChildren();
    for (const [box, left, width] of shown) graph.append(button(box, left, width));
    const rows = deepest + (shown.some(([box]) => box.depth > deepest) ? 2 : 1);
    graph.style.height = `${rows * ROW_PX}px`;
    rest();
  }

  function button(box, left, width) {
    const element = document.createElement("button");
    element.box = box;
    element.textContent = box.name;
    element.classList.toggle("owner", !box.place);
    element.classList.toggle("above", box.depth < focus.depth);
    element.classList.toggle("match", Boolean(matches(box)));
    element.classList.toggle("blamed", box.blamed);
    element.classList.toggle("narrow", width < NARROWEST_LABELLED);
    element.style.left = `${left * 100}%`;
    element.style.width = `${width * 100}%`;
    element.style.top = `${box.depth * ROW_PX}px`;
    element.style.setProperty("--hue", hue(box));
    element.onmouseenter = element.onfocus = () => {
      status.textContent = [box.name, box.place, amount(weight(box))].filter(Boolean).join(" · ");
    };
    element.onclick = () => {
      focus = box;
      draw();
      graph.children[box.depth].focus({ preventScroll: true });
    };
    return element;
  }

  function rest() {
    let found = 0;
    for (const pending = [root]; search.value && pending.length; ) {
      const box = pending.pop();
      if (matches(box)) found += weight(box);
      else pending.push(...box.children);
    }
    status.textContent = search.value ? `Found in ${amount(found)}` : HINT;
  }

  // Warm where the thread mostly ran and cool where it was mostly blocked, with a shade per file.
  function hue(box) {
    let shade = 0;
    for (const letter of box.place.replace(/:\d+$/, "")) {
      shade = (shade * 31 + letter.codePointAt(0)) % 37;
    }
    return shade + (weight(box) > 2 * box.running ? 185 : 12);
  }

  // What the headline names must not hide among blocked samples, or among idle threads.
  function showBlamed() {
    const time = (box) => box.running + box.waiting;
    const blamed = boxes.filter((box) => box.blamed);
    if (blamed.some((box) => box.waiting > box.running)) samples.value = "all";
    const [main] = blamed.sort((a, b) => time(b) - time(a));
    if (!main || weight(main) >= PROMINENT * weight(root)) return;
    for (focus = main; focus.depth > THREAD_DEPTH; focus = focus.parent) {
      if (weight(main) < PROMINENT * weight(focus.parent)) break;
    }
  }

  function zoomOut() {
    const place = document.activeElement.box;
    focus = root;
    draw();
    if (!place) return;
    const same = [...graph.children].find((element) => element.box === place);
    (same ?? graph.firstChild).focus({ preventScroll: true });
  }

  if (!root.running) samples.value = "all";
  showBlamed();
  document.onkeydown = ({ key, target }) => {
    const clearsSearch = target === search && search.value;
    if (key === "Escape" && focus !== root && !clearsSearch) zoomOut();
  };
  search.oninput = draw;
  samples.onchange = () => {
    focus = root;
    draw();
  };
  graph.onmouseleave = rest;
  draw();
}

function tree(rows) {
  const path = [];
  return rows.map(([depth, name, place, running, waiting, blamed]) => {
    const parent = path[depth - 1];
    path[depth] = { depth, name, place, running, waiting, blamed, parent, children: [] };
    parent?.children.push(path[depth]);
    return path[depth];
  });
}
