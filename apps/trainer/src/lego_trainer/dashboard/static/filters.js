// The query's keys that narrow a list of rollouts. They pick exactly those that an aggregate has counted.
import { words } from "./format.js";
import { outcome } from "./parts.js";

const DID = new Map(
  Object.entries({
    called: "called a tool",
    reread: "re-read after an edit",
    tested: "ran tests",
    recovered: "recovered from an error",
    malformed: "made a malformed call",
    reasoning: "wrote reasoning",
    signal: "in a group with signal",
  }),
);

const did = (row, key) => (key === "signal" ? row.signal : row.reward != null && row.rates[key]?.[0] > 0);

const FILTERS = {
  split: [(row, value) => row.split === value, (value) => (value === "val" ? "validation" : "training")],
  step: [(row, value) => row.step === +value, (value) => `step ${value}`],
  harness: [(row, value) => row.harness === value, (value) => value],
  ended: [(row, value) => row.termination === value, words],
  solved: [(row, value) => row.solved === +value, (value) => `groups with ${value} solved`],
  outcome: [(row, value) => outcome(row.reward) === value, (value) => value],
  tool: [(row, value) => row.reward != null && row.tools[value] > 0, (value) => `used ${value}`],
  did: [did, (value) => DID.get(value) ?? value],
};

export const activeFilters = (query) =>
  Object.entries(FILTERS)
    .filter(([key]) => query[key])
    .map(([key, [test, label]]) => ({ key, label: label(query[key]), test: (row) => test(row, query[key]) }));

/** A rollout that a resume replaced is in no aggregate, so any filter hides it. */
export function narrow(rows, query) {
  const filters = activeFilters(query);
  return rows.filter((row) => filters.every(({ test }) => row.state !== "superseded" && test(row)));
}
