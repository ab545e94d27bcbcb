// The index's counts by step, added up over the split and the harness that the address asks for.
import { html } from "./vendor/htm-preact.js";
import { Choice } from "./parts.js";
import { stepLink } from "./route.js";

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const unique = (values) => [...new Set(values)];

export class Steps {
  constructor(run, data, query) {
    const all = Object.values(data.steps).flat();
    this.run = run;
    this.splits = unique(all.map((part) => part.split));
    this.harnesses = unique(all.map((part) => part.harness)).sort();
    this.scope = { split: query.split ?? (this.splits.includes("train") ? "train" : "val"), harness: query.harness };
    const inScope = (part) => part.split === this.scope.split && (!query.harness || part.harness === query.harness);
    this.steps = Object.entries(data.steps)
      .map(([step, parts]) => [+step, parts.filter(inScope)])
      .filter(([, parts]) => parts.length);
  }

  keys(table) {
    return unique(this.steps.flatMap(([, parts]) => parts.flatMap((part) => Object.keys(part[table]))));
  }

  /** The sum of `count` at each step, over that of `total` if there is one. `filter` picks the rollouts behind it. */
  series(name, filter, count, total) {
    const add = (parts, read) => sum(parts.map((part) => read(part) ?? 0));
    return {
      name,
      points: this.steps.map(([step, parts]) => [step, add(parts, count) / (total ? add(parts, total) : 1)]),
      link: (step) => stepLink(this.run, step, { ...this.scope, ...filter }),
    };
  }

  rate(name, key) {
    return this.series(name, { did: key }, (part) => part.rates[key]?.[0], (part) => part.rates[key]?.[1]);
  }
}

export const SPLITS = [["train", "Training"], ["val", "Validation"]];

export const Scope = ({ steps }) => html`
  ${steps.harnesses.length > 1 &&
  html`<${Choice} name="harness" value=${steps.scope.harness} options=${[[null, "All"], ...steps.harnesses.map((name) => [name, name])]} />`}
  ${steps.splits.length > 1 && html`<${Choice} name="split" value=${steps.scope.split} options=${SPLITS} />`}`;
