// The address is the whole state of a view: #/RUN/VIEW/ARGUMENT...?QUERY
import { useEffect, useState } from "./vendor/htm-preact.js";

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function current() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [run, view, ...args] = path.split("/").map(decode);
  return { path, run, view: view || "curves", args, query: Object.fromEntries(new URLSearchParams(query)) };
}

function search(query) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null)).toString();
  return text && `?${text}`;
}

export const link = (run, parts, query = {}) => `#/${[run.name, ...parts].map(encodeURIComponent).join("/")}${search(query)}`;

export const stepLink = (run, step, query) => link(run, ["rollouts", "step", step], query);

/** This view with some of its query changed. null removes a key. */
export const relink = (changes) => `#/${current().path}${search({ ...current().query, ...changes })}`;

export function useRoute() {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const follow = () => setRoute(current());
    addEventListener("hashchange", follow);
    follow();
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}
