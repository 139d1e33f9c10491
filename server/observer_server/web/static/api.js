// Addresses and reads, all under the service's root path.

import { fetchSignedIn } from "./sign-in.js";

export const root = document.documentElement.dataset.root;

/** Parameters that are null or empty are left out, and an array repeats its name. */
export function address(path, query = {}) {
  const parameters = new URLSearchParams();
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) if (value != null && value !== "") parameters.append(name, value);
  }
  return `${root}${path}${parameters.size ? "?" : ""}${parameters}`;
}

const runPath = (id) => `/runs/${encodeURIComponent(id)}`;
export const runAddress = (id) => address(runPath(id));
export const compareAddress = (ids) => address("/compare", { run: ids });

async function read(path, query) {
  const response = await fetchSignedIn(address(path, query), 60_000).catch(() => {
    throw new Error("The service does not answer. Trying again.");
  });
  if (response.ok) return response.text();
  const problem = await response.json().catch(() => ({}));
  throw Object.assign(new Error(problem.error ?? `The service answered ${response.status}.`), {
    status: response.status,
  });
}

export const get = async (path, query) => JSON.parse(await read(`/api/v1${path}`, query));

/** From one of the page's own routes, which are outside the API. */
export const getForPage = async (id, route, query) => JSON.parse(await read(`${runPath(id)}/${route}`, query));

/** A run or a page of them. In a config, an integer beyond 2^53 such as a seed stays as the digits that were sent. */
export async function getWithConfigs(path, query) {
  const text = await read(`/api/v1${path}`, query);
  const result = JSON.parse(text);
  if (!JSON.rawJSON || !/[^\d.]\d{16}/.test(text)) return result;
  const exact = JSON.parse(text, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
  const runsOf = (answer) => answer.items ?? [answer];
  runsOf(result).forEach((run, index) => (run.config = runsOf(exact)[index].config));
  return result;
}

/** The run, or null if there is none with that id. */
export const findRun = (id) =>
  getWithConfigs(runPath(id)).catch((error) => ([404, 422].includes(error.status) ? null : Promise.reject(error)));

export const getOfRun = (id, route, query) => get(`${runPath(id)}/${route}`, query);
