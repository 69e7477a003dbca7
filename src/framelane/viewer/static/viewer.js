// Asks the server for news, draws them, and only then asks again. records.py has the messages.

import { Tile, setText } from "./tile.js";

const RETRY_MS = 1000;

const board = document.querySelector("main");
const summary = document.querySelector("#summary");
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const tiles = new Map();
let enlarged = null;
let socket = null;

function connect() {
  if (socket || document.hidden) return;
  const url = new URL("news", location.href);
  url.protocol = "ws:";
  const own = (socket = new WebSocket(url));
  const images = [];
  own.onopen = () => own.send(wishes());
  own.onmessage = async ({ data }) => {
    if (typeof data !== "string") return images.push(data);
    const bitmaps = await Promise.all(images.splice(0).map((image) => createImageBitmap(image)));
    show(JSON.parse(data), bitmaps);
    requestAnimationFrame(() => own.readyState === WebSocket.OPEN && own.send(wishes()));
  };
  own.onclose = () => {
    socket = null;
    document.body.classList.add("offline");
    setText(summary, "Disconnected. Is the viewer still running?");
    setTimeout(connect, RETRY_MS);
  };
}

function wishes() {
  const sizes = [...tiles].map(([name, tile]) => [name, tile.sizeInSight()]);
  const wanted = sizes.filter(([name, size]) => size && (enlarged ?? name) === name);
  return JSON.stringify(Object.fromEntries(wanted));
}

function show({ lanes, frames, viewer_pid }, bitmaps) {
  if (lanes) {
    arrange(lanes.map((lane) => lane.name).sort(byName));
    for (const lane of lanes) tiles.get(lane.name).showStatus(lane, viewer_pid);
    const live = lanes.filter((lane) => lane.state === "live").length;
    setText(summary, `${lanes.length} ${lanes.length === 1 ? "lane" : "lanes"}, ${live} live`);
    document.querySelector("#empty").hidden = lanes.length > 0;
    document.body.classList.remove("offline");
  }
  for (const frame of frames) {
    const own = bitmaps.splice(0, frame.arrays.filter((array) => array.has_image).length);
    tiles.get(frame.lane)?.showFrame(frame, own);
  }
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
  enlarged = name;
  for (const [other, tile] of tiles) tile.setEnlarged(other === name);
}

addEventListener("keydown", ({ key }) => key === "Escape" && enlarge(null));

// A page that nobody sees holds no reader.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden || !socket) return connect();
  socket.onclose = null;
  socket.close();
  socket = null;
});

connect();
