"""Arrays that are not in the host's memory, as a graph holds them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy import ndarray

from lazyad.errors import ConversionError, DeviceError, UnsupportedError, located


class _Seen:
    #: Until some array has lived off the host, no call needs to ask where it runs.
    any = False


devices_seen = _Seen()


class Device:
    """A place where arrays live. There is one instance for each, and None stands for the host."""

    name: str
    #: DLPack's code for this kind of device, and its number.
    dlpack_id: tuple[int, int]

    def selected(self) -> AbstractContextManager[Any]:
        """Return a context in which the arithmetic of this device's own arrays works."""
        return nullcontext()

    def dtype_of(self, array: Any) -> Any:
        raise NotImplementedError

    def place(self, value: Any, *, copy: bool = False) -> Any:
        """Return a number, a host array or an OnDevice as one of this device's own arrays."""
        raise NotImplementedError

    def cast(self, value: Any, dtype: Any) -> Any:
        """Like `place`, but to a dtype."""
        raise NotImplementedError

    def download(self, array: Any) -> Any:
        raise NotImplementedError

    def same_bits(self, a: Any, b: Any) -> bool:
        raise NotImplementedError

    def zeros(self, shape: Any, dtype: Any) -> Any:
        raise NotImplementedError

    def lacks(self, what: str) -> Exception:
        cause = f"{what} is not supported on {self.name}, whose array library lacks it"
        return UnsupportedError(located(cause, 'Move its arguments with .to_device("cpu").'))

    def run(self, operator: Any, /, *values: Any, **params: Any) -> Any:
        """Do what `operator.forward` does on the host."""
        raise NotImplementedError

    def call(self, function: Any, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Call a function that is no primitive on this device's own arrays."""
        raise NotImplementedError


class OnDevice:
    """A node's output on a device. It has no arithmetic, so nothing reaches the host unasked."""

    __slots__ = ("array", "device", "dtype", "is_scalar", "shape")

    def __init__(self, device: Device, array: Any, *, is_scalar: bool = False) -> None:
        self.device, self.array = device, array
        self.shape, self.dtype = tuple(array.shape), device.dtype_of(array)
        #: NumPy would give a scalar here, where a device has only 0-d arrays.
        self.is_scalar = is_scalar and not self.shape
        devices_seen.any = True

    def copy(self) -> "OnDevice":
        return OnDevice(self.device, self.device.place(self, copy=True), is_scalar=self.is_scalar)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise not_on_host(self.device)


def not_on_host(device: Device) -> ConversionError:
    return ConversionError(
        located(
            f"this needs an array in the host's memory, and was given one on {device.name}",
            'Move it there with .to_device("cpu"), or move the other arrays to its device.',
        )
    )


#: Each returns the device of an array, or the one of a name, or else None.
FINDERS: list[Callable[[Any], Device | None]] = []


def find_device(array_or_name: Any) -> Device | None:
    return next(filter(None, (find(array_or_name) for find in FINDERS)), None)


def device_named(name: Any) -> Device | None:
    device = find_device(name) if isinstance(name, str) else None
    if device is None and name != "cpu":
        raise DeviceError(f'there is no device {name!r}: use "cpu", "cuda" or "cuda:<number>"')
    return device


def device_of(data: Any) -> Device | None:
    """Return where an array lives that is not a node."""
    if type(data) is OnDevice:
        return data.device
    is_foreign = type(data) is not ndarray and hasattr(data, "__dlpack_device__")
    return find_device(data) if is_foreign else None


def beside(data: Any) -> AbstractContextManager[Any]:
    """Return a context in which to compute on a plain array, wherever that lives."""
    device = device_of(data) if devices_seen.any else None
    return device.selected() if device else nullcontext()


def on_host(value: Any) -> Any:
    """Return a value as NumPy would have it. For one on a device, this waits and copies."""
    if type(value) is not OnDevice:
        return value
    array = value.device.download(value.array)
    return array[()] if value.is_scalar else array
