// Switches between the light and dark themes. The system's applies until the user chooses.

import { h } from "../core/dom.js";

const STORED = "volery-theme";
const HALF_MOON = "M8 2a6 6 0 1 0 0 12a6 6 0 0 0 0-12M8 2v12M10 3v10M11.5 4v8M13 6v4";
const system = matchMedia("(prefers-color-scheme: dark)");

export function themeButton() {
  const label = "Switch between light and dark";
  const picture = h("svg.icon", { viewBox: "0 0 16 16" }, h("path", { d: HALF_MOON }));
  return h("button.quiet", { onclick: toggle, "aria-label": label, title: label }, picture);
}

/** Switches the theme. A second switch goes back to following the system. */
function toggle() {
  if (localStorage.getItem(STORED)) localStorage.removeItem(STORED);
  else localStorage.setItem(STORED, system.matches ? "light" : "dark");
  apply();
}

function apply() {
  document.documentElement.style.colorScheme = localStorage.getItem(STORED) ?? "";
}

apply();
