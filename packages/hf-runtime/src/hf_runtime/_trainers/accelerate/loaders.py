"""Makes a prepared loader count its batches, and carry on where a checkpoint left it."""

import inspect
import itertools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from accelerate import PartialState, skip_first_batches

from hf_runtime._checkpoint.state.parts import script_loops
from hf_runtime._checkpoint.state.parts.epochs import is_held_by_cycle
from hf_runtime._trainers import order, rng, streams
from hf_runtime._trainers.position import Position
from hf_runtime._trainers.resume import Resume


class Loop(Protocol):
    resume: Resume
    script: script_loops.ScriptLoops

    def between_batches(self, asking: "FollowedLoader") -> None: ...
    def pass_begins(self, done_in: list[Any] | None) -> None: ...
    def rest_ended(self) -> None: ...


class FollowedLoader:
    def __init__(self, loader: Any, loop: Loop) -> None:
        self.loader, self._loop = loader, loop
        self.position = Position()
        self.trains = self.has_trained = False
        self.is_returning = self.is_resumed = False
        self.may_be_a_look = True
        self.began_at = 0
        self._ranks = PartialState().num_processes
        self._loops: list[Any] | None = None  # the script's, when the latest pass that trained began
        self._loops_now: list[Any] = []
        self._emptied_at: list[Any] | None = None
        self._told_epoch = False
        self._is_cycled = False
        # A stream with a state finds its own place, which is far quicker than reading up to it.
        # On several ranks, the state that Accelerate takes of it is ahead of the batches trained on.
        is_alone = loader.use_stateful_dataloader and self._ranks == 1
        has_state = is_alone and order.is_stream(loader) and streams.has_state(loader.dataset)
        self._finds_own_place = has_state and streams.state_suffices(loader, loop.resume)
        self._has_own_place = False
        if not self._finds_own_place:
            self._drop_own_state()
        kind = type(loader)
        self._plain_pass = kind.__iter__
        iteration = property(self._tell_epoch, lambda own, value: vars(own).update(iteration=value))
        followed = type(kind.__name__, (kind,), {"__iter__": lambda _: self._begin(), "iteration": iteration})
        # Python looks `__iter__` up on the class, and Accelerate's loaders hide theirs behind a property.
        object.__dict__["__class__"].__set__(loader, followed)

    def state(self) -> dict[str, Any]:
        is_cycling = self._is_cycled and self.position.has_begun
        return {
            "epoch": self._epoch if is_cycling else vars(self.loader)["iteration"],
            "position": vars(self.position),
            "length": None if order.is_stream(self.loader) else len(self.loader),
            "loops": self._loops,
            "trained": self.has_trained,
            "cycled": bool(is_cycling),
        }

    def load(self, state: dict[str, Any], ranks: int) -> None:
        """`state` is this rank's on the same number of `ranks`, and otherwise the first one's."""
        loader, position = self.loader, Position.from_stored(state["position"])
        if position.cut is None and position.has_begun:  # version 1 has only the number of batches
            cut = order.cut_of(loader, self._ranks)
            if (ranks, state["length"]) != (self._ranks, self.state()["length"]):
                position.cut = cut | {"ranks": ranks, "samples": None}
        if state.get("cycled") and position.cut != order.cut_of(loader, self._ranks):
            position.taken, position.shuffle = position.taken % (state["length"] or position.taken + 1), None
        self.position = position.fitted(loader, self._ranks, self._loop.resume.warn)
        self._has_own_place = self._finds_own_place and ranks == 1 and self.position is position
        self._has_own_place &= not (position.skipped or state.get("cycled"))
        if not self._has_own_place:
            self._drop_own_state()
        loader.set_epoch(state["epoch"])
        self.is_returning, self.may_be_a_look = self.position.has_begun, True
        self._loops, self._emptied_at = state.get("loops"), None
        self.has_trained = state.get("trained", self.is_returning)
        self.is_resumed, self._told_epoch = True, False
        if self._has_own_place and not self.is_returning:
            iter(loader.base_dataloader)  # or the next pass would draw one more seed, for the old one

    def stepped(self) -> None:
        self.trains, self.is_resumed = self.position.has_begun and not self.is_returning, False
        if self.trains:
            self.has_trained, self._loops = True, self._loops_now

    def abandon_position(self) -> None:
        self.position, self.is_returning = Position(), False

    def _tell_epoch(self, loader: Any) -> Any:
        self._told_epoch = True
        return vars(loader)["iteration"]

    def _drop_own_state(self) -> None:
        """Its state lacks the order of a shuffle, and is one file for all ranks."""
        if self.loader.use_stateful_dataloader:
            self.loader.load_state_dict({})
            self.loader.base_dataloader.next_iter_state = None

    def _begin(self) -> Iterator[Any]:
        batches = self._pass()
        self._latest: Callable[[], Any] = weakref.ref(batches)  # a pass ends when the loop drops it
        return batches

    def _is_done(self, now: list[Any]) -> bool:
        """Whether the script asks for a pass that was trained on before the checkpoint."""
        lead, epochs = script_loops.compare(now, self._loops), vars(self.loader)["iteration"]
        if lead is None:
            caller = sys._getframe(2)  # a generator of the script's goes by steps, not by epochs
            is_endless = (
                caller.f_code.co_flags & inspect.CO_GENERATOR and caller.f_globals["__name__"] != "tqdm.std"
            )
            if epochs and not (self._told_epoch or is_endless or self._is_cycled):
                self._loop.resume.warn(
                    "The checkpoint has finished %d epoch(s). If the loop starts from its first, it trains that "
                    "many too much. Write it as `for epoch in range(loader.iteration, epochs)`.",
                    epochs,
                )
            return False
        if now == self._emptied_at:  # it asks again in the same turn, so its counter is not the epoch
            return False
        return lead < 0 or (lead == 0 and not self.is_returning)

    def _pass(self) -> Iterator[Any]:
        loader, now = self.loader, self._loop.script.now()
        if self.is_resumed or not vars(loader)["iteration"]:
            self._is_cycled = is_held_by_cycle(self._latest())  # too slow for every pass
        if self.is_resumed and self.has_trained:
            is_done = self._is_done(now)
            self._loop.pass_begins(now if is_done else None)
            if is_done:
                self._emptied_at = now
                return
        self._epoch, self._loops_now = loader.iteration, now
        self.began_at = time.monotonic_ns()
        resumed_at = replace(self.position) if self.is_returning else None
        seen: list[Any] = []
        if self.is_returning:
            source, batches = self._rest(seen)
        else:
            if self._has_own_place:
                streams.forget_place(loader)
            source, batches, self.position = loader, self._plain_pass(loader), Position()
        position, self.is_returning = self.position, False
        try:
            while True:
                # After the last batch comes the loop's work for the epoch, so the next pass is the moment.
                if self.trains and (self._is_cycled or not (position.taken and source.end_of_dataloader)):
                    self._loop.between_batches(self)
                try:
                    batch = position.take(loader, batches, self._ranks)
                except StopIteration:
                    loader.iteration = max(loader.iteration, self._epoch + 1)
                    if self._is_cycled and seen:
                        break
                    if resumed_at is not None:
                        self._loop.rest_ended()
                    return
                if self._is_cycled:
                    seen.append(batch)
                yield batch
            while True:  # what `itertools.cycle` would do from here, but counted
                position.taken += 1
                yield seen[(position.taken - 1) % len(seen)]
                self._loop.between_batches(self)
        except GeneratorExit:
            is_the_loop = script_loops.compare(now, self._loops) == 0
            if resumed_at is not None and not self.trains and self.may_be_a_look and not is_the_loop:
                self._loop.resume.warn(
                    "The script left the resumed epoch before a step. That is taken for a look at a batch, so "
                    "the next pass resumes that epoch again."
                )
                self.position, self.is_returning = resumed_at, True
            raise
        finally:
            if self.position is position:
                self.position = Position()

    def _rest(self, seen: list[Any]) -> tuple[Any, Iterator[Any]]:
        loader, now = self.loader, rng.capture([self.loader])
        if self._is_cycled:  # the loop will want every batch of that pass again
            rng.restore(self.position.draws_at_first or now, [loader])
            batches = self._plain_pass(loader)
            seen += itertools.islice(batches, self.position.taken)
            rng.restore(now, [loader])
            return loader, batches
        if not self._has_own_place:
            return self.position.return_to(loader, skip_first_batches)

        def own_way() -> Iterator[Any]:
            for index, batch in enumerate(self._plain_pass(loader)):
                if index == 0:
                    rng.restore(now, [loader])  # starting a pass has drawn a seed
                yield batch

        return loader, own_way()
