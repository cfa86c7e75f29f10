"""Fails when cloudpickle changes the internals that nbdist.compat.cloudpickle relies on."""

import abc
import enum
import io
import textwrap

import cloudpickle

from nbdist.compat import cloudpickle as compat


def reduce_class(cls):
    return cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)


def test_only_importable_function_is_pickled_by_reference():
    assert compat.is_pickled_by_reference(textwrap.dedent)
    assert not compat.is_pickled_by_reference(lambda: None)


def test_skeleton_arguments_identify_class():
    for cls in type("Settings", (), {}), enum.Enum("Mode", "TRAIN"):
        assert compat.find_tracked_class(reduce_class(cls)[1]) is cls


def test_skeleton_accepts_slots():
    create_skeleton, arguments, *_ = reduce_class(type("Point", (), {"__slots__": ("x",)}))
    compat.add_skeleton_slots(arguments, ("x",))
    assert not hasattr(create_skeleton(*arguments[:-2], None, None)(), "__dict__")


def test_enum_skeleton_accepts_members():
    create_skeleton, arguments, *_ = reduce_class(enum.Enum("Mode", "TRAIN"))
    compat.set_skeleton_members(arguments, {"FIT": 1, "ALIAS": 1})
    assert list(create_skeleton(*arguments[:-2], None, None).__members__) == ["FIT", "ALIAS"]


def test_class_reduction_has_attributes_and_abc_registry():
    class Settings(abc.ABC):  # noqa: B024
        lr = 1

    Settings.register(int)
    _, _, state, _, _, _ = reduce_class(Settings)
    attributes = compat.get_class_attributes(state)
    assert attributes["lr"] == 1
    assert [int] in attributes.values()
    assert [int] not in compat.omit_abc_registry(attributes).values()
    skeleton = abc.ABCMeta("Settings", (), {})
    compat.initialize_class(skeleton, attributes)
    assert (skeleton.lr, issubclass(int, skeleton)) == (1, True)
