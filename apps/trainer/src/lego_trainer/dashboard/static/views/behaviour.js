// What the agent does, over time. Each chart states its rule.
import { html } from "../vendor/htm-preact.js";
import { colour } from "../axes.js";
import { Chart } from "../chart.js";
import { percent } from "../format.js";
import { Heading } from "../parts.js";
import { Scope, Steps } from "../steps.js";

const KINDS = ["read", "edit", "test", "search", "shell", "delegate", "code", "other"];
const RATES = [
  ["reread", "Re-reading after an edit", "Of rollouts that edit, those that then read the file or run git diff."],
  ["tested", "Running tests", "Rollouts in which the model itself starts a test runner in the shell."],
  ["recovered", "Recovery after errors", "Of rollouts that were told of a failure, those that ended solved."],
  ["malformed", "Malformed calls", "Replies with a tool call that did not parse, or did not fit its schema.", [0, 0.04]],
  ["reasoning", "Share of reasoning", "Its characters, over those of reasoning, text and tool arguments."],
  ["called", "Calling tools", "Rollouts with at least one tool call."],
];

export function Behaviour({ run, data, query }) {
  const steps = new Steps(run, data, query);
  const used = steps.keys("tools");
  const mix = KINDS.map((kind, at) => ({
    ...steps.series(kind, { tool: kind }, (part) => part.tools[kind], (part) => part.scored),
    colour: colour(at),
  })).filter(({ name }) => used.includes(name));
  const note = "Actions per rollout. A shell command counts as what it does, and a code block without tool calls as code.";
  return html`
    <${Heading} title="Behaviour" note="Of the scored rollouts, by the same rules for every harness."><${Scope} steps=${steps} /><//>
    <div class="charts thirds">
      <${Chart} title="Tool mix" note=${note} series=${mix} stacked wide legend />
      ${RATES.map(
        ([key, title, rule, range = [0, 1]]) =>
          html`<${Chart} title=${title} note=${rule} series=${[steps.rate(title, key)]} format=${percent} range=${range} />`,
      )}
    </div>`;
}
