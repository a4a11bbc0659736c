// The explorer's arithmetic: reading a sequence, and running an agent's folded tables. Nothing here touches the page.

const MOST_MOVES = 5000; // how far ahead a loop is looked for

const sum = (values) => values.reduce((total, value) => total + value, 0);
const argmax = (values) => values.indexOf(Math.max(...values));
const isSorted = (tokens) => tokens.every((token, position) => token === position);

function softmax(scores) {
  const top = Math.max(...scores);
  const weights = scores.map((score) => Math.exp(score - top));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

const moved = (tokens, move) => move.map((from) => tokens[from]);

/** Typed text as `{tokens, labels}`: each item's rank, and what was typed for each rank. Or else `{problem}`. */
function readSequence(typed, length) {
  let words = typed.replaceAll("\u2212", "-").split(/[\s,;[\]()]+/).filter(Boolean);
  if (words.length === 1 && words[0].length === length && /^\d+$/.test(words[0])) words = [...words[0]];

  const isNumber = (word) => /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(word) && Number.isFinite(Number(word));
  const stranger = words.find((word) => !isNumber(word));
  if (stranger) return { problem: `"${stranger}" is not a number. Type ${length} numbers with spaces between them.` };

  const values = words.map(Number);
  const repeat = values.findIndex((value, position) => values.indexOf(value) < position);
  if (repeat >= 0) return { problem: `${words[repeat]} is repeated. The ${length} numbers must all differ.` };

  const missing = length - values.length;
  if (missing !== 0) {
    const count = Math.abs(missing) === 1 ? "1 number is" : `${Math.abs(missing)} numbers are`;
    return { problem: `${count} ${missing > 0 ? "missing" : "extra"}. Type exactly ${length}.` };
  }
  const tokens = values.map((value) => values.filter((other) => other < value).length);
  return { tokens, labels: tokens.map((_, rank) => words[tokens.indexOf(rank)]) };
}

/** A uniformly random unsorted permutation of 0..length-1. */
function shuffled(length) {
  const tokens = [];
  for (let token = 0; token < length; token++) tokens.splice(Math.floor(Math.random() * (token + 1)), 0, token);
  return isSorted(tokens) ? shuffled(length) : tokens;
}

/** An agent's task, as `SwapTask` has it: its moves, which of them are correct, and what the agent sees. */
class Task {
  constructor(fields) {
    Object.assign(this, fields);
    this.distances = fields.distances && atob(fields.distances);
    this.isNoisy = this.noise > 0 || this.hidden > 0;
    this.noun = this.swaps ? "swap" : "move";
  }

  /** The fewest moves that sort `tokens`. */
  distance(tokens) {
    const smallerAfter = tokens.map((token, at) => tokens.slice(at).filter((other) => other < token).length);
    if (this.rule === "inversions") return sum(smallerAfter);
    if (this.rule === "table") {
      const lexicographic = smallerAfter.reduce((index, count, at) => index * (tokens.length - at) + count, 0);
      return this.distances.charCodeAt(lexicographic);
    }
    const leadsItsCycle = (start) => {
      for (let at = tokens[start]; at !== start; at = tokens[at]) if (at < start) return false;
      return true;
    };
    return tokens.filter((_, at) => !leadsItsCycle(at)).length;
  }

  isCorrect(tokens, action) {
    return this.distance(moved(tokens, this.moves[action])) < this.distance(tokens);
  }

  /** What the agent sees of `tokens`. The blank is the token after the last item. */
  observe(tokens) {
    const noisy = tokens.map((token) => (Math.random() < this.noise ? Math.floor(Math.random() * tokens.length) : token));
    return noisy.map((token) => (Math.random() < this.hidden ? tokens.length : token));
  }
}

/** The last attention row of each head. In the tables, the tokens come first and then the positions. */
function attentionRows({ qk, direct }, seen) {
  return qk.map((head) => {
    const scores = head[seen.at(-1)];
    return softmax(seen.map((token, position) => scores[token] + scores[direct.length + position]));
  });
}

/** The logit of each move, if the last attention rows were `rows`. */
function moveLogits({ ov, direct }, seen, rows) {
  return direct[seen.at(-1)].map((logit, action) => {
    const fromHead = (row, head) =>
      sum(row.map((weight, at) => weight * (ov[head][seen[at]][action] + ov[head][direct.length + at][action])));
    return logit + sum(rows.map(fromHead));
  });
}

const unaidedAction = (agent, seen) => argmax(moveLogits(agent, seen, attentionRows(agent, seen)));

/** The loop that an agent falls into from `tokens`: its `states`, and the moves `before` it. Null if none is met. */
function loopAhead(agent, tokens) {
  const [states, places] = [[], new Map()];
  while (!isSorted(tokens) && states.length < MOST_MOVES) {
    const before = places.get(String(tokens));
    if (before !== undefined) return { before, states: states.slice(before) };
    places.set(String(tokens), states.push(tokens) - 1);
    tokens = moved(tokens, agent.task.moves[unaidedAction(agent, tokens)]);
  }
  return null;
}

/** `row` with one weight set, and the others scaled so that they keep their ratios and all still sum to 1. */
function withWeight(row, position, weight) {
  const clipped = Math.min(Math.max(weight, 0), 0.999); // at 1, the ratios of the others would be lost
  if (clipped === row[position]) return row;
  const rest = sum(row.filter((_, at) => at !== position));
  const share = (other) => (rest > 0 ? other / rest : 1 / (row.length - 1));
  return row.map((other, at) => (at === position ? clipped : (1 - clipped) * share(other)));
}

/** One agent's way through a sort. Its attention may be edited, for the next move only. */
class Sort {
  constructor(agent, tokens) {
    Object.assign(this, { agent, task: agent.task, steps: [] });
    this.arrive(tokens, false);
  }

  arrive(tokens, byHand) {
    const last = this.steps.at(-1);
    const isKnownToEnd = last && !byHand && last.loop === null; // so a long sort is played ahead only once
    const loop = this.task.isNoisy || isKnownToEnd ? null : loopAhead(this.agent, tokens);
    this.steps.push({ tokens, byHand, loop, seen: this.task.observe(tokens) });
    this.edited = null;
  }

  get now() {
    return this.steps.at(-1);
  }

  get ownRows() {
    return attentionRows(this.agent, this.now.seen);
  }

  get rows() {
    return this.edited ?? this.ownRows;
  }

  get logits() {
    return moveLogits(this.agent, this.now.seen, this.rows);
  }

  get ownAction() {
    return unaidedAction(this.agent, this.now.seen);
  }

  /** The gap of each swap in the best-ordered head, signed to be positive if out of order. Other moves have none. */
  get gaps() {
    const row = this.rows[this.agent.head];
    return this.task.swaps?.map(([left, right]) => this.agent.orientation * (row[left] - row[right])) ?? [];
  }

  /** Whether the agent, left to itself, has come back to a state. Under noise that is no loop: chance can end it. */
  get looping() {
    const unaided = this.steps.slice(Math.max(0, this.steps.findLastIndex((step) => step.byHand)), -1);
    return !this.task.isNoisy && unaided.some((step) => String(step.tokens) === String(this.now.tokens));
  }

  get canStep() {
    return !isSorted(this.now.tokens) && (!this.looping || argmax(this.logits) !== this.ownAction);
  }

  setWeight(head, position, weight) {
    const { rows } = this;
    const row = withWeight(rows[head], position, weight);
    if (row !== rows[head]) this.edited = rows.with(head, row);
  }

  step() {
    const action = argmax(this.logits);
    this.arrive(moved(this.now.tokens, this.task.moves[action]), action !== this.ownAction);
  }

  /** A function that takes the sort back to where it is now, if only steps and edits have followed. */
  bookmark() {
    const [count, edited] = [this.steps.length, this.edited];
    return () => {
      this.steps.length = count;
      this.edited = edited;
    };
  }
}
