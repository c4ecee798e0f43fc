"""Replacing a model's float weights by packed ones, and GPTQ over sample batches.

The batches go through the model together, each in a thread of its own, and one runs at a time. A
batch stops at the first layer that is still in floats. When all have stopped, that layer is
quantized from their inputs, and they go on through it. So the model runs once, and later layers
make up for the errors of earlier ones.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import QuantizationError, QuantizedTensor, Scheme
from layoutalg.quant.recipes import SEARCHED
from refkernels.nn import experts
from refkernels.nn.batches import Batch
from refkernels.nn.packed import pack
from refkernels.nn.wrapper import Wrapper

_thread = threading.local()


def choose_method(scheme: Scheme, hessian: la.Hessian | None) -> str:
    """GPTQ, or the next best for a weight that no calibration input has reached."""
    if hessian is not None:
        return "gptq"
    return "search" if scheme.block_scale in SEARCHED else "absmax"


class _Stop(BaseException):
    """Ends a batch's pass early."""


def _run_in_steps(call: Callable[[], Any]) -> Generator[Any]:
    """Make a call in a thread of its own, and yield the arguments of each `_thread.pause` in it.

    The thread runs only while the generator does, and ends when that is closed.
    """
    stops: SimpleQueue[Any] = SimpleQueue()
    may_go_on: SimpleQueue[bool] = SimpleQueue()

    def pause(*arguments: Any) -> None:
        stops.put(arguments)
        if not may_go_on.get():
            raise _Stop

    with ThreadPoolExecutor(1, initializer=setattr, initargs=(_thread, "pause", pause)) as pool:
        done = pool.submit(torch.no_grad()(call))
        done.add_done_callback(lambda _: stops.put(None))
        try:
            for arguments in iter(stops.get, None):
                yield arguments
                may_go_on.put(True)
        finally:
            may_go_on.put(False)
    done.result()


def _pause(module: torch.nn.Module, inputs: list[Tensor]) -> None:
    if hasattr(_thread, "pause"):
        _thread.pause(module, inputs)


