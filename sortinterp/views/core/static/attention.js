// Draws attention in CircuitsVis: all heads on several inputs, or each line of a program beside the heads that run it.

// CircuitsVis lays each head's name over its picture, in a rainbow of colours. This puts the name above, in ink.
// It also keeps the large picture within one screen. A finger moves the slider only by its knob, so a swipe scrolls.
const RESTYLE = `
  .sortinterp-heads h2 { display: none !important; }
  .sortinterp-heads h3 { margin: 4px 0 8px !important; font: 600 14px system-ui, sans-serif !important; }
  .sortinterp-heads h4 {
    position: static !important; background: #1F2933 !important; font: 11px/1.3 system-ui, sans-serif !important;
    text-align: center;
  }
  .sortinterp-heads div[style*="max-width: min"] { max-width: min(100%, 520px) !important; }
  .sortinterp-heads div:has(> h4) { border-color: #1F2933 !important; }
  .sortinterp-heads div[style*="box-shadow"] { box-shadow: 0 0 0 3px #E69F00 !important; }
  @media (pointer: coarse) {
    .sortinterp-slider { pointer-events: none; }
    .sortinterp-slider::-webkit-slider-thumb { pointer-events: auto; }
    .sortinterp-slider::-moz-range-thumb { pointer-events: auto; }
  }`;
const ROOM_FOR_MARGINS = "padding: 0 15px"; // those of CircuitsVis are negative

function append(parent, tag, style, properties = {}) {
  const child = Object.assign(document.createElement(tag), properties);
  child.style.cssText = style;
  return parent.appendChild(child);
}

function draw(element, { title, note, ...data }) {
  element.style.cssText += "padding: 12px; overflow-x: auto; font: 14px/1.4 system-ui, sans-serif; color: #1F2933";
  // CircuitsVis draws only dark ink on white. On a dark page, lightness is turned over and hues are kept.
  element.style.background = "white";
  watchScheme(element, (isDark) => (element.style.filter = isDark ? "invert(0.88) hue-rotate(180deg)" : ""));
  append(element, "div", "font-size: 17px", { textContent: title });
  append(element, "div", "font-size: 13px; color: #52606D", { textContent: note });
  (data.lines ? drawLines : drawFrames)(element, data);
}

const OPEN_LINES = 4; // later ones are drawn when they are opened

function drawLines(element, { tokens, isCausal, lines, heads }) {
  lines.forEach(({ name, rule, evidence, panels }, number) => {
    const line = append(element, "details", "margin-top: 12px; padding-top: 10px; border-top: 1px solid #E4E7EB");
    line.style.cssText += "background: none; color: inherit"; // a site may have its own colours for these
    const summary = append(line, "summary", "cursor: pointer; overflow-wrap: anywhere");
    append(summary, "b", "margin-right: 8px", { textContent: name });
    summary.append(rule);
    const shares = append(line, "div", "display: flex; flex-wrap: wrap; gap: 6px; margin: 8px 0");
    for (const [share, words] of evidence) {
      const card = append(shares, "div", "flex: 1 1 130px; padding: 6px 10px; border-radius: 6px; background: #F5F7FA");
      append(card, "div", "font-size: 17px; font-weight: 600", { textContent: share });
      append(card, "div", "font-size: 12px; color: #52606D", { textContent: words });
    }
    const columns = `repeat(auto-fill, minmax(min(100%, ${panels.length > 2 ? 290 : 340}px), 1fr))`;
    const grid = append(line, "div", `display: grid; grid-template-columns: ${columns}; gap: 8px 16px`);
    function drawPanels() {
      if (!line.open || grid.hasChildNodes()) return;
      panels.forEach(({ name, attention, colour }, place) => {
        const panel = append(grid, "div", "min-width: 0; max-width: 480px");
        append(panel, "div", "font-weight: 600; text-align: center", { textContent: name });
        const { id } = append(panel, "div", ROOM_FOR_MARGINS, { id: `${element.id}-${number}-${place}` });
        const props = { tokens, attention, zoomed: true, maskUpperTri: isCausal, positiveColor: colour };
        CircuitsVis.render(id, CircuitsVis.AttentionPattern, props);
      });
    }
    line.addEventListener("toggle", drawPanels);
    line.open = number < OPEN_LINES;
    drawPanels();
  });
  if (heads.length) append(element, "div", "margin-top: 12px; font-size: 17px", { textContent: "What each head does" });
  for (const textContent of heads) append(element, "div", "margin-top: 4px; overflow-wrap: anywhere", { textContent });
}

// One input at a time, with a slider to move between them.
function drawFrames(element, { unit, frames, props }) {
  const controls = append(element, "div", "display: flex; flex-wrap: wrap; gap: 4px 12px; margin: 10px 0");
  const slider = append(controls, "input", "width: 220px; accent-color: #0072B2; color-scheme: light", {
    type: "range",
    className: "sortinterp-slider",
    max: frames.length - 1,
    value: 0,
    ariaLabel: unit,
    hidden: frames.length === 1,
  });
  const caption = append(controls, "output", "font-weight: 600");
  append(element, "style", "", { textContent: RESTYLE });
  const stage = append(element, "div", `min-width: 300px; ${ROOM_FOR_MARGINS}`, { className: "sortinterp-heads" });

  // CircuitsVis cannot redraw or remove a view, so each frame is drawn when first shown, and then kept.
  const drawn = new Map();
  // Each frame has a head selector of its own, so the click that locked a head is repeated in the frame that is shown.
  const selectorOf = (frame) => [...frame.querySelectorAll("div:has(> div > h4)")];
  let [shown, locked] = [null, -1];
  const lock = () => selectorOf(shown)[locked]?.click();
  function noteLock({ target }) {
    const head = selectorOf(shown).findIndex((each) => each.contains(target));
    if (head >= 0) locked = head;
  }
  stage.addEventListener("click", noteLock, { capture: true }); // before CircuitsVis redraws
  new MutationObserver(lock).observe(stage, { childList: true, subtree: true }); // a new frame is filled a moment later
  function show(index) {
    const { caption: words, tokens, attention } = frames[index];
    caption.textContent = words;
    if (!drawn.has(index)) {
      const frame = append(stage, "div", "", { id: `${element.id}-${index}` });
      drawn.set(index, frame);
      if (attention.length > 1) {
        CircuitsVis.render(frame.id, CircuitsVis.AttentionHeads, { ...props, tokens, attention });
      } else {
        const oneHead = { ...props, tokens, attention: attention[0], zoomed: true }; // no selector is needed
        CircuitsVis.render(frame.id, CircuitsVis.AttentionPattern, oneHead);
      }
    }
    for (const [number, frame] of drawn) frame.style.display = number === index ? "" : "none";
    shown = drawn.get(index);
    lock();
  }
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  let before = 0;
  slider.addEventListener("pointerdown", () => (before = slider.valueAsNumber));
  slider.addEventListener("pointercancel", () => show((slider.valueAsNumber = before))); // the touch became a scroll
  show(0);
}
