// Finds out who is here, and ties the controls together.

import { add, call, json, useKey } from "./api.js";
import { exchange } from "./chat.js";
import { watch } from "./panels.js";

const $ = (id) => document.getElementById(id);
let messages = [], open = null;

function notify(text) {
  Object.assign($("notice"), { textContent: text, hidden: !text });
}

async function enter(hasTried) {
  const ways = await json("auth").catch(() => ({}));
  try {
    const models = await json("v1/models");
    const me = ways.required && ways.callers ? await json("auth/me") : {};
    $("model").replaceChildren();
    for (const { id } of models.data) add($("model"), "option", "", id).value = id;
    $("caller").textContent = me.caller ?? "";
    $("key-form").hidden = $("login").hidden = true;
    $("logout").hidden = !ways.required;
    $("model-label").hidden = $("send").disabled = !models.data.length;
    notify(models.data.length ? "" : "There is no model to ask.");
  } catch (error) {
    const needsCredential = error.status === 401;
    $("key-form").hidden = !needsCredential;
    $("login").hidden = !needsCredential || !ways.login;
    notify(needsCredential && !hasTried ? `${ways.login ? "Log in, or give" : "Give"} an API key.` : error.message);
  }
}

async function send() {
  const asked = [...messages, { role: "user", content: $("message").value }], own = (open = new AbortController());
  $("message").value = "";
  [$("send").hidden, $("stop").hidden] = [true, false];
  $("turns").querySelector(":scope > .hint")?.remove();
  const reply = await exchange($("turns"), $("model").value, asked, own.signal);
  if (reply === null) $("message").value ||= asked.at(-1).content;
  else if (own.signal.reason !== "cleared") messages = [...asked, { role: "assistant", content: reply }];
  [$("send").hidden, $("stop").hidden, open] = [false, true, null];
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!open && !$("send").disabled) send();
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => open?.abort());
$("clear").addEventListener("click", () => {
  open?.abort("cleared");
  messages = [];
  $("turns").replaceChildren();
});
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
  $("key").value = "";
  enter(true);
});
$("logout").addEventListener("click", async () => {
  try {
    if ((await json("auth")).login) await call("auth/logout", { method: "POST" });
    location.reload();
  } catch (error) {
    notify(`You are still logged in. ${error.message}`);
  }
});

enter(false);
watch($("panels"), $("panels-note"));
