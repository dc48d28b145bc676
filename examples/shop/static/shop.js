const entries = document.querySelector("#entries");
const ask = document.querySelector("#ask"); // only customers have it
const problem = document.querySelector("[role=alert]");
let question = null; // the open one, if it is the customer's to answer
let shown = "";
const cards = new Map(); // a settled card stays and a new one goes last, so that none slides under the pointer

async function api(path, body) {
  const headers = {
    "X-CSRFToken": document.querySelector("[name=csrf_token]").value,
    "Content-Type": "application/json",
    Prefer: "respond-async",
  };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const response = await fetch(entries.dataset.api + path, options);
  const reply = await response.json().catch(() => ({ error: "Reload the page and try again." }));
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

// Text only: nothing that a customer or the model wrote becomes markup.
const element = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent }, more);

const respond = (run, answer) =>
  api(`/runs/${run.run_id}/respond`, { responses: [{ ...answer, turn_id: run.suspend.turn_id }] });

async function conversation() {
  const { run_id } = await api("/addresses/help", {});
  const run = await api(`/runs/${run_id}/snapshot`);
  const lines = run.messages.flatMap(({ role, content }) =>
    content.filter((part) => part.type === "text").map((part) => element("p", part.data.text, { className: role })),
  );
  // The model can also ask for approval by itself. That names no approvers, so staff never see it.
  question = run.suspend && !run.suspend.approvers ? run : null;
  if (run.suspend) lines.push(element("p", question ? run.suspend.prompt : "Waiting for our staff."));
  if (run.error) lines.push(element("p", run.error));
  return lines;
}

async function approvals() {
  const { runs } = await api("/runs?state=waiting");
  const open = new Set(runs.map((run) => run.suspend.turn_id));
  for (const run of runs) if (!cards.has(run.suspend.turn_id)) cards.set(run.suspend.turn_id, { run });
  const lines = [...cards].map(([id, card]) => {
    const line = element("p", `${card.run.owner}: ${card.run.suspend.prompt}\n`, { id });
    const verdict = card.verdict ?? (open.has(id) ? "" : "Settled elsewhere.");
    const answer = async (text) => {
      await respond(card.run, { text });
      card.verdict = `You answered: ${text}`;
    };
    if (verdict) line.append(element("strong", verdict));
    for (const text of verdict ? [] : (card.run.suspend.options ?? [])) {
      line.append(element("button", text, { onclick: (click) => click.detail > 1 || act(() => answer(text)) }));
    }
    return line;
  });
  return lines.length ? lines : [element("p", "Nothing is waiting.")];
}

async function refresh() {
  const lines = await (ask ? conversation() : approvals());
  const now = lines.map((line) => line.outerHTML).join("");
  if (now !== shown) entries.replaceChildren(...lines);
  shown = now;
}

const report = (error) => (problem.textContent = error.message);

function act(action) {
  problem.textContent = "";
  action().then(refresh).catch(report);
}

ask?.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = ask.elements.text.value;
  act(async () => {
    await (question ? respond(question, { text }) : api("/runs", { address: "help", text }));
    ask.reset();
  });
});

for (;;) {
  await refresh().catch(report);
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
