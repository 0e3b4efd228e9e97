import contextlib
import functools
from collections.abc import Iterator


def mix_in(mixin: type, instance: object) -> None:
    cls: type = type(instance)
    instance.__class__ = subclass_of(cls, (mixin, cls))


@functools.cache
def subclass_of(cls: type, bases: tuple[type, ...]) -> type:
    """It keeps `cls`'s name, by which transformers looks up much."""
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, bases, namespace)


@contextlib.contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives one object an attribute of its own for a while."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
