import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { logIn, session } from "../core/gateway.js";
import { redraw } from "../core/live.js";

const LONGEST_FILE = 1 << 20;
const INVALID_LOGIN = "a user name has only letters, digits, - and _, and a password has no spaces";

export function login() {
  const field = (label, props) => h("label", label, h("input", { required: true, ...props }));
  return h(
    "main.login",
    h("h1.brand", h("img", { src: "icon.svg", alt: "" }), "Log in to Volery"),
    h("p.problem", { role: "alert" }, session.endReason && `${sentence(session.endReason)}.`),
    !isSecureContext && h("p.faint", "This page is not encrypted: others on the network can read what you send."),
    h("p", "The quickest way is a link from your terminal:"),
    h("pre.command", "volery dashboard"),
    h("label", "Or choose your credential file", h("input", { type: "file", onchange: withFile })),
    h(
      "form",
      { onsubmit: withPassword },
      field("Or give your user name", { name: "user", autocomplete: "username", autocapitalize: "none" }),
      field("and password", { name: "password", type: "password", autocomplete: "current-password" }),
      h("button.primary", "Log in"),
    ),
  );
}

function withPassword(event) {
  event.preventDefault();
  attempt(async () => Object.fromEntries(new FormData(event.target)));
}

function withFile({ target }) {
  const [file] = target.files;
  target.value = "";
  if (file) attempt(() => read(file));
}

async function attempt(find) {
  try {
    const { user, password } = await find();
    await logIn(user.trim(), password.trim());
  } catch (failure) {
    session.endReason = failure.code === "invalid" ? INVALID_LOGIN : failure.message;
  }
  redraw();
}

async function read(file) {
  try {
    const { user, password } = await new Response(file.slice(0, LONGEST_FILE)).json();
    return { user: user.toString(), password: password.toString() };
  } catch {
    throw new Error(`the file ${file.name} is not a credential in UTF-8, such as client.json`);
  }
}
