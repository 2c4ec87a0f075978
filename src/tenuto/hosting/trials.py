"""Finds out, by trial runs in a child process, how a model can run on this machine."""

from dataclasses import dataclass, replace

from tenuto.backend import devices, kernels
from tenuto.backend.probe import ProbeResult, probe
from tenuto.backend.unsupported import check_is_model, check_is_no_reranker
from tenuto.core.errors import EngineError, MemoryLimitError, ModelFileError, UnsupportedModelError
from tenuto.core.events import Notice, Report
from tenuto.core.options import LoadOptions
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.hardware.device import Device
from tenuto.hardware.machine import Machine
from tenuto.hosting.performance.this_machine import read_this_machine
from tenuto.memory.placement import Placement
from tenuto.memory.pool import too_full
from tenuto.memory.profile import Profile, budget_bytes, estimate
from tenuto.memory.state_size import StateSize


def try_out(header: Header, options: LoadOptions, report: Report) -> tuple[Profile, Machine]:
    """The planner's inputs. Reports each choice that makes the model slower than one may expect."""
    check_is_model(header, header.paths[0])
    check_is_no_reranker(header, header.paths[0])
    machine = read_this_machine(_find_devices(options, report))
    if options.threads and options.threads > machine.threads:
        cause = f"{options.threads} threads will share {machine.threads} physical cores"
        report(Notice(f"{cause}, which is usually slower than --threads {machine.threads}."))
    trials = _Trials(header, machine, options, report)
    if options.kernels != "stock" and (problem := kernels.attach()):
        trials.give_up_our_kernels(f"Tenuto's cannot be used: {problem}.")
    profile = _on_devices(trials) or _on_cpu(trials)
    if profile.split.devices:
        report(Notice(f"Running {profile.split.description}."))
    if profile.placement.mapped:
        report(_warning_of_paging(profile, budget_bytes(machine, options)))
    return profile, machine


@dataclass(slots=True)
class _Trials:
    header: Header
    machine: Machine
    options: LoadOptions
    report: Report

    @property
    def threads(self) -> int:
        return self.options.threads or self.machine.threads

    @property
    def cpu_only(self) -> "_Trials":
        options = replace(self.options, tensor_split=None)
        return replace(self, machine=replace(self.machine, devices=()), options=options)

    def estimate(self, state: StateSize | None = None) -> Profile:
        instruction_set = None if self.options.kernels == "stock" else kernels.instruction_set()
        return estimate(self.header, self.machine, self.options, instruction_set, state)

    def run(self, placement: Placement | None = None) -> Profile:
        """Whatever llama.cpp can run must run, if need be and allowed without our kernels."""
        placement = placement or self.estimate().placement
        try:
            found = self._probe(placement)
        except (ModelFileError, UnsupportedModelError) as error:
            if not placement.instruction_set:
                raise
            found = self._probe(replace(placement, instruction_set=None))
            self.give_up_our_kernels(f"Tenuto's failed: {error}")
        return replace(self.estimate(found.state), exact=found.exact, batches=found.batches)

    def give_up_our_kernels(self, reason: str) -> None:
        if self.options.kernels == "exact":
            raise _not_exact(reason)
        self.report(Notice(f"Using llama.cpp's slower kernels, since {reason}"))
        self.options = replace(self.options, kernels="stock")

    def _probe(self, placement: Placement) -> ProbeResult:
        """A worker that this process holds would not serve the trial, so the CPU stands in."""
        if any(map(devices.is_held, placement.layer_counts)):
            on_cpu = self.cpu_only.estimate().placement
            stand_in = replace(on_cpu, instruction_set=placement.instruction_set)
            return replace(self._probe(stand_in), exact=False)
        return probe(self.header, placement, self.threads, self.options.cache_type, self.report)


def _find_devices(options: LoadOptions, report: Report) -> tuple[Device, ...]:
    if options.gpu_layers == 0:
        return ()
    found = tuple(devices.devices(options.rpc, gpus=options.device != "cpu"))
    wants_gpu = options.device != "cpu" and (options.gpu_layers or options.cpu_moe)
    if wants_gpu and not (found or options.tensor_split):
        command = devices.build_command("-DGGML_CUDA=ON")
        way_out = f"To build it for CUDA (or likewise VULKAN): {command}"
        report(Notice(f"Using only the CPU, since llama.cpp finds no GPU. {way_out}"))
    return found


def _on_cpu(trials: _Trials) -> Profile:
    profile = trials.cpu_only.run()
    if trials.options.kernels == "exact" and not profile.exact:
        raise _not_exact("some of this model's operations need llama.cpp's.")
    return profile


def _not_exact(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"--kernels exact asks for Tenuto's kernels, but {reason} Leave --kernels out to run it "
        "with answers that may depend on how work is batched."
    )


def _on_devices(trials: _Trials) -> Profile | None:
    """None leaves it all to the CPU. If the user has said where it goes, a failure raises."""
    options, found = trials.options, trials.machine.devices
    if options.gpu_layers == 0 or not (found or options.tensor_split):
        return None
    try:
        profile = _try_devices(trials)
    except (EngineError, MemoryLimitError, ModelFileError, UnsupportedModelError) as error:
        if options.rpc or options.gpu_layers or options.tensor_split:
            raise
        profile = _on_cpu(trials)  # raises if the fault is the file's
        trials.report(Notice(f"Using only the CPU, since the model failed on the GPU: {error}"))
        return profile
    if not profile:
        free = ", ".join(f"{d.name} has {format_bytes(d.free_bytes)} free" for d in found)
        trials.report(Notice(f"Using only the CPU, since no layer fits elsewhere: {free}."))
    return profile


def _try_devices(trials: _Trials) -> Profile | None:
    """A first trial places the weights alone. It tells how large the KV is, which may move layers
    to where a second trial must run them."""
    no_context = replace(trials, options=replace(trials.options, context=2))
    weights_alone = no_context.estimate(StateSize(0, 0, 0))
    split = weights_alone.split
    if device := split.overfull:
        raise too_full(split, device, split.shares[device.name].total_bytes)
    if not split.devices:
        return None
    profile = trials.run(weights_alone.placement)
    return trials.run(profile.placement) if profile.split.devices else None


def _warning_of_paging(profile: Profile, budget_bytes: int) -> Notice:
    size_bytes = profile.split.left_on_cpu(profile.header).size_bytes
    return Notice(
        f"The weights take {format_bytes(size_bytes)}, too much for the "
        f"{format_bytes(budget_bytes)} that may be used. They will be read from the file "
        "as needed, which is slow. A smaller quantization would be faster."
    )
