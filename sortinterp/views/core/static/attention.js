// Draws CircuitsVis's attention heads for one of several inputs, with a slider to move between them.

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

function append(parent, tag, style, properties = {}) {
  const child = Object.assign(document.createElement(tag), properties);
  child.style.cssText = style;
  return parent.appendChild(child);
}

function draw(element, { title, note, unit, frames, props }) {
  element.style.cssText += "padding: 12px; overflow-x: auto; font: 14px/1.4 system-ui, sans-serif; color: #1F2933";
  element.style.cssText += "background: white; color-scheme: light"; // CircuitsVis draws only in dark ink
  append(element, "div", "font-size: 17px", { textContent: title });
  append(element, "div", "font-size: 13px; color: #52606D", { textContent: note });
  const controls = append(element, "div", "display: flex; flex-wrap: wrap; gap: 4px 12px; margin: 10px 0");
  const slider = append(controls, "input", "width: 220px; accent-color: #0072B2", {
    type: "range",
    className: "sortinterp-slider",
    max: frames.length - 1,
    value: 0,
    ariaLabel: unit,
    hidden: frames.length === 1,
  });
  const caption = append(controls, "output", "font-weight: 600");
  append(element, "style", "", { textContent: RESTYLE });
  const stage = append(element, "div", "min-width: 300px; padding: 0 15px", { className: "sortinterp-heads" });

  // CircuitsVis cannot redraw or remove a view, so each frame is drawn when first shown, and then kept.
  const drawn = new Map();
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
  }
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  let before = 0;
  slider.addEventListener("pointerdown", () => (before = slider.valueAsNumber));
  slider.addEventListener("pointercancel", () => show((slider.valueAsNumber = before))); // the touch became a scroll
  show(0);
}
