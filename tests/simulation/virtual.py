"""An event loop whose time jumps, and processes on it that can be frozen and killed."""

import asyncio
import contextvars
import heapq
import itertools

_PROCESS = contextvars.ContextVar("process", default=None)


def current_machine():
    return _PROCESS.get() and _PROCESS.get().machine.name


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._timers, self._order = [], itertools.count()

    def time(self):
        return self.now

    def call_at(self, when, callback, *arguments, context=None):
        timer = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def run_in_executor(self, _, work, *arguments):
        done = self.create_future()
        try:
            done.set_result(work(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done

    def _write_to_self(self):
        pass

    def _run_once(self):
        ready = self._ready
        if not ready:
            when, _, timer = heapq.heappop(self._timers)
            self.now = max(self.now, when)
            ready.append(timer)
        while ready:
            handle = ready.popleft()
            if not handle._cancelled:
                process = handle._context.get(_PROCESS)
                if process and process.backlog is not None:
                    process.backlog.append(handle)
                else:
                    handle._run()


class Process:
    """Once it is dead, nothing that it does has any effect."""

    def __init__(self, world, machine, main):
        self.world, self.machine = world, machine
        self.alive, self.backlog, self.effects_left, self.buses = True, None, None, []
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)
        self.task = world.loop.create_task(main(self), context=self.context)
        self.task.add_done_callback(self._on_end, context=contextvars.Context())

    def _on_end(self, task):
        if self.alive and not task.cancelled() and task.exception():
            self.world.fail(f"{self.machine.name} ended with {task.exception()!r}", task.exception())
        elif not task.cancelled():
            task.exception()
        self.kill()

    def may_act(self):
        """Called before each effect, so that a crash can fall between any two."""
        if self.effects_left is not None:
            self.effects_left -= 1
            if self.effects_left < 0:
                self.kill()
        return self.alive

    def kill(self):
        if self.alive:
            self.alive = False
            self.thaw()
            for bus in self.buses:
                bus.hang_up()
            self.task.cancel()
            self.world.loop.call_soon(self.machine.on_death, self, context=contextvars.Context())

    def freeze(self):
        self.backlog = self.backlog or []

    def thaw(self):
        backlog, self.backlog = self.backlog, None
        self.world.loop._ready.extend(backlog or ())
