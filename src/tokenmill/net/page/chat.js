// One exchange: the streamed reply, and then where its time went.

import { add, call, duration } from "./api.js";

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The stream ended before the reply did.");
}

// Another engine gives no timeline, so only what the browser saw is known.
function phases({ timeline, sent, first, last }) {
  if (timeline?.first_token_ms == null) {
    return [["wait", "First token", first - sent], ["decode", "Decode", last - first]];
  }
  return [
    ["wait", "Network", Math.max(0, last - sent - timeline.first_token_ms - timeline.decode_ms)],
    ["queue", "Queue", timeline.queue_ms],
    ["prefill", "Prefill", timeline.prefill_ms],
    ["decode", "Decode", timeline.decode_ms],
  ];
}

function facts({ usage, timeline, headers, finish }, decodeMs) {
  const found = [];
  if (usage) {
    const cached = usage.prompt_tokens_details?.cached_tokens;
    found.push(`${usage.prompt_tokens} tokens in${cached ? `, ${cached} cached` : ""}`, `${usage.completion_tokens} out`);
    if (usage.completion_tokens > 1) found.push(`${duration(decodeMs / (usage.completion_tokens - 1))} a token`);
  }
  if (timeline?.draft_tokens) found.push(`${timeline.accepted_tokens} of ${timeline.draft_tokens} drafts kept`);
  if (timeline?.preemptions) found.push(`preempted for ${duration(timeline.preempted_ms)}`);
  if (finish === "length") found.push("cut short by its token limit");
  const backend = headers.get("X-Tokenmill-Backend");
  if (backend) found.push(headers.has("X-Tokenmill-Fallback") ? `fell back to ${backend}` : backend);
  return found.join(" · ");
}

function drawTimeline(turn, seen) {
  const timeline = add(turn, "div", "timeline");
  const [bar, legend, parts] = [add(timeline, "div", "bar"), add(timeline, "div", "legend"), phases(seen)];
  for (const [kind, name, ms] of parts) {
    add(bar, "span", kind).style.flexGrow = ms;
    add(legend, "span", kind, `${name} ${duration(ms)}`);
  }
  add(timeline, "p", "facts", facts(seen, parts.at(-1)[2]));
}

// Returns the reply's text, or null if it failed.
export async function exchange(turns, model, messages, signal) {
  add(add(turns, "div", "turn user"), "p", "text", messages.at(-1).content);
  const turn = add(turns, "div", "turn assistant");
  const [thought, text] = [add(turn, "p", "thought"), add(turn, "p", "text")];
  const body = { model, messages, stream: true, stream_options: { include_usage: true }, include_timeline: true };
  const seen = { sent: performance.now() };
  turns.scrollTop = turns.scrollHeight;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    seen.headers = response.headers;
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const [choice, follows] = [event.choices?.[0], turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40];
      const [said, reasoned] = [choice?.delta?.content, choice?.delta?.reasoning ?? choice?.delta?.reasoning_content];
      if (said) text.append(said);
      if (reasoned) thought.append(reasoned);
      if (said || reasoned || choice?.finish_reason) seen.first ??= performance.now();
      if (choice) seen.last = performance.now();
      seen.finish ||= choice?.finish_reason;
      seen.usage = event.usage ?? seen.usage;
      seen.timeline = event.timeline ?? seen.timeline;
      if (follows) turns.scrollTop = turns.scrollHeight;
    }
    drawTimeline(turn, seen);
    return text.textContent;
  } catch (error) {
    add(turn, "p", signal.aborted ? "hint" : "error", signal.aborted ? "Stopped." : error.message);
    return signal.aborted ? text.textContent : null;
  } finally {
    turns.scrollTop = turns.scrollHeight;
  }
}
