// The page: a card for each lane, and who stalls whom. records.py has the messages.

import { stayConnected } from "./connection.js";
import { resize, setText } from "./dom.js";
import { Tile } from "./tile.js";

const MOST_STALLS = 5;

const board = document.querySelector("main");
const summary = document.querySelector("#summary");
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const tiles = new Map();
let enlarged = null;
let scrolledTo = 0;

function wishes() {
  const sizes = [...tiles].map(([name, tile]) => [name, tile.sizeInSight()]);
  const wanted = sizes.filter(([, size]) => size);
  return JSON.stringify(Object.fromEntries(wanted));
}

function show({ lanes, stalls, frames, viewer_pid }, bitmaps) {
  if (lanes) {
    arrange(lanes.map((lane) => lane.name).sort(byName));
    for (const lane of lanes) tiles.get(lane.name).showStatus(lane, viewer_pid);
    showStalls(stalls);
    const live = lanes.filter((lane) => lane.state === "live").length;
    setText(summary, `${lanes.length} ${lanes.length === 1 ? "lane" : "lanes"}, ${live} live`);
    document.querySelector("#empty").hidden = lanes.length > 0;
    document.body.classList.remove("offline");
  }
  for (const frame of frames) {
    const own = bitmaps.splice(0, frame.arrays.filter((array) => array.size).length);
    tiles.get(frame.lane)?.showFrame(frame, own);
  }
}

function showOffline(why) {
  document.body.classList.add("offline");
  setText(summary, why);
  showStalls([]);
  for (const tile of tiles.values()) tile.showUnknown();
}

function showStalls(stalls) {
  const shown = stalls.slice(0, MOST_STALLS);
  if (stalls.length > shown.length) shown.push({ text: `${stalls.length - shown.length} more` });
  const list = document.querySelector("#stalls");
  resize(list, shown.length, () => document.createElement("li")).forEach((item, index) => {
    setText(item, shown[index].text);
    item.classList.toggle("cause", Boolean(shown[index].is_cause));
  });
}

function arrange(names) {
  for (const [name, tile] of tiles) {
    if (names.includes(name)) continue;
    if (name === enlarged) enlarge(null);
    tile.element.remove();
    tiles.delete(name);
  }
  names.forEach((name, place) => {
    if (tiles.has(name)) return;
    const tile = new Tile(name, () => enlarge(name === enlarged ? null : name));
    tiles.set(name, tile);
    board.insertBefore(tile.element, board.children[place] ?? null);
  });
}

function enlarge(name) {
  if (name === enlarged) return;
  if (enlarged === null) scrolledTo = scrollY;
  const chosen = tiles.get(name ?? enlarged);
  enlarged = name;
  for (const [other, tile] of tiles) tile.setEnlarged(other === name);
  scrollTo(0, name === null ? scrolledTo : 0);
  chosen.focus();
}

addEventListener("keydown", ({ key }) => key === "Escape" && enlarge(null));
stayConnected({ wishes, show, showOffline });
