// Chooses the view, and draws it inside the frame.

import { patch } from "./core/dom.js";
import { redeem, session } from "./core/gateway.js";
import { drawNow, redraw, start, watch } from "./core/live.js";
import { here, link } from "./core/place.js";
import { empty, pending } from "./parts/blocks.js";
import { frame, watchHealth } from "./parts/frame.js";

/** For each path, the name of its list view and of its detail view. */
const VIEWS = new Map([
  ["overview", ["overview"]],
  ["topology", ["topology"]],
  ["jobs", ["jobs", "job"]],
  ["nodes", ["nodes", "node"]],
]);
const FETCH_THE_REST_MS = 3000;
const views = new Map();
const page = document.getElementById("page");
let lastPath = pathOf(here());

function draw() {
  if (!session.token) {
    document.getElementById("dialog").close();
    document.title = "Log in · Volery";
    return patch(page, viewNamed("login")());
  }
  const place = here();
  const me = watch("whoami", {}, { name: `whoami ${session.token}`, everyMs: 10_000 }).value;
  const health = watchHealth();
  const name = VIEWS.get(place.view)?.[place.subject ? 1 : 0];
  const view = name ? viewNamed(name) : notFound;
  patch(page, frame({ place, me, health }, view({ ...place, me, health })));
  const heading = page.querySelector("h1")?.textContent;
  document.title = [heading, "Volery"].filter(Boolean).join(" · ");
}

/** Returns a view, and loads its module on first use, so that the first view shows sooner. */
function viewNamed(name) {
  if (!views.has(name)) {
    const unloaded = () => empty("This view did not load", "Reload the page once the dashboard answers.");
    views.set(name, () => pending({}));
    import(`./views/${name}.js`)
      .then((module) => module[name], () => unloaded)
      .then((view) => redraw(views.set(name, view)));
  }
  return views.get(name);
}

function notFound() {
  return empty("There is no such page", "The links above lead to all that there are.");
}

function pathOf(place) {
  return link(place.view, place.subject);
}

async function takeTicket() {
  const ticket = location.hash.match(/^#ticket=(.+)/)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", link("overview"));
  await redeem(ticket).catch((failure) => (session.endReason = failure.message));
}

addEventListener("hashchange", async () => {
  await takeTicket();
  drawNow();
  if (lastPath === (lastPath = pathOf(here()))) return;
  page.querySelector("main")?.focus({ preventScroll: true });
  scrollTo(0, 0);
});

addEventListener("keydown", (event) => {
  const search = page.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input")) return;
  event.preventDefault();
  search.select();
});

addEventListener("storage", drawNow);

await takeTicket();
start(draw);
setTimeout(() => ["login", ...VIEWS.values()].flat().forEach(viewNamed), FETCH_THE_REST_MS);
