const list = document.querySelector("#refunds");
const problem = document.querySelector("[role=alert]");
const cards = new Map(); // a settled card stays and a new one goes last, so that none slides under the pointer

// Text only: nothing that a customer or the model wrote becomes markup.
const element = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent }, more);

async function refresh(body) {
  const headers = { "X-CSRFToken": document.querySelector("[name=csrf_token]").value };
  const response = await fetch("refunds", body && { method: "POST", headers, body: new URLSearchParams(body) });
  if (response.redirected || response.status === 403) return location.reload(); // signed out in another tab
  const { open, answered } = await response.json();
  if (body) cards.get(body.id).lastChild.replaceChildren(answered ? `You answered: ${body.answer}` : "Settled elsewhere.");
  for (const [id, card] of cards) {
    if (card.querySelector("button") && !open.some((each) => each.id === id)) card.lastChild.replaceChildren("Settled elsewhere.");
  }
  for (const { id, text, options } of open.filter((each) => !cards.has(each.id))) {
    const choose = (answer) => element("button", answer, { onclick: (click) => click.detail > 1 || act({ id, answer }) });
    cards.set(id, list.appendChild(element("p", text)));
    cards.get(id).appendChild(element("span")).append(...options.map(choose));
  }
}

const act = (body) => refresh(body).then(() => "", () => "The shop did not answer.").then((text) => (problem.textContent = text));

for (;;) await act().then(() => new Promise((resolve) => setTimeout(resolve, 1000)));