class Packer:
    """Packs the weights in `axes`, which gives the axis of k for each parameter's name.

    `quantize(name, expert, matrix, hessian)` quantizes one `[n, k]` matrix of a weight.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        axes: Mapping[str, int],
        quantize: Callable[[str, int, Tensor, la.Hessian | None], QuantizedTensor],
        advance: Callable[[str], None],
        activations: str | None = None,
    ) -> None:
        self.waiting = dict(axes)
        self._model, self._quantize, self._advance = model, quantize, advance
        self._activations = activations
        self._last: tuple[list[Tensor], la.Hessian | None] = [], None
        name_of = {id(model.get_parameter(name)): name for name in axes}
        self._places = defaultdict(list)  # a tied weight has several
        self._layers: dict[torch.nn.Module, list[str]] = {}
        for module in model.modules():
            own = {key: name_of[id(p)] for key, p in module._parameters.items() if id(p) in name_of}
            for key, name in own.items():
                self._places[name].append((module, key))
            keys = experts.find_weights(module)
            if keys and own.keys() >= set(keys):
                self._layers[module] = [own[key] for key in keys]

    def pack(self, name: str, hessian_of: Callable[[int], Any] = lambda _: None) -> None:
        """Replace one weight. Each expert of a stack is quantized by itself."""
        weight, flipped = self._model.get_parameter(name), self.waiting[name] == -2
        floats = weight.decode() if isinstance(weight, Wrapper) else weight.detach()
        floats = floats.mT if flipped else floats
        if weight.ndim == 2:
            q = self._quantize(name, 0, floats, hessian_of(0))
        else:
            q = la.stack(self._quantize(name, e, w, hessian_of(e)) for e, w in enumerate(floats))
        packed = pack(q.T if flipped else q, weight.dtype, weight.device, self._activations)
        for module, key in self._places[name]:
            setattr(module, key, packed)
        del self.waiting[name]
        self._advance(name)

    def calibrate(self, batches: Iterable[Any]) -> None:
        """Pack, by GPTQ, each linear layer and layer of experts that the batches reach."""
        with ExitStack() as undo, torch.no_grad():
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
            self._model.eval()
            batches = [batches] if isinstance(batches, Tensor | Mapping | str) else batches
            samples = [Batch(self._model, batch) for batch in batches]
            if not samples:
                raise QuantizationError("calibration holds no batches")
            self._pack_shared_layers(samples)
            undo.enter_context(self._watch(_pause))
            steps = {b: undo.enter_context(closing(_run_in_steps(b.run))) for b in samples}
            ready = samples
            stops: dict[Batch, Any] = {}
            order = list(self._layers)
            while self.waiting:
                stops |= {batch: stop for batch in ready if (stop := next(steps[batch], None))}
                if not stops:
                    return
                # Batches can be at different layers if the model routes them. The earliest is next.
                layer = min({module for module, _ in stops.values()}, key=order.index)
                ready = [batch for batch, (module, _) in stops.items() if module is layer]
                self._pack_layer(layer, {batch: stops.pop(batch)[1] for batch in ready})

    def _watch(self, hook: Callable[[Any, list[Tensor]], None]) -> ExitStack:
        """Call `hook` with the inputs of each layer that is still in floats, until the exit."""

        def pass_on(module: Any, args: Any, named: Any) -> None:
            if self._layers[module][0] in self.waiting:
                hook(module, [*args, *named.values()])

        hooks = ExitStack()
        for module in self._layers:
            hooks.enter_context(module.register_forward_pre_hook(pass_on, with_kwargs=True))
        return hooks

    def _pack_shared_layers(self, batches: list[Batch]) -> None:
        """A linear layer that runs several times learns from all its uses, in the float model."""
        uses: Counter[str] = Counter()
        with self._watch(lambda module, _: uses.update(self._layers[module])):
            batches[0].run()
        shared = [n for n, count in uses.items() if count > 1]
        sums: dict[str, Any] = {n: 0 for n in shared if self._model.get_parameter(n).ndim == 2}

        def add(batch: Batch, module: Any, inputs: list[Tensor]) -> None:
            if (name := self._layers[module][0]) in sums:
                sums[name] += _square(batch.drop_padding(inputs[0]))

        for batch in batches if sums else ():
            with self._watch(partial(add, batch)):
                batch.run()
        for name, total in sums.items():
            self.pack(name, partial(lambda total, _: _make_hessian(total), total))

    def _pack_layer(self, module: Any, inputs: dict[Batch, list[Tensor]]) -> None:
        names, xs = self._layers[module], [given[0] for given in inputs.values()]
        if names[0] not in self.waiting:  # it is tied to a layer that another batch reached
            return
        if len(names) == 1:
            if list(map(id, xs)) != list(map(id, self._last[0])):  # q, k and v read one input
                rows = map(Batch.drop_padding, inputs, xs)
                self._last = xs, _make_hessian(sum(map(_square, rows)))
            self.pack(names[0], lambda _: self._last[1])
            return
        up = experts.find_stacks(module)[0]

        def route(expert: int, batch: Batch, given: list[Tensor]) -> tuple[Tensor, Any]:
            """An expert's rows, and the router's weights, by which its errors count."""
            if len(given) == 1:
                return batch.drop_padding(given[0].chunk(len(getattr(module, up)))[expert]), 1
            ids, mix = map(batch.drop_padding, given[1:3])
            token, slot = torch.where(ids == expert)
            return batch.drop_padding(given[0])[token], mix[token, slot, None]

        def run_up(expert: int, rows: Tensor) -> Tensor:
            weight, bias = getattr(module, up)[expert], getattr(module, f"{up}_bias", None)
            inner = rows @ (weight if experts.is_transposed(module) else weight.mT)
            return experts.activate(module, inner if bias is None else inner + bias[expert])

        def hessian_of(prepare: Callable[[int, Tensor], Tensor], expert: int) -> Any:
            routed = (route(expert, *each) for each in inputs.items())
            return _make_hessian(sum(_square(prepare(expert, x) * mix) for x, mix in routed))

        self.pack(names[0], partial(hessian_of, lambda _, rows: rows))
        self.pack(names[1], partial(hessian_of, run_up))


def _square(rows: Tensor) -> Tensor:
    rows = rows.float()
    return rows.T @ rows


def _make_hessian(total: Any) -> la.Hessian | None:
    return la.Hessian(total.cpu().numpy()) if total.any() else None
