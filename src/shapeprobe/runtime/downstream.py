"""Running a model with a delta added at one site, skipping earlier layers where that leaves the output unchanged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random, select_analysis_device
from shapeprobe.data.store.activations import parse_site_difference
from shapeprobe.runtime.batching import Batch, BatchLoader, TokenRowLoader, move_to_device, restrict_positions
from shapeprobe.runtime.capture import HEAD_INPUT, capture, select_head_patterns
from shapeprobe.runtime.capture_job import choose_sites
from shapeprobe.runtime.hooks import HookAction, HookPoint, StopForward, find_float_tensor, freeze_module, patch_forward
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.outputs import ConceptOutput, OtherOutputs
from shapeprobe.runtime.reachability import UnreachableSiteError, reaches_output
from shapeprobe.runtime.reference_checks import MODEL_OUTPUT, choose_layout
from shapeprobe.runtime.side_effects import SideEffects
from shapeprobe.runtime.tracing import ModelTrace, SiteInfo, is_repeated

_MAX_REPLAY_BYTES = 1 << 30
_MAX_SMALL_MODEL_PARAMETERS = 1_000_000
_REPEAT_CHECK_ROW_COUNT = 8

ForwardFunction = Callable[[Batch, Sequence[tuple[HookPoint, HookAction]]], Any]


@dataclass(frozen=True, eq=False)
class NetworkRunner:
    """A network with its batch loader and trace, and an optional ``head`` that runs on its output.

    The network may be distributed over several devices. Site values and outputs are returned on ``device``.
    """

    network: Network
    loader: BatchLoader
    trace: ModelTrace
    head: Network | None
    device: torch.device
    #: Whether a per-position output is read at each row's selected token instead of its last token.
    reads_in_place: bool = False

    @classmethod
    def from_model(
        cls,
        model: Model,
        inputs: ModelInputs,
        site: str,
        *,
        padded: bool = True,
        device: torch.device | None = None,
        trace: ModelTrace | None = None,
    ) -> "NetworkRunner":
        """Create a runner for the network that contains ``site``. For a head's site, the encoder is captured once."""
        network, head = None, model.head
        if head is not None and select_head_patterns(head, [site]):
            network, head, inputs = (
                head,
                None,
                ModelInputs.from_values(capture(model, inputs, sites="input").tensor("input")),
            )
        network = network or model.body
        loader = network.create_loader(inputs)
        runner = cls(
            network,
            loader,
            trace or network.trace_sites(loader),
            head,
            device or select_analysis_device(network.device),
        )
        if padded and (checked := [name for name in runner.trace.defaults if name in runner.trace.sites][-1:]):
            sites = {name: runner.trace.sites[name] for name in checked}
            with runner.freeze_weights():
                choose_layout(
                    network,
                    loader,
                    sites,
                    read=partial(runner._read_with_output, network.create_forward_function(), sites),
                )
        return runner

    def _read_with_output(self, run: ForwardFunction, sites: dict[str, SiteInfo], batch: Batch) -> dict[str, Tensor]:
        values = {}

        def read_site(name: str, tensor: Tensor) -> None:
            values[name] = batch.pool_positions(sites[name].hook_point.view_as_grid(tensor, batch.size))

        output = self.compute_output(
            run, batch, [(site.hook_point, partial(read_site, name)) for name, site in sites.items()]
        )
        return values | {MODEL_OUTPUT: output}

    def compute_output(
        self,
        run: ForwardFunction,
        batch: Batch,
        actions: list[tuple[HookPoint, HookAction]],
        output: ConceptOutput | None = None,
    ) -> Tensor:
        """Run ``batch`` with ``actions``, and return ``[rows, columns]`` outputs at ``get_output_positions``."""
        function = output and output.function

        def select_positions(tensor: Tensor) -> Tensor:
            positions = self.get_output_positions(batch, tensor.shape[1]).to(tensor.device)
            return tensor[torch.arange(len(tensor), device=tensor.device), positions.clamp_max(tensor.shape[1] - 1)]

        if self.head is not None:
            head_input, pooled = self.trace.sites[HEAD_INPUT].hook_point, []

            def read_head_input(tensor: Tensor) -> None:
                pooled.append(batch.pool_positions(head_input.view_as_grid(tensor, batch.size)))
                raise StopForward

            run(batch, [*actions, (head_input, read_head_input)])
            result = self.head.module(move_to_device(pooled[0], self.head.device, self.head.dtype))
        else:
            if (
                not function
                and self.unembedding
                and not any(self._follows_unembedding(hook_point) for hook_point, _ in actions)
            ):
                actions = [*actions, (self.unembedding, lambda hidden: select_positions(hidden)[:, None])]
            result = run(batch, actions)
        if function:
            if (values := find_float_tensor(function(result))) is None or values.shape[:1] != (batch.size,):
                raise InputError("an output function must return a tensor of logits, with a row for each input")
        else:
            keys = [key for key in self.network.output_keys if isinstance(result, dict) and key in result]
            if (values := find_float_tensor(result, *keys[:1])) is None:
                raise InputError("the model returns no floating-point tensor; pass a function as the output")
        values = select_positions(values) if values.ndim == 3 else values.reshape(len(values), -1)
        return values.float().to(self.device)

    def _follows_unembedding(self, hook_point: HookPoint) -> bool:
        """Whether ``hook_point`` requires the logits of every position."""
        return self.unembedding is not None and (hook_point.path == self.unembedding.path or hook_point.key == "logits")

    def select_tokens(self, inputs: Tensor, positions: Tensor, *, in_place: bool = False) -> "NetworkRunner":
        """Return a runner with one row for each input index in ``inputs`` and its token in ``positions``."""
        return replace(
            self, loader=TokenRowLoader(self.loader, inputs.tolist(), positions.tolist()), reads_in_place=in_place
        )

    def get_output_positions(self, batch: Batch, width: int) -> Tensor:
        if self.reads_in_place:
            return batch.get_pooling_indices(width)[0] % width
        return torch.tensor(batch.lengths or [width] * batch.size) - 1

    @cached_property
    def unembedding(self) -> HookPoint | None:
        """The hook point at the input of a language model's output embedding, or ``None``."""
        module = self.network.module
        layer = getattr(module, "get_output_embeddings", lambda: None)()
        return next((HookPoint(path, before=True) for path, child in module.named_modules() if child is layer), None)

    @property
    def is_small(self) -> bool:
        return sum(parameter.numel() for parameter in self.network.module.parameters()) < _MAX_SMALL_MODEL_PARAMETERS

    @contextmanager
    def freeze_weights(self) -> Iterator[None]:
        with freeze_module(self.network.module), freeze_module(self.head.module if self.head else nn.Identity()):
            yield


