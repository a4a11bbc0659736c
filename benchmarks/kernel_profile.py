"""Where a kernel update's time goes, beside each stage's arithmetic, and whether that arithmetic is vectorised.

python benchmarks/kernel_profile.py [LENGTHxWIDTH ...]

A stage's time is the tenth percentile over 300 updates, which leaves out the moments when the machine is busy.
"""

import re
import sys
import time
import warnings

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo.engines import MEASURES, Checkpoint
from sortinterp.training.ppo.kernel import adam, attention, loop, one_layer, products, rollout, tabulated
from sortinterp.training.ppo.kernel.compiling import pack, unpack
from sortinterp.training.ppo.kernel.engine import KernelEngine
from sortinterp.training.ppo.kernel.memory import BLOCK
from sortinterp.training.ppo.kernel.rollout import shuffle
from sortinterp.training.ppo.kernel.simd import flush_denormals
from sortinterp.training.ppo.runs import plan_run

STAGES = ["rollout", "shuffle", "forward", "loss", "backward", "untabulate", "unfold", "Adam", "fold", "tabulate"]
ROLLOUT, SHUFFLE, FORWARD, LOSS, BACKWARD, UNTABULATE, UNFOLD, ADAM, FOLD, TABULATE = range(len(STAGES))


@intrinsic
def ticks(_):
    def lower(context, builder, signature, values):
        kind = ir.FunctionType(ir.IntType(64), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.readcyclecounter"), [])

    return numba.int64(), lower


@numba.njit(inline="always")
def lap(spent, stage, since):
    now = ticks()
    spent[stage] += now - since
    return now


@numba.njit(_nrt=False)
def timed_updates(words, spent, measures):
    """The kernel's loop at the default settings, with the clock read between its stages."""
    work, was_flushing = unpack(words), flush_denormals(True)
    order, block = work.rollout.order, work.learning
    use_cells = one_layer.refold(work)
    for update in range(len(spent)):
        row, now = spent[update], ticks()
        rollout.collect(work, use_cells, 1024 * update, measures)
        rollout.estimate_advantages(work.rollout.records, work.settings)
        now = lap(row, ROLLOUT, now)
        for step in range(16 * update, 16 * update + 16):
            first = step % 4 * 256
            if first == 0:
                shuffle(order, np.int64(1024), np.uint64(step))
            loop.gather(work.rollout.records, order[first:], np.int64(256), work.rollout.minibatch)
            now = lap(row, SHUFFLE, now)
            for start in range(0, 256, BLOCK):
                one_layer.forward(work, use_cells, order[first + start :], block)
                now = lap(row, FORWARD, now)
                loop.policy_loss(work, start, measures)
                loop.value_loss(work, start, measures)
                now = lap(row, LOSS, now)
                one_layer.backward(work, use_cells, order[first + start :], block)
                now = lap(row, BACKWARD, now)
            if use_cells:
                tabulated.untabulate(work.cells, work.actor.table_grads, work.critic.table_grads)
            now = lap(row, UNTABULATE, now)
            one_layer.unfold(work.actor)
            one_layer.unfold(work.critic)
            now = lap(row, UNFOLD, now)
            adam.step(work, step + 10_000, 2.5e-4)
            now = lap(row, ADAM, now)
            one_layer.fold(work.actor)
            one_layer.fold(work.critic)
            now = lap(row, FOLD, now)
            use_cells = tabulated.tabulate(work.actor.tables, work.critic.tables, work.cells)
            now = lap(row, TABULATE, now)
    flush_denormals(was_flushing)


def operations(n, d):
    """Floating-point operations in an update, with a fused multiply-add as one, an exp as 14 and a log as 14."""
    lanes, cells = n + 2, n * (n * (n - 1) + 1)
    matrices, sources = 6 * n * d * d, 4 * n * (2 * n + 1) * d  # one product with each, for both networks
    forward, softmax = (n + 1) * lanes, 18 * (n - 1) + 14
    each_minibatch = {
        "shuffle": 256 * 4,
        "forward": 256 * forward,
        "loss": 256 * (softmax + 5 * (n - 1) + 45),
        "backward": 256 * (n + 2) * lanes,
        "untabulate": 7 * cells * lanes,
        "unfold": matrices + 2 * sources,
        "Adam": matrices + 10 * (8 * d * d + (5 * n + 6) * d),
        "fold": matrices + sources,
        "tabulate": 3 * cells * lanes + 14 * 4 * n * n,
    }
    return {"rollout": 1024 * (forward + softmax + 8)} | {name: 16 * count for name, count in each_minibatch.items()}


def profile(length, width):
    run = plan_run(agent_architecture(length, width), 0, reward="sparse" if length <= 6 else "shaped")
    engine = KernelEngine(run, Checkpoint.start(run.architecture, 8, 0))
    engine.advance(np.full(200, 2.5e-4))
    words, spent = pack(engine.workspace), np.zeros((300, len(STAGES)), np.int64)
    timed_updates(words, spent[:0], np.zeros(len(MEASURES)))
    started = time.perf_counter()
    timed_updates(words, spent, np.zeros(len(MEASURES)))
    seconds = np.quantile(spent, 0.1, axis=0) * (time.perf_counter() - started) / spent.sum()

    counts = operations(length, width)
    print(f"\nlength {length}, d_model {width}: {1024 / seconds.sum():,.0f} steps a second")
    print(f"{'stage':<12}{'us/update':>10}{'share':>8}{'M ops':>8}{'G ops/s':>9}")
    for name, each in [*zip(STAGES, seconds, strict=True), ("all", seconds.sum())]:
        count = counts.get(name, sum(counts.values()))
        print(f"{name:<12}{each * 1e6:>10.1f}{each / seconds.sum():>8.0%}{count / 1e6:>8.2f}{count / each / 1e9:>9.1f}")


def vector_shares():
    """Count the packed and the scalar arithmetic instructions in the x86 assembly of the hot functions."""
    print(f"\n{'function':<32}{'packed':>8}{'scalar':>8}")
    hot = [products.multiply_strided, products.multiply_transposed, tabulated.forward, tabulated.backward]
    hot += [tabulated.tabulate, tabulated.untabulate, attention.forward, loop.policy_loss, loop.value_loss]
    hot += [adam.step_weights]
    for function in hot:
        assembly = "".join(function.inspect_asm().values())
        kinds = re.findall(r"\bv?(?:add|sub|mul|div|sqrt|fn?m(?:add|sub)\d+)([ps])s\b", assembly)
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        print(f"{name:<32}{kinds.count('p'):>8}{kinds.count('s'):>8}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in sys.argv[1:] or ["6x4", "6x32", "6x128", "8x32", "16x32"]:
        profile(*map(int, case.split("x")))
    vector_shares()
