"""Two simulated CUDA devices on a torch without any. Call `install` once, first thing, in a process of its own.

Tensors stay on the CPU, and their storage is tagged with a device. Work runs at once, but each stream has a vector
clock: a read that no wait orders after the write is reported and gets wrong values. Triton's interpreter runs the
kernels, and each address that it loads or stores is checked.

Memory is reserved as by torch's allocator, without its rounding: each stream has a pool of what it has freed, and a
block that was recorded for another stream returns there only when the host has seen that stream get past its use.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, also one of Triton's own

import bisect
import itertools
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CPU, LOCK, WRONG = torch.device("cpu"), threading.RLock(), 77
blocks, pinned, contexts = {}, set(), set()  # by storage; storages; the devices that have a context
host, in_flight = Counter(), []  # the work that the host has waited for; copies that it has not
problems, syncs, launches, sent = Counter(), Counter(), Counter(), Counter()
settings = {"sync_mode": "default", "memory": 1 << 32}
WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "unique_consecutive", "equal", "masked_select", "bincount"}
WITH_UINT16 = {"copy_", "_to_copy", "clone", "empty", "new_empty", "empty_like"}


class Local(threading.local):
    device, target, off = 0, None, False  # as in CUDA, each new thread starts on device 0

    def __init__(self):
        self.streams = {}


here = Local()


def where():
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if "/torch/" not in name and not name.endswith((__file__, "meta_tensor.py", "/arrays.py", "conversion.py")):
            return "/".join(name.split("/")[-2:]) + f":{line}"


def resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return torch.device("cuda", here.device) if device.type == "cuda" and device.index is None else device


@contextmanager
def setting(name, value):
    before = getattr(here, name)
    setattr(here, name, value)
    try:
        yield
    finally:
        setattr(here, name, before)


def stall():
    syncs[where()] += 1
    if settings["sync_mode"] == "error":
        raise RuntimeError("called a synchronizing CUDA operation")


def catch_up(clock):
    with LOCK, setting("off", True):
        host.__ior__(clock)
        for copy in [copy for copy in in_flight if host[copy[0]] >= copy[1]]:
            in_flight.remove(copy)
            copy[2]()


class Event:
    """It is not done when it is first asked, and is done afterwards."""

    def __init__(self, blocking=False):
        self.clock, self.was_asked = Counter(), False

    def record(self, stream):
        with LOCK:
            self.clock = stream.clock | host
        return self

    def query(self):
        done, self.was_asked = self.was_asked, True
        catch_up(self.clock if done else Counter())
        return done

    def synchronize(self):
        syncs[where()] += 1  # torch's debug mode does not see this one
        catch_up(self.clock)


class Stream:
    """As in torch, each device hands out 32 in turn."""

    turns, made = [itertools.count(), itertools.count()], {}

    def __new__(cls, device=None, is_default=False):
        device = resolved(device)
        name = device, None if is_default else next(cls.turns[device.index]) % 32
        if name not in cls.made:
            cls.made[name] = own = super().__new__(cls)
            own.device, own.clock, own.idle = device, Counter(), 0
        return cls.made[name]

    def record_event(self):
        return Event().record(self)

    def wait_event(self, event):
        with LOCK:
            self.clock |= event.clock

    def synchronize(self):
        stall()
        catch_up(self.clock)

    def has_seen(self, stream, time):
        return max(self.clock[stream], host[stream]) >= time


DEFAULT, used_streams = [Stream(0, True), Stream(1, True)], set()


def current_stream(device=None):
    return here.streams.get(index := resolved(device).index, DEFAULT[index])


def set_device(device):
    contexts.add(index := resolved(device).index)  # since CUDA 12, cudaSetDevice makes a context
    here.device = index


def set_stream(stream):
    set_device(stream.device)
    here.streams[here.device] = stream


class on_device:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = here.device
        set_device(self.device)

    def __exit__(self, *_):
        here.device = self.before  # MaybeExchangeDevice, which makes no context


def synchronize(device=None):
    stall()
    for stream in [stream for stream in list(used_streams) if stream.device == resolved(device)]:
        catch_up(stream.clock)


reserved, peak, freed = Counter(), Counter(), []  # by device; freed blocks, each with the times that it waits for


def reclaim():
    for entry in list(freed):
        block, times = entry
        if all(host[stream] >= time for stream, time in times.items()):
            freed.remove(entry)
            block.owner.idle += block.size


def empty_cache():
    with LOCK:
        reclaim()
        for stream in Stream.made.values():
            reserved[stream.device] -= stream.idle
            stream.idle = 0


def reserve(stream, size):
    reclaim()
    if reserved[stream.device] + size - stream.idle > settings["memory"]:
        empty_cache()
    lacking = max(size - stream.idle, 0)
    if reserved[stream.device] + lacking > settings["memory"]:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
    stream.idle += lacking - size
    reserved[stream.device] += lacking
    peak[stream.device] = max(peak[stream.device], reserved[stream.device])


def reset_peak_memory_stats(device=None):
    peak[resolved(device)] = reserved[resolved(device)]


class Block:
    def __init__(self, storage, device):
        self.device, self.start, self.size = device, storage.data_ptr(), storage.nbytes()
        reserve(current_stream(device), self.size)
        self.owner, self.write, self.uses, self.recorded = current_stream(device), None, {}, set()
        contexts.add(device.index)
        blocks[storage._cdata] = self
        weakref.finalize(storage, self.free, storage._cdata).atexit = False

    def free(self, key):
        del blocks[key]
        freed.append((self, {stream: stream.clock[stream] for stream in self.recorded - {self.owner}}))
        for stream, (time, place) in self.uses.items():
            if stream not in self.recorded and not self.owner.has_seen(stream, time):
                problems[f"freed without record_stream while in use at {place}"] += 1

    def use(self, stream, writes):
        ordered = self.write is None or stream.has_seen(*self.write)
        if not ordered:
            problems[f"used before it is written at {where()}"] += 1
        elif writes and not all(other is stream or stream.has_seen(other, use[0]) for other, use in self.uses.items()):
            problems[f"written while another stream reads it at {where()}"] += 1
        self.uses[stream] = stream.clock[stream], None if stream is self.owner else where()
        self.write = (stream, stream.clock[stream]) if writes else self.write
        return ordered


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def block_of(tensor):
    return None if here.off else blocks.get(storage_of(tensor)._cdata)


def device_of(tensor):
    return block.device if (block := block_of(tensor)) else torch._C.TensorBase.device.__get__(tensor)


def is_pinned(tensor):
    return storage_of(tensor)._cdata in pinned


def pin(tensor):
    pinned.add(key := storage_of(tensor)._cdata)
    weakref.finalize(storage_of(tensor), pinned.discard, key).atexit = False
    return tensor


def launch(device, name):
    used_streams.add(stream := current_stream(device))
    stream.clock[stream] += 1
    launches[name] += 1
    return stream


def fly(stream, on_host, to_host):
    """Until the host has waited for a copy, its pinned source must not change, and its pinned target is not ready."""
    with setting("off", True):
        values, place = on_host.clone(), where()
        if to_host:
            on_host.fill_(WRONG)
    memory = torch.empty(0, dtype=on_host.dtype).set_(on_host)  # as torch's allocator holds a block that is in use

    def arrive():
        if to_host:
            memory.copy_(values)
        elif memory.contiguous().view(-1).view(torch.uint8).ne(values.contiguous().view(-1).view(torch.uint8)).any():
            problems[f"pinned memory was used again before the copy at {place} had read it"] += 1

    in_flight.append((stream, stream.clock[stream], arrive))


class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if here.off or op.is_view:
            return op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        devices = {device_of(each) for each in tensors if each.ndim or block_of(each) or "copy" in name}
        gpus = {each for each in (*devices, here.target or CPU) if each.type == "cuda"}
        if not gpus:
            return op(*args, **kwargs)
        indexes = name in ("index", "index_put_", "_index_put_impl_") and block_of(args[0])
        if len(devices) > 1 and name != "copy_" and not indexes:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
        if name not in WITH_UINT16 and any(each.dtype is torch.uint16 for each in tensors):
            raise RuntimeError(f"{name} is not implemented for uint16")
        written = tree_leaves(kwargs.get("out", args[0])) if op._schema.is_mutable else []
        target = device_of(written[0]) if written else here.target or next(iter(gpus))
        with LOCK:
            stream = current_stream(min(gpus, key=str)) if "empty" in name else launch(min(gpus, key=str), name)
            for other in gpus:  # a copy between two devices is a barrier for the current stream of each
                stream.wait_event(current_stream(other).record_event())
            read = [] if "empty" in name else tensors
            late = [t for t in read if block_of(t) and not block_of(t).use(stream, any(t is w for w in written))]
            if late:
                args = tree_map(lambda t: torch.full_like(t, WRONG) if any(t is x for x in late) else t, args)
            result = op(*args, **kwargs)
            for each in tree_leaves(result) if target != CPU and not written else ():
                if isinstance(each, torch.Tensor) and not block_of(each):
                    if "empty" in name:
                        each.untyped_storage().fill_(WRONG)
                    Block(each.untyped_storage(), target).use(stream, "empty" not in name)
            for other in gpus:
                current_stream(other).wait_event(stream.record_event())
            crosses = CPU in devices | {target} and "empty" not in name and not name.startswith("new_")
            if crosses and "copy" in name:
                on_host = result if target == CPU else tensors[-1]
                sent[on_host.dtype] += on_host.nbytes * (target != CPU)
                if kwargs.get("non_blocking") or args[-1] is True:
                    on_host = pin(on_host) if target == CPU and not written else on_host
                    fly(stream, on_host, target == CPU) if is_pinned(on_host) else stall()
                    return result
            if name in WAITING or crosses or (indexes and any(t.dtype is torch.bool for t in tensors[1:])):
                stream.synchronize()
        return result


class Calls(TorchFunctionMode):
    def __torch_function__(self, call, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(call, "__name__", "")
        if here.off:
            return call(*args, **kwargs)
        if kwargs.pop("pin_memory", None):
            return pin(call(*args, **kwargs))
        if name in ("numpy", "__array__") and block_of(args[0]):
            raise TypeError(f"can't convert {device_of(args[0])} device type tensor to numpy.")
        if name == "pin_memory":
            return args[0] if is_pinned(args[0]) else pin(args[0].clone())
        if name == "__deepcopy__" and block_of(args[0]):  # torch's own copies the storage, unseen by any mode
            with Calls():
                twin = args[0].detach().clone()
                twin.__dict__ = deepcopy(args[0].__dict__, args[1])
            return args[1].setdefault(id(args[0]), twin)
        if name == "tolist" and block_of(args[0]):
            return moved(args[0], CPU).tolist()
        if name in ("cpu", "cuda"):
            return moved(args[0], resolved(args[1] if args[1:] else name))
        if name == "to":
            copy, like = kwargs.pop("copy", False), args[1] if args[1:] else None
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            device = device_of(like) if isinstance(like, torch.Tensor) else device or device_of(args[0])
            return moved(args[0], resolved(device), dtype, non_blocking, copy, layout)
        device = kwargs.get("device")
        if name in ("tensor", "as_tensor", "new_tensor"):
            device = device or (device_of(args[0]) if isinstance(args[0], torch.Tensor) else CPU)
            with setting("off", name == "new_tensor"):
                made = call(*args, **kwargs | {"device": None})
            return moved(made, resolved(device))
        if device is None or name == "device":
            return call(*args, **kwargs)
        with setting("target", resolved(device)):
            return call(*args, **kwargs | {"device": CPU})


def moved(tensor, device, dtype=None, non_blocking=False, copy=False, layout=None):
    with setting("target", device):
        copy = copy or device != device_of(tensor)
        return tensor.to(CPU, dtype, non_blocking, copy, memory_format=layout or torch.preserve_format)


def interpret_kernels():
    from triton.runtime import interpreter

    from monai_fgbg.kernels.backends.triton import launcher

    start, builder, patch_language = launcher._start, interpreter.interpreter_builder, interpreter._patch_lang
    load, store = builder.create_masked_load, builder.create_masked_store
    splat = builder.create_splat  # it would give the result of a comparison the type of what was compared
    builder.create_splat = lambda kind, value: splat(
        kind, interpreter.TensorHandle(value.data, interpreter.tl.int1) if value.data.dtype == bool else value
    )
    launcher.PARTS, launcher.VOTE_BLOCK = 2, 2048  # each part or block is a program, and those take long here

    def checked(kernel, grid, *arguments, **constants):
        def check(pointers, mask, writes):
            if len(addresses := pointers.data[mask.data.astype(bool)]):
                block = live[bisect.bisect(starts, int(addresses.min())) - 1]
                assert block.start <= addresses.min() <= addresses.max() < block.start + block.size, "a wild pointer"
                if (block, writes) not in seen:
                    seen.add((block, writes))
                    block.use(stream, writes)

        def patch_once(function):  # it takes most of the time of a call from one kernel to another
            if function.__module__ not in seen:
                seen.add(function.__module__)
                return patch_language(function)

        with LOCK:
            stream, seen = launch(None, "triton"), set()
            live = [block for block in list(blocks.values()) if block.device == stream.device and block.size]
            live.sort(key=lambda block: block.start)
            starts = [block.start for block in live]
            builder.create_masked_load = lambda at, mask, *rest: check(at, mask, False) or load(at, mask, *rest)
            builder.create_masked_store = lambda at, x, mask, *rest: check(at, mask, True) or store(at, x, mask, *rest)
            interpreter._patch_lang = patch_once
            with setting("off", True):
                start(kernel, grid, *arguments, **constants)

    launcher._start = checked


def install():
    import monai.transforms  # noqa: F401 (what torch sets up at import must not find a GPU)

    vars(torch.cuda).update(  # torch.cuda.stream stays torch's own
        Stream=Stream,
        current_stream=current_stream,
        set_stream=set_stream,
        set_device=set_device,
        device=on_device,
        synchronize=synchronize,
        is_available=lambda: True,
        is_initialized=lambda: bool(contexts),
        device_count=lambda: 2,
        current_device=lambda: here.device,
        Event=Event,
        mem_get_info=lambda device=None: (settings["memory"] - reserved[resolved(device)], settings["memory"]),
        memory_reserved=lambda device=None: reserved[resolved(device)],
        max_memory_reserved=lambda device=None: peak[resolved(device)],
        reset_peak_memory_stats=reset_peak_memory_stats,
        empty_cache=empty_cache,
        get_device_name=lambda device=None: "a simulated device",
        set_sync_debug_mode=lambda mode: settings.update(sync_mode=mode),
    )
    torch.Tensor.device = property(device_of)
    torch.Tensor.is_cuda = property(lambda tensor: block_of(tensor) is not None)
    torch.Tensor.is_cpu = property(lambda tensor: device_of(tensor) == CPU)
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.record_stream = lambda tensor, stream: block_of(tensor).recorded.add(stream)
    start = threading.Thread.run

    def run(thread):  # modes belong to a thread
        with Calls(), Ops():
            start(thread)

    threading.Thread.run = run
    interpret_kernels()
    Calls().__enter__(), Ops().__enter__()
