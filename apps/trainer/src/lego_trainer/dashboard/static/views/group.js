// A group's rollouts side by side: what each did, what it changed, and what that earned.
import { html } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { narrow } from "../filters.js";
import { Flag } from "../flag.js";
import { plural, signed, words } from "../format.js";
import { Clipped, Empty, Heading, Load, Paged, Reward, Tag } from "../parts.js";
import { link, stepLink } from "../route.js";
import { Diffs } from "./results.js";

const COLUMNS = 16;
const TURNS = 40;

export const Group = ({ run, args: [kind, value], query }) => html`
  <${Load} run=${run} urls=${[address(run, "list", kind, value)]}>
    ${({ rollouts }) => {
      const rows = narrow(rollouts, query).filter((row) => row.state !== "superseded");
      rows.sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.member - b.member);
      return rows.length ? html`<${Columns} run=${run} rows=${rows} query=${query} />` : html`<${Empty}>No rollout matches.<//>`;
    }}
  <//>`;

function Columns({ run, rows, query }) {
  const [{ task, key, harness, step, split }] = rows;
  const solved = rows.filter((row) => row.reward >= 1).length;
  return html`
    <${Heading} title=${task} note="${solved} of ${plural(rows.length, "rollout")} solved it, in ${harness}.">
      <a class="button" href=${stepLink(run, step ?? -1, { split })}>${step == null ? "Not in a step yet" : `Step ${step}`}</a>
      <a class="button" href=${link(run, ["rollouts", "task", key])}>All of this task</a>
      <${Flag} run=${run} task=${key} />
    <//>
    <${Paged} items=${rows} size=${COLUMNS} query=${query}>
      ${(page) => html`<div class="columns">
        ${page.map(
          (row) => html`<section class="card" key=${row.id}>
            <h3><a href=${link(run, ["rollout", row.id])}>${row.id}</a><${Reward} reward=${row.reward} /></h3>
            <${Load} run=${run} urls=${[address(run, "rollout", row.id)]}>${(rollout) => html`<${Column} run=${run} rollout=${rollout} />`}<//>
          </section>`,
        )}
      </div>`}
    <//>`;
}

function Column({ run, rollout }) {
  const { transcript, advantage, termination, verdict, error } = rollout;
  const credit = advantage == null ? "" : ` · advantage ${signed(advantage)}`;
  return html`
    <p class="note">${words(termination)} · ${plural(transcript.length, "turn")}${credit}</p>
    ${rollout.flags?.map((flag) => html`<p class="alarm">${flag}</p>`)}
    <${Diffs} diffs=${rollout.diffs} brief />
    <p class="note">${verdict?.reason ?? error}</p>
    <ol class="outline">
      ${transcript.slice(0, TURNS).map((turn) => html`<li><${Step} turn=${turn} href=${link(run, ["rollout", rollout.id], { turn: turn.number })} /></li>`)}
    </ol>
    ${transcript.length > TURNS && html`<a href=${link(run, ["rollout", rollout.id], { turn: transcript[TURNS].number })}>${transcript.length - TURNS} more turns</a>`}`;
}

function gist({ name, kind, arguments: { description, ...rest } }) {
  const texts = Object.values(rest).filter((value) => typeof value === "string");
  return (kind === "other" ? [name, ...texts] : texts).join(" ").slice(0, 120);
}

const Step = ({ turn, href }) => html`
  <a href=${href}>${turn.number + 1}</a>
  <div>
    ${!turn.calls.length && html`<${Clipped} text=${turn.text} limit=${300} />`}
    ${turn.calls.map((call) => html`<p><${Tag} tone=${call.failed ? "unsolved" : ""}>${call.kind}<//> <code>${gist(call)}</code></p>`)}
  </div>`;
