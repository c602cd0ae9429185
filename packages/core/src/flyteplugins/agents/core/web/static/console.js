// Sends a wait's forms without leaving the page, and keeps the inbox up to date. The pages also work without it.
"use strict";

(() => {
  const REFRESH_MS = 2000;
  const PATIENCE_MS = 30000;

  async function load(address, options) {
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { status: response.status, page, error: page.getElementById("error")?.textContent };
  }

  function notice(text, role) {
    const line = Object.assign(document.createElement("p"), { className: "notice", textContent: text, tabIndex: -1 });
    line.setAttribute("role", role);
    return line;
  }

  const isIdle = (card) => !card.matches(".settled, [aria-busy]");

  function settle(card, line) {
    const decision = card.querySelector(".decision");
    const hadFocus = decision.contains(document.activeElement);
    // If the card shrank, the next card's button could slide under a second click.
    decision.style.minHeight = `${decision.offsetHeight}px`;
    // The answer that has just been accepted stays in view.
    const answer = line.matches(".good") && decision.querySelector("form.answer > .field");
    decision.replaceChildren(...(answer ? [answer] : []), line);
    for (const control of decision.querySelectorAll("button")) control.style.visibility = "hidden";
    for (const control of decision.querySelectorAll("input, select, textarea")) control.disabled = true;
    for (const problem of decision.querySelectorAll(".problem")) problem.remove();
    for (const control of decision.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
    card.classList.add("settled");
    if (hadFocus) line.focus({ preventScroll: true });
  }

  /** Show the server's word that a wait is no longer open. Return false if the reply is about something else. */
  function settleFrom(card, { status, page, error }) {
    const line = status === 404 && error ? notice(error, "status") : page.querySelector("[data-settled] .notice");
    if (line) settle(card, line);
    return Boolean(line);
  }

  function showForm(card, decision, grownList) {
    card.querySelector(".decision").replaceWith(decision);
    const list = grownList && document.getElementById(`field-${card.id.slice("wait-".length)}-${grownList}`);
    const place = list ? [...list.querySelectorAll(":scope > .field")].at(-1) : decision.querySelector(".problem");
    (place?.closest(".field, form") ?? decision).querySelector("input:not([type=submit]), select, textarea")?.focus();
  }

  document.addEventListener("submit", async (event) => {
    const form = event.target;
    const card = form.closest(".wait");
    if (!card) return;
    event.preventDefault();
    if (!isIdle(card)) return;
    card.setAttribute("aria-busy", "true");
    card.querySelector(".notice.bad")?.remove();
    const body = new URLSearchParams(new FormData(form, event.submitter));
    const reply = await load(form.action, { method: "POST", body }).catch(() => null);
    card.removeAttribute("aria-busy");
    const decision = reply?.page.querySelector(".wait .decision");
    if (decision) {
      showForm(card, decision, body.get("add"));
    } else if (reply && settleFrom(card, reply)) {
      card.querySelector(".notice").scrollIntoView({ block: "nearest" });
      card.dispatchEvent(new Event("settled", { bubbles: true }));
    } else {
      const line = notice(reply?.error ?? "The server did not answer. Try again: a request is never decided twice.", "alert");
      line.classList.add("bad");
      card.querySelector(".decision").append(line);
    }
  });

  const inbox = document.getElementById("inbox");
  const connection = document.getElementById("connection");
  if (!inbox) return;

  function copy(from, to) {
    if (to.innerHTML !== from.innerHTML) to.replaceChildren(...from.childNodes);
  }

  /** Bring the page up to date. An open wait's form is never touched, since somebody may be typing in it. */
  async function refresh() {
    const { page, error } = await load(location.href);
    if (!page.getElementById("inbox")) return error ?? "The server is not answering.";
    const cards = [...page.querySelectorAll("#inbox > .wait")];
    const listed = new Set(cards.map((card) => card.id));
    let next = null;
    for (const card of cards.reverse()) {
      const shown = document.getElementById(card.id);
      if (shown) copy(card.querySelector(".times"), shown.querySelector(".times"));
      next = shown ?? inbox.insertBefore(card, next);
    }
    document.title = page.title;
    for (const id of ["summary", "ending"]) copy(page.getElementById(id), document.getElementById(id));
    for (const card of [...inbox.children].filter((one) => !listed.has(one.id) && isIdle(one))) {
      const reply = await load(card.dataset.address);
      if (isIdle(card)) settleFrom(card, reply);
    }
    return "";
  }

  let wake = () => {};
  for (const type of ["settled", "visibilitychange", "online"]) addEventListener(type, () => wake());

  (async () => {
    for (let took = 0; ; ) {
      // A slow store is asked less often, and so is any store by a tab in the background.
      const pause = Math.min(Math.max(REFRESH_MS, 4 * took), PATIENCE_MS);
      await new Promise((resolve) => setTimeout((wake = resolve), document.hidden ? PATIENCE_MS : pause));
      const began = performance.now();
      const problem = await refresh().catch(() => "The connection is lost.");
      const warning = problem && `${problem} This page may be out of date. Trying again…`;
      if (connection.textContent !== warning) connection.textContent = warning;
      took = performance.now() - began;
    }
  })();
})();
