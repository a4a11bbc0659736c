// The explorer's arithmetic: reading a sequence, and running an agent's folded tables. Nothing here touches the page.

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

/** The last attention row of each head. In the tables, the tokens come first and then the positions. */
function attentionRows({ qk }, tokens) {
  return qk.map((head) => {
    const scores = head[tokens.at(-1)];
    return softmax(tokens.map((token, position) => scores[token] + scores[tokens.length + position]));
  });
}

/** The logit of each swap, if the last attention rows were `rows`. */
function swapLogits({ ov, direct }, tokens, rows) {
  return direct[tokens.at(-1)].map((logit, swap) => {
    const fromHead = (row, head) =>
      sum(row.map((weight, at) => weight * (ov[head][tokens[at]][swap] + ov[head][tokens.length + at][swap])));
    return logit + sum(rows.map(fromHead));
  });
}

/** `row` with one weight set, and the others scaled so that they keep their ratios and all still sum to 1. */
function withWeight(row, position, weight) {
  const clipped = Math.min(Math.max(weight, 0), 0.999); // at 1, the ratios of the others would be lost
  const rest = sum(row.filter((_, at) => at !== position));
  const share = (other) => (rest > 0 ? other / rest : 1 / (row.length - 1));
  return row.map((other, at) => (at === position ? clipped : (1 - clipped) * share(other)));
}

/** One agent's way through a sort. Its attention may be edited, for the next swap only. */
class Sort {
  constructor(agent, tokens) {
    this.agent = agent;
    this.steps = [{ tokens, byHand: false }];
    this.edited = null;
  }

  get tokens() {
    return this.steps.at(-1).tokens;
  }

  get ownRows() {
    return attentionRows(this.agent, this.tokens);
  }

  get rows() {
    return this.edited ?? this.ownRows;
  }

  get logits() {
    return swapLogits(this.agent, this.tokens, this.rows);
  }

  get ownAction() {
    return argmax(swapLogits(this.agent, this.tokens, this.ownRows));
  }

  /** The gap at each pair, in the head that encodes the order best, signed so that it is positive if out of order. */
  get gaps() {
    const row = this.rows[this.agent.head];
    return this.agent.swaps.map(([left, right]) => this.agent.orientation * (row[left] - row[right]));
  }

  /** Whether the agent, left to itself, has come back to a state. */
  get looping() {
    const unaided = this.steps.slice(Math.max(0, this.steps.findLastIndex((step) => step.byHand)), -1);
    return unaided.some((step) => String(step.tokens) === String(this.tokens));
  }

  get canStep() {
    return !isSorted(this.tokens) && (!this.looping || argmax(this.logits) !== this.ownAction);
  }

  setWeight(head, position, weight) {
    this.edited = this.rows.map((row, at) => (at === head ? withWeight(row, position, weight) : row));
  }

  step() {
    const action = argmax(this.logits);
    this.steps.push({ tokens: moved(this.tokens, this.agent.moves[action]), byHand: action !== this.ownAction });
    this.edited = null;
  }

  back() {
    this.steps.pop();
    this.edited = null;
  }
}
