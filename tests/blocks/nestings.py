"""Random nestings of blocks, each with a reference semantics that is independent of the graph and the engine.

All waiting uses timers of random durations, so a run is a list of events in time order, with no ties.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import towpath as tp

CONTEXT = {"yes": True, "no": False}


class TraceEvent(NamedTuple):
    time: float
    kind: str  # mark, end, fail, or rest when a non-interrupting branch has ended
    name: str = ""
    detached_at: float = math.inf


class Outcome(NamedTuple):
    events: list
    time: float  # when the next block begins; infinite if it never does
    again: bool = False


class Fragment(NamedTuple):
    block: tp.Block
    run: Callable[[float], Outcome]


def truncate_events(time, events):
    """Return the events of a branch that is cancelled at `time`. Running non-interrupting branches continue."""
    return [each for each in events if each.time <= time or each.detached_at < time]


def run_in_sequence(*fragments):
    def run(time):
        events = []
        for fragment in fragments:
            more, time, again = fragment.run(time)
            events += more
            if again or time == math.inf:
                return Outcome(events, time, again)
        return Outcome(events, time)

    return Fragment(tp.steps(*(fragment.block for fragment in fragments)), run)


def run_concurrently(fragments, time):
    outcomes = [fragment.run(time) for fragment in fragments]
    return Outcome([each for outcome in outcomes for each in outcome.events], max(o.time for o in outcomes))


def get_expected_result(fragment):
    """Return the marks in order, and the final state."""
    marks = []
    for each in sorted(fragment.run(0).events, key=lambda each: each.time):
        if each.kind in ("end", "fail"):
            return marks, "SUCCEEDED" if each.kind == "end" else "FAILED"
        marks += [each.name] if each.kind == "mark" else []
    return marks, "SUCCEEDED"


class NestingGenerator:
    def __init__(self, random):
        self.random, self.numbers = random, itertools.count()
        self.kinds = [
            self.choice,
            self.inclusive,
            self.parallel,
            self.race,
            self.loop,
            self.with_error_handler,
            self.with_boundary_events,
        ]
        self.kinds += [self.subprocess] * 2 if random.random() < 0.4 else []
        self.in_loop = False

    def name(self):
        return f"n{next(self.numbers)}"

    def path(self, depth, may_stop=True):
        fragments = [
            self.random.choice(self.kinds)(depth - 1) if depth else self.step() for _ in range(self.random_int(1, 2))
        ]
        roll = self.random.random() if may_stop else 1
        if roll < (0.3 if self.in_loop else 0.002):
            fragments.append(Fragment(tp.again(), lambda time: Outcome([], time, again=True)))
        elif 0.5 < roll < 0.6:
            kind = self.random.choice(["end", "fail"])
            block = tp.end("stopped") if kind == "end" else tp.fail("BAD")
            fragments.append(Fragment(block, lambda time: Outcome([TraceEvent(time, kind)], math.inf)))
        return run_in_sequence(*fragments)

    def isolated_path(self, depth, in_loop=False):
        """Build a path in which again() cannot reach an enclosing loop."""
        outer, self.in_loop = self.in_loop, in_loop
        fragment = self.path(depth, may_stop=not in_loop or self.random.random() < 0.3)
        self.in_loop = outer
        return fragment

    def random_int(self, minimum, maximum):
        return self.random.randint(minimum, maximum)

    def delay(self, make=tp.timer):
        seconds = self.random_int(1, 10**6)
        return Fragment(make(seconds), lambda time: Outcome([], time + seconds))

    def mark(self, task_type="mark"):
        name = self.name()
        return Fragment(tp.task(task_type, id=name), lambda time: Outcome([TraceEvent(time, "mark", name)], time))

    def step(self):
        return run_in_sequence(self.delay(), self.mark())

    def flag(self):
        name = self.random.choice(list(CONTEXT))
        return tp.var(name) & (tp.var("absent", self.name()) != ""), CONTEXT[name]

    def choice(self, depth):
        (first, first_holds), (second, second_holds) = self.flag(), self.flag()
        a, b, c = (self.path(depth) if self.random_int(0, 3) else run_in_sequence() for _ in range(3))
        block = tp.when(first, a.block).when(second, b.block).otherwise(c.block)
        return Fragment(block, (a if first_holds else b if second_holds else c).run)

    def branch(self, depth):
        return run_in_sequence(self.step(), self.isolated_path(depth))

    def inclusive(self, depth):
        cases = [(*self.flag(), self.branch(depth)) for _ in range(self.random_int(1, 2))]
        other = self.branch(0) if self.random_int(0, 1) else run_in_sequence()
        block = tp.inclusive(*(tp.when(flag, fragment.block) for flag, _, fragment in cases)).otherwise(other.block)
        return Fragment(
            block, lambda time: run_concurrently([fragment for _, holds, fragment in cases if holds] or [other], time)
        )

    def parallel(self, depth):
        branches = [self.branch(depth) for _ in range(2)]
        return Fragment(tp.parallel(*(each.block for each in branches)), lambda time: run_concurrently(branches, time))

    def race(self, depth):
        are_events = [self.random.random() < 0.5 for _ in range(2)]
        heads = [self.delay(tp.timer if is_event else tp.wait(self.name()).timeout) for is_event in are_events]
        branches = [run_in_sequence(head, self.isolated_path(depth)) for head in heads]

        def run(time):
            outcomes = [branch.run(time) for branch in branches]
            wins = [(h.run(time) if e else o).time for h, e, o in zip(heads, are_events, outcomes, strict=True)]
            winner = outcomes.pop(wins.index(min(wins)))
            return Outcome(winner.events + truncate_events(min(wins), outcomes[0].events), winner.time)

        return Fragment(tp.race(*(each.block for each in branches)), run)

    def loop(self, depth):
        body, limit, (flag, holds) = self.isolated_path(depth, in_loop=True), self.random_int(1, 3), self.flag()
        on_limit = self.path(0)

        def run(time):
            events = []
            for _ in range(limit):
                more, time, again = body.run(time)
                events += more
                if time == math.inf or (holds and not again):
                    return Outcome(events, time)
            last = on_limit.run(time)
            return last._replace(events=events + last.events)

        return Fragment(tp.loop(body.block, until=flag, limit=limit).on_limit(on_limit.block), run)

    def with_error_handler(self, depth):
        task_type = self.random.choice(["mark", "refuse"])
        delay, work, handler = self.delay(), self.mark(task_type), self.path(depth)
        reference = run_in_sequence(delay, work, handler) if task_type == "refuse" else run_in_sequence(delay, work)
        return Fragment(delay.block.then(work.block.catch("NO", handler.block)), reference.run)

    def with_boundary_events(self, depth):
        late, reminder, on_late, reminder_steps = self.delay(), self.delay(), self.path(depth), self.branch(depth)
        activity = (
            tp.human(self.name()).deadline(late.block, on_late.block).remind(reminder.block, reminder_steps.block)
        )

        def run(time):
            outcome, start_time = run_in_sequence(late, on_late).run(time), reminder.run(time).time
            if start_time > late.run(time).time:
                return outcome
            side = reminder_steps.run(start_time)
            detached_events = [
                each._replace(detached_at=start_time) for each in [*side.events, TraceEvent(side.time, "rest")]
            ]
            return outcome._replace(events=outcome.events + detached_events)

        return Fragment(activity, run)

    def subprocess(self, depth):
        body, handler, count = self.branch(depth), self.path(0), self.random_int(1, 2)
        multi_instance = {"count": count, "sequential": True} if count > 1 else {}

        def run(time):
            events = []
            for _ in range(count):
                outcome = body.run(time)
                inside = [each._replace(detached_at=math.inf) for each in outcome.events]
                failed = min((each.time for each in inside if each.kind == "fail"), default=math.inf)
                events += [each for each in truncate_events(failed, inside) if each.kind == "mark"]
                if failed < math.inf:
                    last = handler.run(failed)
                    return last._replace(events=events + last.events)
                time = max([outcome.time, *(each.time for each in inside)])
            return Outcome(events, time)

        return Fragment(tp.subprocess(self.name(), body.block, **multi_instance).catch("BAD", handler.block), run)
