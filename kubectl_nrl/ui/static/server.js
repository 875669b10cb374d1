// Calls form_api.py.

const NO_RESPONSE = "kubectl nrl ui does not answer; see that it still runs. This tab keeps what you typed.";

// A request that failed. Its `problems` are lines for the user.
export class RequestError extends Error {
  constructor(problems) {
    super(problems.join("\n"));
    this.problems = problems;
  }
}

export function problemsOf(error) {
  return error.problems ?? [`The page failed with ${error}; reload it. The form keeps its values.`];
}

export async function post(url, body, signal) {
  let response, result;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body), signal });
    result = await response.json();
  } catch {
    throw new RequestError([NO_RESPONSE]);
  }
  if (!response.ok) throw new RequestError(result.problems);
  return result;
}
