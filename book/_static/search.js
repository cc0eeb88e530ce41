// Sphinx's search drops numbers from a query, breaks ties by name, and quotes TeX and folded code.
document.addEventListener("DOMContentLoaded", () => {
  "use strict";
  if (typeof Search === "undefined") return;

  const NUMBERED = /\b(def|ass|th|lem|prop|rem|tab|fig)[a-z]*\.?\s*(\d+|(?<=\s)[a-z])\b(\(\w+\))?/;
  const APPENDIX = /\bapp(?:endix|\.)?\s+([a-j](?:\.\d)*)\b|\b([a-j](?:\.\d)+)\b/;
  const SYMBOLS = {
    alpha: "α", beta: "β", delta: "δ", eta: "η", theta: "θ", lambda: "λ", mu: "μ", xi: "ξ", sigma: "σ",
    phi: "φ", psi: "ψ", Lambda: "Λ", Sigma: "Σ", le: "≤", ge: "≥", times: "×", sqrt: "√", log: "log",
  };
  const { _performSearch: searchWords, htmlToText } = Search;

  // The sidebar has the book's order, and each chapter's appendices in brackets after its title.
  const contents = [...document.querySelectorAll(".bd-sidenav a.reference")].map((link) => ({
    page: link.getAttribute("href").replace(/\.html$/, ""),
    title: link.textContent.trim(),
    appendices: link.textContent.match(/\(([^)]*)\)\s*$/)?.[1].toLowerCase().split(", ") ?? [],
  }));

  function statements(kind, number) {
    return Object.entries(window.IsotropyStatements)
      .filter(([item]) => item.toLowerCase().startsWith(kind) && item.toLowerCase().endsWith(` ${number}`))
      .map(([item, page]) => [page, `${item}: the statement`, `#${item.toLowerCase().replace(" ", "-")}`]);
  }

  function chapters(appendix) {
    const covering = (test) => contents.filter(({ appendices }) => appendices.some(test));
    const near = covering((own) => own.startsWith(appendix) || appendix.startsWith(own));
    return [...new Set([...covering((own) => own === appendix), ...near])].map(({ page, title }) => [page, title, ""]);
  }

  // A glossary entry, the book, then the manual, unless the query is a name from the code. Best last.
  function ranked(query, results) {
    const tier = ([page, , anchor]) => (anchor.startsWith("#term-") ? 2 : page.startsWith("manual/") === query.includes("_") ? 1 : 0);
    const place = ([name]) => contents.findIndex(({ page }) => page === name);
    return results.sort((a, b) => tier(a) - tier(b) || a[4] - b[4] || place(b) - place(a));
  }

  Search._performSearch = (query, ...terms) => {
    const text = query.toLowerCase();
    const [item, appendix] = [text.match(NUMBERED), text.match(APPENDIX)];
    const places = item ? statements(item[1], item[2]) : appendix ? chapters(appendix[1] ?? appendix[2]) : [];
    if (!places.length && !/\d/.test(item?.[2])) return ranked(query, searchWords(query, ...terms));
    const otherWords = text.replace((item ?? appendix)[0], "").trim();
    const rest = /\w/.test(otherWords) ? ranked(query, searchWords(...Search._parseQuery(otherWords))) : [];
    return [...rest, ...places.map((place) => [...place, null, 100, place[0]]).reverse()];
  };

  function inPlainText(tex) {
    const plain = tex.trim().slice(2, -2).replace(/\\([a-zA-Z]+)/g, (command, name) => SYMBOLS[name] ?? command);
    return /[\\{^_]/.test(plain) ? "⋯" : plain;
  }

  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html");
    const unread = ".cell, .chapter-links, .bd-header-article, .onlyprint, .bd-sidebar-secondary";
    for (const part of page.querySelectorAll(unread)) part.remove();
    for (const formula of page.querySelectorAll(".math")) formula.textContent = inPlainText(formula.textContent);
    const term = anchor?.startsWith("#term-") && page.getElementById(anchor.slice(1));
    if (term) return term.parentElement.querySelector(`[id="${term.id}"] ~ dd`).textContent;
    return htmlToText(page.documentElement.outerHTML, anchor);
  };
});
