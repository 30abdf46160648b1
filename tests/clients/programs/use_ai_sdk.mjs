import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [job, url] = process.argv.slice(2);
const baseURL = `${url}/v1`;
const models = {
  chat: () => createOpenAI({ baseURL }).chat("tiny"),
  responses: () => createOpenAI({ baseURL })("tiny"),
  messages: () => createAnthropic({ baseURL })("tiny"),
};
const weather = tool({
  description: "Gives the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Forecast for ${city}: sunny`,
});
const request = { model: models[job](), tools: { weather }, stopWhen: stepCountIs(3), prompt: "How is the weather?" };

console.log((await generateText(request)).text);
const streamed = streamText(request);
console.log(await streamed.text);
console.log((await streamed.steps)[0].reasoningText);
