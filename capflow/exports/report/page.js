"use strict";
const report = JSON.parse(document.getElementById("content").textContent);
const PAGE = 24;

// Children that are strings become text nodes, so nothing from the dataset is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child));
  return node;
}
const number = (value) => value.toLocaleString("en");
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(2)}%` : "–");
const remark = (text) => element("p", { className: "dim" }, text);
const section = (id, title, ...children) => element("section", { id }, element("h2", {}, title), ...children);

function table(header, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", header), rows.map((cells) => row("td", cells)));
}

function overview({ counts, vocabulary }) {
  const figures = [
    [number(counts.images), "images"],
    [number(counts.captions), "captions"],
    [number(vocabulary.size), vocabulary.kind],
    [percent(counts.unknown_tokens, counts.tokens), "of tokens are UNK"],
    [percent(counts.cut_captions, counts.captions), "of captions are cut"],
    [number(counts.dropped_images), "images left out"],
  ];
  const boxes = figures.map(([value, label]) => element("div", {}, element("b", {}, value), label));
  return element("div", { className: "figures" }, boxes);
}

function splits() {
  const rows = report.splits.map((split) => [
    split.name,
    number(split.images),
    percent(split.images, report.counts.images),
    number(split.captions),
    percent(split.unknown, split.tokens),
    percent(split.cut, split.captions),
  ]);
  return section("splits", "Splits", table(["Split", "Images", "Share", "Captions", "UNK", "Cut"], rows));
}

function lengths({ lengths, maxLength, counts }) {
  // Bars end on the cut, so that none holds both whole and cut captions. The last takes the long tail.
  const reach = Math.min(lengths.length - 1, 3 * maxLength);
  const step = Math.ceil(reach / 50) || 1;
  const shift = (step - (maxLength % step)) % step;
  const barOf = (length) => Math.max(0, Math.ceil((Math.min(length, reach) + shift) / step) - 1);
  const bars = Array(barOf(reach) + 1).fill(0);
  lengths.forEach((count, length) => (bars[barOf(length)] += count));
  const tallest = Math.max(...bars);
  const nodes = bars.map((count, at) => {
    const longest = (at + 1) * step - shift;
    const label = `${longest}${at === bars.length - 1 && lengths.length - 1 > longest ? "+" : ""}`;
    const properties = { className: longest > maxLength ? "cut" : "", title: `${label} tokens: ${number(count)}` };
    const labelled = bars.length <= 25 || (bars.length - 1 - at) % 2 === 0;
    const bar = element("div", properties, labelled && element("span", {}, label));
    bar.style.height = count ? `max(1px, ${(100 * count) / tallest}%)` : "0";
    return bar;
  });
  const cut = `Label rows hold ${maxLength} tokens; ${number(counts.cut_captions)} captions are longer (orange).`;
  return section("lengths", "Caption lengths", remark(cut), element("div", { className: "histogram" }, nodes));
}

function vocabulary({ size, kind, fingerprint, rare, coverage, commonest }) {
  const rows = coverage.map(([count, share]) => [number(count), percent(share, 1)]);
  const tokens = commonest.map(([token, uses]) => element("span", {}, `${token} ×${number(uses)}`));
  return section(
    "vocabulary",
    "Vocabulary",
    remark(`${number(size)} ${kind}, ${number(rare)} of them used under five times. Fingerprint ${fingerprint}`),
    table(["Commonest tokens", "Share of the labels"], rows),
    remark("Most used"),
    element("div", { className: "tokens" }, tokens),
  );
}

function findings(groups) {
  const nodes = groups.map(({ code, count, first }) => {
    const more = count > first.length ? [`… ${number(count - first.length)} more are in findings.json`] : [];
    const lines = element("pre", {}, [...first, ...more].join("\n"));
    return element("details", { open: count <= 3 }, element("summary", {}, `${code}: ${number(count)}`), lines);
  });
  return section("findings", "Findings", nodes.length ? nodes : remark("None."));
}

function card({ name, id, split, picture, captions, more }) {
  const token = (text, at) =>
    element("span", { className: at >= report.maxLength ? "cut" : text === "UNK" ? "unknown" : "" }, text);
  const lines = captions.flatMap(([text, tokens]) => [
    element("p", { dir: "auto" }, text),
    element("div", { className: "tokens" }, tokens.map(token)),
  ]);
  return element(
    "article",
    {},
    picture && element("img", { src: `data:image/jpeg;base64,${picture}`, alt: name }),
    element("div", {}, element("p", {}, element("b", {}, name)), remark(`${split} · id ${id}`), lines,
      more && remark(`and ${number(more)} more captions`)),
  );
}

function leaks(found) {
  let summary = "Not looked for: the dataset was built without --images.";
  if (found) summary = `Pictures that stand in two splits: ${number(found.count)}.`;
  if (found && found.shown.length < found.count) summary += ` The first ${found.shown.length} are shown.`;
  const brief = (copy) => card({ ...copy, captions: copy.captions.slice(0, 1), more: 0 });
  const rows = (found?.shown ?? []).map((copies) => element("div", { className: "cards" }, copies.map(brief)));
  return section("leaks", "Suspected leaks", remark(summary), rows);
}

function changes(diff) {
  if (!diff) return section("changes", "Changes", remark("There is no earlier version to compare with."));
  return section("changes", `Changes since ${diff.since}`, element("pre", {}, diff.lines.join("\n")));
}

function gallery(images) {
  const search = element("input", { type: "search", placeholder: "Search captions, tokens, names and ids" });
  const names = report.splits.map(({ name }) => element("option", { value: name }, name));
  const split = element("select", { ariaLabel: "Split" }, element("option", { value: "" }, "All splits"), names);
  const [status, cards, more] = [remark(""), element("div", { className: "cards" }), element("button", {}, "Show more")];
  const texts = images.map(({ name, id, captions }) => [name, id, ...captions.flat(2)].join(" ").toLowerCase());
  const among = images.length < report.counts.images ? `a sample of ${number(images.length)}` : number(images.length);
  let matches = [];

  function showMore() {
    cards.append(...matches.slice(cards.children.length, cards.children.length + PAGE).map(card));
    more.hidden = cards.children.length === matches.length;
  }
  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/);
    const wanted = (image, at) => [image.split, ""].includes(split.value) && terms.every((t) => texts[at].includes(t));
    matches = images.filter(wanted);
    status.textContent = `${number(matches.length)} of ${among} images`;
    cards.replaceChildren();
    showMore();
  }
  search.oninput = split.onchange = filter;
  more.onclick = showMore;
  filter();
  return section("gallery", "Gallery", element("div", { className: "controls" }, search, split), status, cards, more);
}

document.title = `${report.name} v${report.version}`;
document.querySelector("main").append(
  element("h1", {}, document.title),
  remark(`Published ${report.created.replace("T", " ").replace("+00:00", " UTC")}`),
  overview(report),
  splits(),
  lengths(report),
  vocabulary(report.vocabulary),
  findings(report.findings),
  leaks(report.leaks),
  changes(report.diff),
  gallery(report.gallery),
);
