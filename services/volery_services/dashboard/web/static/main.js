// Chooses the view, and draws it inside the frame.

import { patch } from "./core/dom.js";
import { redeem, session } from "./core/gateway.js";
import { drawNow, start, watch } from "./core/live.js";
import { here, link } from "./core/place.js";
import { empty } from "./parts/blocks.js";
import { frame, watchHealth } from "./parts/frame.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { login } from "./views/login.js";
import { node } from "./views/node.js";
import { nodes } from "./views/nodes.js";
import { overview } from "./views/overview.js";
import { topology } from "./views/topology.js";

const VIEWS = new Map([
  ["overview", [overview]],
  ["topology", [topology]],
  ["jobs", [jobs, job]],
  ["nodes", [nodes, node]],
]);
const page = document.getElementById("page");
let lastPath = pathOf(here());

function draw() {
  if (!session.token) {
    document.getElementById("dialog").close();
    document.title = "Log in · Volery";
    return patch(page, login());
  }
  const place = here();
  const me = watch("whoami", {}, { name: `whoami ${session.token}`, everyMs: 10_000 }).value;
  const health = watchHealth();
  const view = VIEWS.get(place.view)?.[place.subject ? 1 : 0] ?? lost;
  patch(page, frame({ place, me, health }, view({ ...place, me, health })));
  const heading = page.querySelector("h1")?.textContent;
  document.title = [heading, "Volery"].filter(Boolean).join(" · ");
}

function lost() {
  return empty("There is no such page", "The links above lead to all that there are.");
}

function pathOf(place) {
  return link(place.view, place.subject);
}

async function takeTicket() {
  const ticket = location.hash.match(/^#ticket=(.+)/)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", link("overview"));
  await redeem(ticket).catch((refusal) => (session.farewell = refusal.message));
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
