// The very tokens of a rollout, shaded by whether they were trained and by how far the two probabilities are apart.
import { html, useEffect, useState } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { count, precise, signed } from "../format.js";
import { Facts, Load } from "../parts.js";
import { relink } from "../route.js";

const PAGE_TOKENS = 4000;
const CONTEXT_TAIL = 300;
const GAPS = [0.003, 0.01, 0.03, 0.1];

const piece = (pieces, id) => pieces[id] ?? `⟨${id}⟩`;

/** A token by itself, with its white space made visible. */
export const spell = (pieces, id) => piece(pieces, id).replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

export const Tokens = ({ run, rollout, query }) => html`
  <${Load} run=${run} urls=${[address(run, "tokens", rollout.id)]} version=${rollout.step}>
    ${(data) => html`<${Pages} ...${data} query=${query} />`}
  <//>`;

const contextLength = (turn) => turn.ids.length - turn.sampler.length;

/** Whole turns, as many as keep a page quick to draw. */
function paginate(turns) {
  const pages = [];
  let size = Infinity;
  for (const turn of turns) {
    if (size > PAGE_TOKENS) {
      pages.push([]);
      size = 0;
    }
    pages.at(-1).push(turn);
    size += turn.sampler.length + Math.min(contextLength(turn), CONTEXT_TAIL);
  }
  return pages;
}

function Pages({ turns, pieces, query }) {
  const pages = paginate(turns);
  const chosen = turns.find((turn) => String(turn.number) === query.turn);
  const page = pages.find((each) => each.includes(chosen)) ?? pages[0];
  const at = /^\d+$/.test(query.token) && +query.token < chosen?.ids.length ? +query.token : null;
  useEffect(() => {
    const mark = document.querySelector(".tokens .picked");
    (mark ?? document.querySelector(".turn.chosen"))?.scrollIntoView({ block: "nearest" });
  }, [query.turn, query.token]);
  return html`
    <${Key} />
    ${!Object.keys(pieces).length && html`<p class="banner">These are token ids. Copy the model's tokenizer.json into the run folder to see their text.</p>`}
    ${pages.length > 1 &&
    html`<nav class="choice">
      ${pages.map((each) => html`<a href=${relink({ turn: each[0].number, token: null })} aria-current=${each === page}>${each[0].number + 1}–${each.at(-1).number + 1}</a>`)}
    </nav>`}
    ${page.map((turn) => html`<${Turn} key=${turn.number} turn=${turn} pieces=${pieces} chosen=${turn === chosen} picked=${turn === chosen ? at : null} />`)}
    ${at != null && html`<${Detail} turn=${chosen} at=${at} pieces=${pieces} />`}`;
}

const Key = () => html`<p class="tokens key">
  <span>context</span><span class="sampled">sampled, not trained</span><span class="trained">trained</span>
  <i>Probability gap over</i>${GAPS.map((gap, level) => html`<span class="trained gap-${level + 1}">${gap}</span>`)}
</p>`;

function shade(turn, at) {
  const sampled = at - contextLength(turn);
  if (sampled < 0) return "";
  const gap = turn.trainer ? Math.abs(Math.exp(turn.trainer[sampled]) - Math.exp(turn.sampler[sampled])) : 0;
  return `${turn.trained ? "trained" : "sampled"} gap-${GAPS.filter((least) => gap > least).length}`;
}

function Turn({ turn, pieces, chosen, picked }) {
  const [shown, setShown] = useState(CONTEXT_TAIL);
  const first = Math.min(Math.max(contextLength(turn) - shown, 0), picked ?? Infinity);
  const pick = ({ target }) => target.dataset.at && location.replace(relink({ turn: turn.number, token: target.dataset.at }));
  const token = (id, offset) => {
    const at = first + offset;
    return html`<span data-at=${at} class="${shade(turn, at)} ${at === picked ? "picked" : ""}">${piece(pieces, id).replaceAll("\n", "↵\n")}</span>`;
  };
  return html`<article class="card turn ${chosen ? "chosen" : ""}">
    <h3>Turn ${turn.number + 1}<small class="aside">from position ${count(turn.start)}</small></h3>
    ${first > 0 && html`<button class="quiet" onClick=${() => setShown(shown + PAGE_TOKENS)}>Show earlier context (${count(first)} tokens)</button>`}
    <pre class="tokens" onClick=${pick}>${turn.ids.slice(first).map(token)}</pre>
  </article>`;
}

function Detail({ turn, at, pieces }) {
  const sampled = at - contextLength(turn);
  const [sampler, trainer] = [turn.sampler[sampled], turn.trainer?.[sampled]];
  const chance = (logprob) => (logprob == null ? null : `${precise(Math.exp(logprob))} (log ${precise(logprob)})`);
  const facts = [
    ["Token", html`<span class="piece">${spell(pieces, turn.ids[at])}</span>`],
    ["Id", turn.ids[at]],
    ["Position", turn.start + at],
    ["Trained", sampled < 0 ? "no: context" : turn.trained ? "yes" : "no"],
    ["Sampler", chance(sampler)],
    ["Trainer", chance(trainer)],
    ["Gap", trainer == null ? null : signed(Math.exp(trainer) - Math.exp(sampler))],
    ["Weights", sampled < 0 ? null : `v${turn.versions[sampled]}`],
  ];
  return html`<aside class="card detail" aria-label="Token"><${Facts} facts=${facts} /></aside>`;
}
