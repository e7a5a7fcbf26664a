// Replaces only the parts that have changed, so that the reader keeps their place and what they have opened.
const parts = (page) => [...page.querySelector("main").children];
const served = parts(document).map((part) => part.outerHTML);
async function refresh() {
  try {
    const answer = await fetch(location.pathname, { signal: AbortSignal.timeout(30000) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const shown = parts(document);
    parts(page).forEach((part, index) => {
      if (part.outerHTML === served[index]) return;
      served[index] = part.outerHTML;
      const opened = [...shown[index].querySelectorAll("details[id][open]")].map((each) => each.id);
      part.querySelectorAll("details[id]").forEach((each) => { each.open ||= opened.includes(each.id); });
      shown[index].replaceWith(part);
    });
    document.getElementById("offline").hidden = true;
  } catch {
    document.getElementById("offline").hidden = false;
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
