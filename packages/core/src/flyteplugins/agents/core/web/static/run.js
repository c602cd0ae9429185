// Keeps a run's page up to date. The server draws the run, and this script merges each new drawing into the page.
"use strict";

(() => {
  const SHORTEST_PAUSE_MS = 400;
  const PAUSE_PER_REFRESH = 4; // A long run takes longer to draw, so it is drawn less often.
  const CHECK_MS = 3000; // Some changes have no event, such as a process that dies or a job that is queued again.
  const TIMEOUT_MS = 30000;
  const EVENTS = `agent_start agent_end turn_start text_delta turn_end tool_start tool_end tool_error
    approval_request approval_decision question answer files drift`.split(/\s+/);

  const run = document.getElementById("run");
  const connection = document.getElementById("connection");
  const drafts = new Map(); // The turns whose text is arriving, or has arrived and is not in the timeline yet.
  let source = null;
  let cursor = "";
  let newest = 0; // The time of the latest recorded event that the page did not show when it came.
  let isStale = false;
  let wake = () => {};

  const isShown = (time) => time <= Number(run.dataset.updated) + 1e-5;
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const keyOf = (node) => node.id || node.dataset?.key || node.nodeName;
  // A wait that was decided on this page stays, so that its result can be read.
  const isDecided = (node) => node.matches?.(".wait.settled, .wait[aria-busy]");

  // Changes `old` in place, so that opened rows, typed text, focus and scroll positions stay.
  function merge(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      old.nodeValue = fresh.nodeValue;
      return;
    }
    if (old.matches("[data-keep], .decision") || isDecided(old)) return;
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const unused = new Map();
    for (const node of old.childNodes) {
      const key = keyOf(node);
      if (!unused.has(key)) unused.set(key, []);
      unused.get(key).push(node);
    }
    const pairs = [...fresh.childNodes].map((node) => [unused.get(keyOf(node))?.shift(), node]);
    for (const nodes of unused.values()) for (const node of nodes) if (!isDecided(node)) node.remove();
    let next = old.firstChild;
    for (const [kept, node] of pairs) {
      while (next && next !== kept && isDecided(next)) next = next.nextSibling;
      if (kept) merge(kept, node);
      if (kept && kept === next) next = next.nextSibling;
      else old.insertBefore(kept ?? node, next);
    }
  }

  function dropDraft(key) {
    drafts.get(key)?.element.remove();
    drafts.delete(key);
  }

  function addText(key, event) {
    if (!drafts.has(key)) {
      for (const [other, draft] of drafts) if (draft.ended < Infinity) dropDraft(other);
      const element = document.getElementById("draft").content.firstElementChild.cloneNode(true);
      element.querySelector("b").textContent = `${visible(event.agent)} is writing`;
      document.getElementById("drafts").append(element);
      drafts.set(key, { element, ended: Infinity });
    }
    drafts.get(key).element.querySelector("p").append(visible(event.data.text));
  }

  // Control and direction characters are shown as escapes, as the server shows them.
  function visible(text) {
    const escape = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
    return text.replace(/(?![\n\r\t])[\p{Cc}\p{Cf}]/gu, escape);
  }

  function receive(message) {
    const event = JSON.parse(message.data);
    const key = JSON.stringify([event.run_id, event.path]);
    cursor = message.lastEventId;
    if (event.type === "turn_start") return dropDraft(key);
    if (event.type === "text_delta") return isShown(event.time) || addText(key, event);
    if (isShown(event.time)) return event.type === "turn_end" && dropDraft(key);
    if (event.type === "turn_end" && drafts.has(key)) drafts.get(key).ended = event.time;
    newest = Math.max(newest, event.time);
    wake();
  }

  function listen() {
    const address = new URL(run.dataset.events, location.href);
    if (cursor) address.searchParams.set("after", cursor);
    source = new EventSource(address);
    for (const type of EVENTS) source.addEventListener(type, receive);
    let wasOpen = false;
    source.onopen = () => (wasOpen = true);
    source.onerror = () => {
      stopListening();
      if (wasOpen) checkNow(); // A stream that was refused is tried again after the next regular check.
    };
  }

  function stopListening() {
    source?.close();
    source = null;
  }

  function checkNow() {
    isStale = true;
    wake();
  }

  // Returns what is wrong, or an empty string.
  async function refresh() {
    const address = new URL(run.dataset.page, location.href);
    address.searchParams.set("seen", run.dataset.version);
    let response, page;
    try {
      response = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
      page = new DOMParser().parseFromString(await response.text(), "text/html");
    } catch {
      return "The connection is lost. Trying again…";
    }
    if (response.status === 204) return "";
    if (response.status === 404) return "This run no longer exists.";
    if (response.status >= 500) return "The server cannot read this run. Trying again…";
    if (!page.getElementById("run")) return "You are no longer signed in. Reload the page.";
    merge(run, page.getElementById("run"));
    document.title = page.title;
    for (const [key, draft] of drafts) if (isShown(draft.ended) || !run.dataset.events) dropDraft(key);
    return "";
  }

  async function follow() {
    while (!("final" in run.dataset)) {
      // A browser has few connections to one server, so a hidden tab gives up its stream.
      if (document.hidden || !run.dataset.events) stopListening();
      else if (!source) listen();
      if (!isStale && (isShown(newest) || connection.textContent)) {
        await Promise.race([sleep(CHECK_MS), new Promise((resolve) => (wake = resolve))]);
      }
      isStale = false;
      if (document.hidden) {
        newest = 0;
        continue;
      }
      const began = performance.now();
      const problem = await refresh();
      if (connection.textContent !== problem) connection.textContent = problem;
      if (problem) stopListening();
      if (!("final" in run.dataset)) {
        await sleep(Math.max(SHORTEST_PAUSE_MS, problem ? 0 : PAUSE_PER_REFRESH * (performance.now() - began)));
      }
    }
    stopListening();
  }

  document.addEventListener("visibilitychange", checkNow);
  for (const type of ["online", "offline", "settled"]) addEventListener(type, checkNow);
  follow();
})();
