// Asks the viewer for news, has them drawn, and only then asks again. It finds a viewer that has
// restarted: access.py explains how, and why nobody else gets in.

import KEY from "./key.js";

const RETRY_MS = 1000;
const SILENCE_MS = 4000;
const TOKEN_LENGTH = 32;
const GONE = "Disconnected. This page goes on when the viewer is back.";
const SILENT = "The viewer is not answering.";

export function stayConnected({ wishes, show, showOffline }) {
  let socket = null;
  let isConnecting = false;
  let watchdog;

  function expectNews() {
    clearTimeout(watchdog);
    watchdog = setTimeout(showOffline, SILENCE_MS, SILENT);
  }

  function retry(why) {
    socket = null;
    clearTimeout(watchdog);
    showOffline(why);
    setTimeout(connect, RETRY_MS);
  }

  async function connect() {
    if (socket || isConnecting || document.hidden) return;
    isConnecting = true;
    const { token, why } = await findToken().catch(() => ({ why: GONE }));
    isConnecting = false;
    if (!token) return retry(why);
    if (document.hidden) return;
    history.replaceState(null, "", `/${token}/`); // So that a reload works.
    const own = (socket = open(`/${token}/news`));
    const images = [];
    expectNews();
    own.onopen = () => own.send(wishes());
    own.onmessage = async ({ data }) => {
      if (typeof data !== "string") return images.push(data);
      const bitmaps = await Promise.all(images.splice(0).map((image) => createImageBitmap(image)));
      if (socket !== own) return;
      expectNews();
      show(JSON.parse(data), bitmaps);
      requestAnimationFrame(() => own.readyState === WebSocket.OPEN && own.send(wishes()));
    };
    own.onclose = () => retry(GONE);
  }

  // A page that nobody sees holds no reader.
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden || !socket) return connect();
    clearTimeout(watchdog);
    socket.onclose = null;
    socket.close();
    socket = null;
  });
  connect();
}

/** Not with fetch, whose connection to a stranger the browser might use again, with a token. */
async function findToken() {
  const challenge = crypto.randomUUID();
  const socket = open(`/hello?${challenge}`);
  const greeting = await new Promise((resolve, reject) => {
    socket.onmessage = ({ data }) => resolve(data);
    socket.onclose = reject;
    setTimeout(resolve, SILENCE_MS, null);
  });
  socket.close();
  if (greeting === null) return { why: SILENT };
  const { salt, proof } = JSON.parse(greeting);
  if (proof !== (await sign(`proof ${salt} ${challenge}`))) {
    return { why: "Disconnected. Another program has this port." };
  }
  return { token: (await sign(`token ${salt}`)).slice(0, TOKEN_LENGTH) };
}

function open(path) {
  return new WebSocket(`ws://${location.host}${path}`);
}

async function sign(text) {
  const [secret, message] = [KEY, text].map((each) => new TextEncoder().encode(each));
  const method = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", secret, method, false, ["sign"]);
  const bytes = new Uint8Array(await crypto.subtle.sign("HMAC", key, message));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