def add_delta(tensor: Tensor, hook_point: HookPoint, batch: Batch, delta: Tensor) -> Tensor:
    """Return ``tensor`` with each row of ``delta`` added, in float32, at every position that the row pools."""
    delta = delta.to(tensor.device)
    if tensor.shape == delta.shape and hook_point.units is None:
        return (tensor + delta).to(tensor.dtype)
    change = delta.new_zeros(tensor.shape)
    grid = hook_point.view_as_grid(change, batch.size)
    flat_indices, row_indices = (index.to(tensor.device) for index in batch.get_pooling_indices(grid.shape[1]))
    grid[flat_indices // grid.shape[1], flat_indices % grid.shape[1]] = delta[row_indices]
    return (tensor + change).to(tensor.dtype)


class SiteRunner:
    """Runs the model with edits at ``site``. Use it inside ``runner.freeze_weights()``.

    An edit of a difference site is added to the later of its two operands.
    """

    def __init__(self, runner: NetworkRunner, site: str, *, shortcut: bool = True) -> None:
        selected_sites = choose_sites([site], runner.trace)
        if len(selected_sites) != 1:
            raise InputError(f"{site} names {len(selected_sites)} sites, but an intervention takes one")
        self.runner, self.run, self.site = runner, runner.network.create_forward_function(), selected_sites[0]
        part_names = parse_site_difference(self.site, list(runner.trace.sites)) or selected_sites
        runner.trace.check_repeatable(part_names)
        self.parts = [runner.trace.sites[name] for name in part_names]
        self.edited_site = max(self.parts, key=lambda info: info.order)
        self.sign = 1 if self.edited_site is self.parts[0] else -1
        self.skipped_layers: list[str] = []
        #: For each layer, the number of extra entries in its output tuple; −1 if it returns a tensor.
        self._extra_output_counts: dict[nn.Module, int] = {}
        #: The output functions that have passed each check; ``None`` denotes the model's default output.
        self._repeatable_functions: set[object] = set()
        self._reached_functions: set[object] = set()
        if shortcut:
            self._find_skippable_layers()

    @torch.no_grad()
    def check_repeatable(self, output: ConceptOutput | None = None) -> None:
        """Raise ``InputError`` if the output differs between two passes, so that an edit's effect would be noise."""
        function, trace, loader = output and output.function, self.runner.trace, self.runner.loader
        if trace.first_random_module is None or function in self._repeatable_functions:
            return
        batch = loader.create_batch(loader.plan_batches(range(min(len(loader), _REPEAT_CHECK_ROW_COUNT)))[0])
        first, second = (self.compute_output(batch, [], output).cpu().numpy() for _ in range(2))
        if not is_repeated(first, second, torch.finfo(self.runner.network.dtype).eps):
            raise trace.create_randomness_error("the model's output")
        self._repeatable_functions.add(function)

    @torch.no_grad()
    def check_reachable(self, output: ConceptOutput | None = None) -> None:
        """Raise ``UnreachableSiteError`` if no edit of the site can change the output."""
        self.check_repeatable(output)
        if (function := output and output.function) in self._reached_functions:
            return
        if not reaches_output(
            partial(self.compute_output, output=output), self.runner.loader, self.edited_site.hook_point
        ):
            cause = (
                f"{self.edited_site.hook_point.path or 'the model'} returns several tensors, and the output does"
                " not depend on this one; edit an earlier or a later site"
                if self.edited_site.has_sibling_tensors
                else "the output does not depend on its values"
            )
            raise UnreachableSiteError(f"an edit of the site {self.site} cannot reach the model's output: {cause}")
        self._reached_functions.add(function)

    def check_not_bypassed(self, output: ConceptOutput | None = None) -> None:
        """Run ``check_reachable`` if the site's module returns several tensors, and otherwise ``check_repeatable``.

        Only in the first case does an ineffective edit not imply an unused site: the model may read the same
        information from another tensor, such as a router's expert indices instead of its logits.
        """
        if self.edited_site.has_sibling_tensors:
            self.check_reachable(output)
        else:
            self.check_repeatable(output)

    def _find_skippable_layers(self) -> None:
        """Set ``skipped_layers`` to the layers up to the site, if replaying their output reproduces the model's."""
        root, sites = self.runner.network.module, self.runner.trace.sites
        containers = [(p, m) for p, m in root.named_modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
        path, container = next(
            ((p, m) for p, m in containers if f"{self.edited_site.hook_point.path}.".startswith(f"{p}.".lstrip("."))),
            ("", None),
        )
        layers = (
            [f"{path}.{name}".lstrip(".") for name, _ in container.named_children()] if container is not None else []
        )
        earlier_layers = [layer for layer in layers if layer in sites and sites[layer].order <= self.edited_site.order]
        if (
            not earlier_layers
            or earlier_layers != layers[: len(earlier_layers)]
            or any("forward" in vars(root.get_submodule(layer)) for layer in earlier_layers)
        ):
            return
        rows = list(dict.fromkeys([0, len(self.runner.loader) - 1]))
        reference = self.batch_rows(rows)
        delta = Random(0, reference.x.device).normal(*reference.x.shape) * reference.x.square().mean().sqrt()
        try:
            with ExitStack() as stack:
                for layer in earlier_layers:
                    stack.enter_context(root.get_submodule(layer).register_forward_hook(self._record_extra_outputs))
                expected = reference.compute_outputs(delta)
            self.skipped_layers = earlier_layers
            if not torch.allclose(self.batch_rows(rows).compute_outputs(delta), expected, rtol=1e-4, atol=1e-5):
                self.skipped_layers = []
        except Exception:  # A model that depends on other results of the skipped layers may raise any exception.
            self.skipped_layers = []

    def _record_extra_outputs(self, layer: nn.Module, args: Any, result: Any) -> None:
        self._extra_output_counts[layer] = len(result) - 1 if isinstance(result, tuple) else -1

    def replay_layers(self, value: Tensor | None) -> AbstractContextManager[None]:
        """Return a context in which ``skipped_layers`` return ``value`` without running; a no-op if it is ``None``."""
        if value is None:
            return nullcontext()

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            replayed = value.clone() if layer is layers[-1] else value
            return (
                replayed
                if self._extra_output_counts[layer] < 0
                else (replayed, *[None] * self._extra_output_counts[layer])
            )

        layers = [self.runner.network.module.get_submodule(layer) for layer in self.skipped_layers]
        return patch_forward({layer: partial(forward, layer) for layer in layers})

    def with_runner(self, runner: NetworkRunner) -> "SiteRunner":
        """Return a copy with the same site and skipped layers, for another ``runner`` of the same network."""
        other = copy(self)
        other.runner = runner
        return other

    def batch_rows(self, rows: Sequence[int]) -> "BatchedRows":
        return BatchedRows(self, list(rows))

    def create_edit_hooks(self, batch: Batch, change: Callable[[Tensor], Tensor]) -> list[tuple[HookPoint, HookAction]]:
        """Return hooks that read the site's value and add ``change(value)`` to it, in one forward pass."""
        values: dict[int, Tensor] = {}

        def edit_operand(operand: int, tensor: Tensor) -> Tensor | None:
            hook_point = self.parts[operand].hook_point
            values[operand] = batch.pool_positions(hook_point.view_as_grid(tensor, batch.size))
            if len(values) < len(self.parts):
                return None
            return add_delta(
                tensor,
                hook_point,
                batch,
                self.sign
                * change(values[0].to(tensor.device) - values[1].to(tensor.device) if len(values) > 1 else values[0]),
            )

        return [(info.hook_point, partial(edit_operand, operand)) for operand, info in enumerate(self.parts)]

    def compute_output(
        self, batch: Batch, actions: list[tuple[HookPoint, HookAction]], output: ConceptOutput | None = None
    ) -> Tensor:
        return self.runner.compute_output(self.run, batch, actions, output)


@dataclass(eq=False)
class _RecordedBatch:
    batch: Batch
    value_indices: Tensor  # the indices of this batch's rows in BatchedRows.x
    replay: Tensor | None

    @property
    def rows(self) -> Tensor:
        return torch.tensor(self.batch.rows)


class BatchedRows:
    """``rows`` batched once for repeated forward passes with different edits. ``x`` is their values at the site."""

    def __init__(self, site_runner: SiteRunner, rows: list[int]) -> None:
        self.downstream, self.rows = site_runner, rows
        self._baseline_logits: dict[ConceptOutput, Tensor] = {}
        self._baseline_outputs: dict[object, list[Tensor]] = {}
        loader, position = site_runner.runner.loader, {row: index for index, row in enumerate(rows)}
        batches = [loader.create_batch(batch_rows) for batch_rows in loader.plan_batches(rows)]
        recorded, replay_bytes = [], 0
        for batch in batches:
            recorded.append(self._record_batch(batch, keep=replay_bytes < _MAX_REPLAY_BYTES))
            replay_bytes += 0 if recorded[-1][1] is None else recorded[-1][1].nbytes
        order = torch.tensor([position[row] for batch in batches for row in batch.rows])
        self._inverse_order = order.argsort()
        counts = torch.tensor([count for _, _, batch_counts in recorded for count in batch_counts])
        row_indices = order.repeat_interleave(counts)
        self.counts = counts[self._inverse_order]
        by_row = row_indices.argsort(stable=True)
        values = [x for x, *_ in recorded]
        self.x = torch.cat(values)[by_row]
        value_indices = by_row.argsort().to(self.x.device).split([len(x) for x in values])
        self._batches = [
            _RecordedBatch(b, s, replay) for b, s, (_, replay, _) in zip(batches, value_indices, recorded, strict=True)
        ]

    def _record_batch(self, batch: Batch, keep: bool) -> tuple[Tensor, Tensor | None, list[int]]:
        site_runner, values, replay_values, widths = self.downstream, {}, [], []

        def create_reader(operand: int) -> HookAction:
            def read(tensor: Tensor) -> None:
                grid = site_runner.parts[operand].hook_point.view_as_grid(tensor, batch.size)
                values[operand] = batch.pool_positions(grid).to(site_runner.runner.device)
                widths.append(grid.shape[1])
                if len(values) == len(site_runner.parts):
                    raise StopForward

            return read

        actions = (
            [(HookPoint(site_runner.skipped_layers[-1]), lambda tensor: replay_values.append(tensor.clone()))]
            if site_runner.skipped_layers and keep
            else []
        )
        readers = [(info.hook_point, create_reader(operand)) for operand, info in enumerate(site_runner.parts)]
        site_runner.run(batch, [*actions, *readers])
        x = values[0] - values[1] if len(values) > 1 else values[0]
        counts = (
            [len(indices) for indices in batch.select_indices(widths[0])]
            if batch.is_per_token
            else [1] * len(batch.rows)
        )
        return x, replay_values[0] if replay_values else None, counts

    def with_positions(self, positions: Tensor) -> "BatchedRows":
        """Return a copy that is edited at ``positions``, one for each row of the loader. ``x`` is not updated."""
        other = copy(self)
        other._batches = [
            replace(p, batch=restrict_positions(p.batch, positions[p.batch.rows].tolist())) for p in self._batches
        ]
        return other

    def _run_batch(self, recorded: _RecordedBatch, delta: Tensor | None, output: ConceptOutput | None) -> Tensor:
        site_runner, hook_point = self.downstream, self.downstream.edited_site.hook_point

        def apply_edit(tensor: Tensor) -> Tensor | None:
            return (
                None
                if delta is None
                else add_delta(tensor, hook_point, recorded.batch, site_runner.sign * delta[recorded.value_indices])
            )

        if delta is not None:
            site_runner.check_not_bypassed(output)
        with site_runner.replay_layers(recorded.replay):
            return site_runner.compute_output(recorded.batch, [(hook_point, apply_edit)], output)

    def compute_outputs(self, delta: Tensor | None = None) -> Tensor:
        return torch.cat([self._run_batch(recorded, delta, None) for recorded in self._batches])[self._inverse_order]

    def compute_logits(self, output: ConceptOutput, delta: Tensor | None = None) -> Tensor:
        """Return the concept's logits after ``delta`` is added to ``x``; differentiable in ``delta``."""
        logits = [
            output.compute_logits(self._run_batch(recorded, delta, output), recorded.rows) for recorded in self._batches
        ]
        return torch.cat(logits)[self._inverse_order]

    def get_baseline_logits(self, output: ConceptOutput) -> Tensor:
        if output not in self._baseline_logits:
            values = self._get_baseline_outputs(output)
            logits = [
                output.compute_logits(part, recorded.rows) for part, recorded in zip(values, self._batches, strict=True)
            ]
            self._baseline_logits[output] = torch.cat(logits)[self._inverse_order]
        return self._baseline_logits[output]

    def _get_baseline_outputs(self, output: ConceptOutput) -> list[Tensor]:
        if output.function not in self._baseline_outputs:
            with torch.no_grad():
                self._baseline_outputs[output.function] = [
                    self._run_batch(recorded, None, output) for recorded in self._batches
                ]
        return self._baseline_outputs[output.function]

    def evaluate_edit(self, output: ConceptOutput, delta: Tensor) -> tuple[Tensor, SideEffects]:
        """Return the concept's logits after adding ``delta``, and its side effects on the other outputs."""
        logits = []

        def iterate_other_outputs() -> Iterator[tuple[OtherOutputs, OtherOutputs]]:
            for recorded, before in zip(self._batches, self._get_baseline_outputs(output), strict=True):
                after = self._run_batch(recorded, delta, output)
                logits.append(output.compute_logits(after, recorded.rows))
                yield (
                    output.compute_other_outputs(before, recorded.rows),
                    output.compute_other_outputs(after, recorded.rows),
                )

        side_effects = SideEffects.from_batches(iterate_other_outputs())
        return torch.cat(logits)[self._inverse_order], side_effects
