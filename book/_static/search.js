// Sphinx's search drops numbers from a query, and quotes TeX and folded code in its snippets.
document.addEventListener("DOMContentLoaded", () => {
  "use strict";
  if (typeof Search === "undefined") return;

  const NUMBERED = /\b(definition|assumption|theorem|lemma|proposition|remark|table|figure)\s*(\d+)(\(\w+\))?|\b(appendix)\s+([a-j](?:\.\d)*)\b/;
  const SYMBOLS = {
    alpha: "α", beta: "β", delta: "δ", eta: "η", theta: "θ", lambda: "λ", mu: "μ", xi: "ξ", sigma: "σ",
    phi: "φ", psi: "ψ", Lambda: "Λ", Sigma: "Σ", le: "≤", ge: "≥", times: "×", sqrt: "√", log: "log",
  };
  const { _performSearch: searchWords, htmlToText } = Search;

  Search._performSearch = (query, ...terms) => {
    const found = query.toLowerCase().match(NUMBERED);
    if (!found) return searchWords(query, ...terms);
    const places = window.IsotropyStatements[`${found[1] ?? found[4]} ${found[2] ?? found[5]}`] ?? [];
    const otherWords = query.toLowerCase().replace(found[0], "").trim();
    const rest = /\w/.test(otherWords) ? searchWords(...Search._parseQuery(otherWords)) : [];
    // Sphinx shows the last result first.
    const exact = places.map(([page, title, anchor]) => [page, title, `#${anchor}`, null, 100, page]);
    return [...rest, ...exact.reverse()];
  };

  function inPlainText(tex) {
    const plain = tex.trim().slice(2, -2).replace(/\\([a-zA-Z]+)/g, (command, name) => SYMBOLS[name] ?? command);
    return /[\\{^_]/.test(plain) ? "⋯" : plain;
  }

  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html");
    const unread = ".cell, .narrow-formula, .chapter-links, .bd-header-article, .onlyprint, .bd-sidebar-secondary";
    for (const part of page.querySelectorAll(unread)) part.remove();
    for (const formula of page.querySelectorAll(".math")) formula.textContent = inPlainText(formula.textContent);
    return htmlToText(page.documentElement.outerHTML, anchor);
  };
});
