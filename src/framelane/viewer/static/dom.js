// Whatever comes from a lane goes into the page through setText alone.

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

/** Gives `parent` exactly `count` children, and keeps those that it has. */
export function resize(parent, count, create) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(create());
  return [...parent.children];
}

/** Lays the children of `grid` out as squarely as can be. */
export function square(grid) {
  grid.style.setProperty("--columns", Math.ceil(Math.sqrt(grid.children.length)) || 1);
}

/** Steps of the golden angle keep any few hues apart. */
export function setHue(element, index) {
  element.style.setProperty("--hue", (170 + index * 137.5) % 360);
}
