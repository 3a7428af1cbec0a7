// Every page works without this file. It adds copying, keys, and a rotation that moves on its own.

const announce = (text) => { document.getElementById("announcer").textContent = text; };

document.addEventListener("click", async ({target}) => {
  if (!target.matches("[data-copy]")) return;
  const source = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(source.textContent);
    target.textContent = "Copied";
    announce("Copied");
    setTimeout(() => { target.textContent = "Copy"; }, 1500);
  } catch {
    getSelection().selectAllChildren(source);
  }
});

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
  search.select();
});

// The chart is one stop for Tab, however many bars it has.
function steerChart(chart) {
  const bars = [...chart.querySelectorAll("a")];
  const readout = document.querySelector("[data-readout]");
  const summary = readout.textContent;
  const choose = (chosen) => bars.forEach((bar) => { bar.tabIndex = bar === chosen ? 0 : -1; });
  choose(bars[0]);
  chart.addEventListener("keydown", (event) => {
    const at = bars.indexOf(event.target);
    const next = bars[{ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: bars.length - 1}[event.key]];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(next);
    next.focus();
  });
  for (const bar of bars) {
    for (const type of ["focus", "pointerenter"]) bar.addEventListener(type, () => { readout.textContent = bar.textContent; });
    for (const type of ["blur", "pointerleave"]) bar.addEventListener(type, () => { readout.textContent = summary; });
  }
}

// replace keeps the keyboard's place: on the same link or button if that is still there, else on the region.
function replace(region, fresh) {
  const focused = region.contains(document.activeElement) && document.activeElement;
  region.replaceChildren(...fresh.childNodes);
  if (!focused) return;
  region.tabIndex = -1;
  ([...region.querySelectorAll("a, button")].find((element) => element.isEqualNode(focused)) ?? region).focus({preventScroll: true});
}

async function refresh() {
  const reply = await fetch(location.href, {signal: AbortSignal.timeout(30000)});
  if (reply.status === 401) return location.reload();
  if (!reply.ok) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const phase = (root) => root.getElementById("phase")?.textContent;
  if (phase(page) !== phase(document)) announce(`Rotation phase: ${phase(page)}`);
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (fresh.innerHTML !== region.innerHTML) replace(region, fresh);
  }
}

// follow rests ten times as long as a refresh took, so that an open page is never much load on a large cluster.
async function follow(indicator) {
  indicator.hidden = false;
  for (let took = 0; ;) {
    await new Promise((resolve) => setTimeout(resolve, Math.min(Math.max(1000, 10 * took), 10000)));
    if (document.hidden) continue;
    const began = performance.now();
    const lost = await refresh().then(() => false, () => true);
    took = performance.now() - began;
    indicator.classList.toggle("lost", lost);
    indicator.textContent = lost ? "Out of date, retrying" : "Live";
  }
}

document.querySelectorAll(".chart").forEach(steerChart);
document.querySelectorAll("#live").forEach(follow);
