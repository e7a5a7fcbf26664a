// How controls behave, whatever they control.

// Text above a control changes length with each choice. The page scrolls by as much, so the control stays put.
function keepSteady() {
  const main = document.querySelector("main"), explore = byId("explore");
  let held, top;
  const hold = (event) => {
    held = event.target.closest("[data-steady]");
    top = held?.getBoundingClientRect().top;
  };
  const restore = () => {
    if (!held) return;
    const moved = () => held.getBoundingClientRect().top - top;
    if (Math.abs(moved()) < 0.5) return;
    explore.style.paddingTop = "";
    // Blank space stands in where the page would have to scroll past an end.
    main.style.minHeight = `${scrollY + moved() + innerHeight}px`;
    scrollBy(0, moved());
    if (moved() <= -1) explore.style.paddingTop = `${-moved()}px`;
  };
  for (const type of ["pointerup", "click", "input"]) {
    addEventListener(type, hold, true);
    addEventListener(type, restore);
  }
}

// Many small controls as one stop for Tab, with the arrow keys between them.
function asOneStop(group) {
  const controls = [...group.querySelectorAll("input, button")];
  const stopAt = (control) => controls.forEach((each) => (each.tabIndex = each === control ? 0 : -1));
  stopAt(controls[0]);
  for (const control of controls) control.onfocus = () => stopAt(control);
  group.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!by || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const shown = controls.filter((each) => each.offsetParent);
    shown.at((shown.indexOf(event.target) + by) % shown.length).focus();
  };
}

function copies(button, source) {
  button.dataset.label = button.textContent;
  button.onclick = () => {
    // The clipboard API is absent on plain http, where a report is often served.
    getSelection().selectAllChildren(source);
    const isCopied = document.execCommand("copy");
    if (isCopied) getSelection().removeAllRanges();
    button.textContent = isCopied ? "Copied" : "Ctrl-C now";
  };
}

function resetCopyButtons() {
  for (const button of document.querySelectorAll(".copy")) button.textContent = button.dataset.label;
}

// Not on a radio, which has its own meaning, nor at the end of selecting text.
const onRowClick = (pick) => (event) => void (!event.target.matches("input") && getSelection().isCollapsed && pick());

function addRadio(cell, name, label, pick) {
  const radio = add(cell, "input", "", { type: "radio", name, "aria-label": label });
  // The arrow keys click too. A click on the one that is already ticked changes nothing, yet it is a choice.
  radio.onclick = () => void pick();
  return radio;
}
